"""Terminal output. Results go to stdout; errors, logs and progress go to stderr."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dap_serve.schemas.cost import Cost
from dap_serve.schemas.stack import WriteResult
from dap_serve.schemas.training import Collision, Validation
from dap_serve.stack.label_changes import format_labels
from dap_serve.utils.progress import Progress

PROGRESS_INTERVAL_SECONDS = 10  # between progress lines when stderr is not a terminal
MAX_LISTED_TASKS = 5
# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of undecodable file names.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str, keep: str = "") -> str:
    """Backslash-escape the characters that could start a line or control the terminal, except `keep`."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def print_line(text: str) -> None:
    """Print one line of results, which may contain labels and file names."""
    print(escape_control_characters(text))


def print_stderr(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_skipped(reasons: list[str]) -> None:
    for reason in reasons:
        print_stderr(f"Skipped: {reason}")


def print_write_result(result: WriteResult, dry_run: bool = False) -> None:
    if result.changed:
        print_line(f"Version {result.version}: {result.change}.")
    else:
        print(
            f"{'Dry run' if dry_run else 'Nothing to change'}: the stack stays at version {result.version}."
        )
    if result.dropped_labels:
        print_line(
            f"{'Would drop' if dry_run else 'Dropped'} the labels {format_labels(result.dropped_labels)}."
        )
    if result.cost:
        print_validation(result.cost.validation)
        _print_cost(result.cost)


def print_validation(validation: Validation) -> None:
    if validation.accuracy_interval is None:
        print("No validation accuracy: that takes 3 images of a label.")
        return
    low, high = validation.accuracy_interval
    print(
        f"Validation accuracy among all tasks: {validation.accuracy:.1%} on "
        f"{format_count(validation.validation_images, 'image')} (95% interval {low:.0%} to {high:.0%})."
    )
    if validation.collisions:
        print_line(f"Other tasks take some of its images ({_format_collisions(validation.collisions)}).")


def _format_collisions(collisions: list[Collision]) -> str:
    return ", ".join(
        f"{collision.label} → {collision.taken_by} {collision.share:.0%}" for collision in collisions[:3]
    )


def _print_cost(cost: Cost) -> None:
    affected_tasks = [task for task in cost.tasks if task.share]
    if not affected_tasks and (probe_count := sum(task.probes for task in cost.tasks)):
        print(f"Cost to old tasks: it takes none of their {probe_count:,} calibration images.")
    for task in affected_tasks[:MAX_LISTED_TASKS]:
        collisions = _format_collisions(task.collisions)
        print_line(
            f"Cost to {task.task}: about {task.share:.1%} of its images, "
            f"estimated from {format_count(task.probes, 'calibration image')} ({collisions})."
        )
    if len(affected_tasks) > MAX_LISTED_TASKS:
        print(f"Smaller costs to {format_count(len(affected_tasks) - MAX_LISTED_TASKS, 'more task')}.")
    if unmeasured_names := [task.task for task in cost.tasks if task.share is None][:MAX_LISTED_TASKS]:
        print_line(f"No estimate for {', '.join(unmeasured_names)}: too few images to hold any out.")
    for new_label, old_label in cost.similar_labels.items():
        print_line(
            f"The labels {new_label!r} and {old_label!r} are distinct. To merge them: dap stack rename"
        )
    for shared in cost.shared_labels:
        task_names = ", ".join(shared.tasks[:MAX_LISTED_TASKS])
        print_line(f"The label {shared.label!r} is also in {task_names}; they count as one label.")


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws a progress bar on a terminal, and otherwise prints periodic lines."""
    if not sys.stderr.isatty():
        yield _create_line_reporter()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as display:
        bar = display.add_task("Starting", total=None)

        def report_progress(stage: str, completed: int, total: int) -> None:
            description = escape_control_characters(stage)
            if description != display.tasks[0].description or not completed:
                display.reset(bar, description=description, total=total, completed=completed)
            display.update(bar, completed=completed)

        yield report_progress


def _create_line_reporter() -> Progress:
    last_stage, last_time = "", 0.0

    def report_progress(stage: str, completed: int, total: int) -> None:
        nonlocal last_stage, last_time
        if stage != last_stage or time.monotonic() > last_time + PROGRESS_INTERVAL_SECONDS:
            last_stage, last_time = stage, time.monotonic()
            print_stderr(f"{stage}: {completed:,} of {total:,}")

    return report_progress


class StderrLogHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())
