"""`dap eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dap_serve.cli.options import JsonOption, ServerOption, StackOption, open_client
from dap_serve.cli.output import format_count, print_line, print_skipped, print_stderr, show_progress
from dap_serve.errors import DapError, InvalidInputError
from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.schemas.training import LabelScore
from dap_serve.utils.atomic_write import write_atomically
from dap_training.cli.options import expand_option_models
from dap_training.data.index import read_index
from dap_training.evaluation.options import EvaluationOptions

if TYPE_CHECKING:
    from dap_training.evaluation.comparison import Changes

MAX_LISTED_CHANGES = 20


@expand_option_models
def evaluate_stack(
    source: Annotated[Path, typer.Argument(help="A directory, a zip, a tar or a label file.")],
    report: Annotated[Path | None, typer.Option(help="Write an HTML report to this file.")] = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
    *,
    options: EvaluationOptions,
    dataset_options: DatasetOptions,
) -> None:
    """Evaluate a stack on labelled images: their test split, else their validation split, else all.

    \b
    Example:
      dap eval photos/test --ckpt task2.pt --max-drop 0.01 --report report.html
    """
    # Every `dap` command imports this module, and these are slow to import.
    from dap_training.evaluation.formatting import format_summary
    from dap_training.evaluation.html_report import render_report
    from dap_training.evaluation.runner import run_evaluation

    if report and report.exists() and report.suffix.lower() not in (".html", ".htm"):
        raise InvalidInputError(f"{report} exists and is not an .html file. Choose another --report.")
    client = open_client(stack, server)
    with show_progress() as progress:
        run = run_evaluation(read_index(source, dataset_options), client, options, progress)
    summary = run.summary
    print_skipped(summary.skipped)
    if report:
        write_atomically(report, render_report(run).encode(errors="backslashreplace"), replace=True)
    if as_json:
        print(summary.model_dump_json(ensure_ascii=True))
    else:
        _print_label_scores(summary.labels)
        if comparison := summary.comparison:
            _print_changes(f"Better than version {comparison.version}", comparison.better)
            _print_changes(f"Worse than version {comparison.version}", comparison.worse)
        print()
        for title, value in format_summary(summary).items():
            print_line(f"{title}: {value}")
    for gate in summary.gates:
        if not gate.passed:
            print_stderr(f"Failed: {gate.message}")
        elif not as_json:
            print_line(f"Passed: {gate.message}")
    raise typer.Exit(0 if all(gate.passed for gate in summary.gates) else DapError.exit_code)


def _print_label_scores(scores: list[LabelScore]) -> None:
    print("precision  recall  images  label")
    for score in scores:
        fractions = ("-" if value is None else f"{value:.1%}" for value in (score.precision, score.recall))
        print_line("{:>9} {:>7} {:>7}  {}".format(*fractions, score.images, score.label))


def _print_changes(title: str, changes: Changes) -> None:
    counts = len(changes.labels), len(changes.images)
    print(f"\n{title}: {format_count(counts[0], 'label')}, {format_count(counts[1], 'image')}")
    for label in changes.labels[:MAX_LISTED_CHANGES]:
        print_line(f"  {label.label}: recall {label.baseline_recall:.1%} → {label.recall:.1%}")
    for image in changes.images[:MAX_LISTED_CHANGES]:
        print_line(f"  {image.path} ({image.label}): {image.baseline_predicted} → {image.predicted}")
    if max(counts) > MAX_LISTED_CHANGES:
        print("  … --json lists them all.")
