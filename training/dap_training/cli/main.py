"""Registers the training package's subcommands. Each imports torch only when it runs."""

from dap_serve.cli.options import create_app
from dap_training.cli import evaluate, experiment, inspect, train

app = create_app()
app.command("inspect")(inspect.inspect_dataset)
app.command("init")(train.init_stack)
app.command("train")(train.train_tasks)
app.command("eval")(evaluate.evaluate_stack)
app.command("experiment")(experiment.run_experiments)
