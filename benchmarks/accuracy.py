"""Accuracy on each continual split, after training its tasks in sequence.

The fields at the top level of a result are from the engine of --device (fp16 on a GPU). `served` is the final
version in int8 on the CPU, with and without early exits. `leaky_vote` is the paper's vote over a batch.
"""

import argparse
from statistics import fmean, stdev

from dap_serve import Stack
from dap_serve.cli.output import show_progress
from dap_serve.engines.engine import Engine, create_engine
from dap_serve.inference.snapshot import Snapshot
from dap_training.data.index import DatasetIndex
from dap_training.evaluation.experiment import ExperimentSettings, run_experiment
from dap_training.evaluation.metrics import compute_accuracy, compute_metrics
from datasets import SPLITS, add_model_arguments, create_parser, get_result, print_result, read_tasks
from stacks import (
    disable_early_exits,
    evaluate_test_split,
    get_cache_directory,
    get_frozen_base,
    get_run_directory,
    link_base,
    open_encoder,
)

KINDS = {
    "default": {},
    "quick": {"quick": True},
    "paper-main": {"recipe": "paper", "paper_variant": "main"},
    "paper-per-image": {"recipe": "paper", "paper_variant": "per-image"},
}
SERVED_METRICS = {
    "accuracy",
    "matching_accuracy",
    "calibration_error",
    "unknown_share",
    "early_exit_share",
    "mean_depth_fraction",
    "second_pass_share",
    "own_generator_share",
}


def evaluate_version(tasks: list[DatasetIndex], snapshot: Snapshot, engine: Engine) -> dict:
    """`average_accuracy` is the mean over tasks, and `accuracy` the mean over images."""
    results = [evaluate_test_split(task, snapshot, engine) for task in tasks]
    metrics = compute_metrics(
        [result for task_results in results for result in task_results], snapshot.version, []
    )
    average_accuracy = fmean(map(compute_accuracy, results))
    return {"average_accuracy": average_accuracy, **metrics.model_dump(include=SERVED_METRICS)}


def measure_run(arguments: argparse.Namespace, name: str, seed: int) -> dict:
    tasks, work = read_tasks(arguments.data, name, seed, arguments.images), arguments.work
    directory, options = get_run_directory(work, name, arguments.kind, seed), KINDS[arguments.kind]
    is_paper = "paper_variant" in options
    options = options | {"backbone": arguments.backbone, "size": arguments.size}
    if is_paper:
        options["epochs"] = arguments.paper_epochs or SPLITS[name].paper_epochs
    if arguments.kind == "quick":  # all quick runs have the same base, and so share their cached queries
        link_base(get_frozen_base(work, arguments.backbone, arguments.size), directory / "stack")

    def run(*, leaky_vote: bool) -> dict:
        settings = ExperimentSettings(**options, max_minutes=arguments.max_minutes, leaky_vote=leaky_vote)
        with show_progress() as progress:
            result = run_experiment(
                tasks, settings, seed, directory, arguments.device, progress, get_cache_directory(work)
            )
        return result.model_dump(exclude={"tasks": True, "accuracies": True, "final": {"labels", "skipped"}})

    result = run(leaky_vote=False)
    if is_paper:
        result["leaky_vote"] = run(leaky_vote=True)["average_accuracy"]
    stack = Stack(directory / "stack")
    snapshot = Snapshot.from_stack(stack, stack.version)
    engine = create_engine(stack.base, "int8", bulk=True, device="cpu")
    with open_encoder(stack.base, engine, work) as encoder:
        result["served"] = {
            "early_exits": evaluate_version(tasks, snapshot, encoder),
            "full_depth": evaluate_version(tasks, disable_early_exits(snapshot), encoder),
        }
    return result


def summarize_seeds(runs: list[dict]) -> dict:
    """Return the mean of each served metric, and the standard deviation of the average accuracy."""
    summary = {}
    for mode in runs[0]["served"]:
        results = [run["served"][mode] for run in runs]
        summary[mode] = {metric: fmean(result[metric] for result in results) for metric in results[0]}
        summary[mode]["average_accuracy_stdev"] = stdev(result["average_accuracy"] for result in results)
    return summary


def main() -> None:
    parser = create_parser(__doc__, has_sets=True)
    add_model_arguments(parser)
    parser.add_argument("--kind", choices=list(KINDS), default="default")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="each but 0 shuffles the labels")
    parser.add_argument("--paper-epochs", type=int, help="by default the paper's for the set")
    parser.add_argument("--max-minutes", type=float, help="for training each generator")
    arguments = parser.parse_args()
    runs: dict[str, list[dict]] = {name: [] for name in arguments.sets}
    for seed in arguments.seeds:  # outermost, so that an interrupted run covers every set first
        for name in arguments.sets:
            title = f"accuracy-{name}-{arguments.kind}-seed{seed}"
            runs[name].append(get_result(arguments, title, measure_run, arguments, name, seed))
    if len(arguments.seeds) > 1:
        for name in arguments.sets:
            print_result(f"accuracy-{name}-{arguments.kind}-mean", summarize_seeds(runs[name]))


if __name__ == "__main__":
    main()
