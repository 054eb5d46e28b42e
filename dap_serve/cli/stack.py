"""The `dap stack` commands."""

from pathlib import Path
from typing import Annotated

import typer

from dap_serve import maintenance
from dap_serve.cli.options import (
    DropLabelsOption,
    DryRunOption,
    JsonOption,
    ReplaceOption,
    ServerOption,
    StackOption,
    create_app,
    open_client,
    open_local_stack,
    set_global_options,
)
from dap_serve.cli.output import format_count, print_line, print_write_result, show_progress
from dap_serve.errors import DapError
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.review.queue import ReviewQueue
from dap_serve.schemas.stack import WriteResult
from dap_serve.stack.stack import Stack

MAX_LISTED_LABELS = 8

app = create_app("Inspect and change a stack's tasks and versions.\n\n\b\nExample:\n  dap stack list")
app.callback()(set_global_options)

ExpectOption = Annotated[int | None, typer.Option(min=0, help="Fail unless the stack is at this version.")]
LabelArgument = Annotated[str, typer.Argument(help="The label's current name.")]


@app.command("list")
def list_tasks(as_json: JsonOption = False, stack: StackOption = None, server: ServerOption = None) -> None:
    """List the current tasks.

    \b
    Example:
      dap stack list --json
    """
    listing = open_client(stack, server).list_tasks()
    if as_json:
        print(listing.model_dump_json())
        return
    if listing.base is None:
        print("The stack is empty. Run `dap train DIRECTORY`, or select another with --stack.")
        return
    print_line(
        f"Version {listing.version}, {format_count(len(listing.tasks), 'task')}, "
        f"on base {listing.base[:8]} ({listing.backbone})."
    )
    for task in listing.tasks:
        accuracy = "" if task.accuracy is None else f", {task.accuracy:.1%} in validation"
        labels = ", ".join(task.labels[:MAX_LISTED_LABELS]) + ", …" * (len(task.labels) > MAX_LISTED_LABELS)
        print_line(
            f"{task.name}: {format_count(task.images, 'image')}{accuracy}, "
            f"{format_count(len(task.labels), 'label')} ({labels})"
        )


@app.command("log")
def list_versions(
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many versions to list.")] = 100,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """List the versions, newest first.

    \b
    Example:
      dap stack log --limit 5
    """
    listing = open_client(stack, server).list_versions(limit)
    if as_json:
        print(listing.model_dump_json())
        return
    if not listing.versions:
        print("The stack has no versions yet.")
    for summary in listing.versions:
        print_line(f"{summary.version}  {summary.created:%Y-%m-%d %H:%M:%S} UTC  {summary.change}")


@app.command("add")
def add_task(
    file: Annotated[Path, typer.Argument(help="A checkpoint that `dap train` wrote.")],
    replace: ReplaceOption = False,
    drop_labels: DropLabelsOption = False,
    dry_run: DryRunOption = False,
    expect: ExpectOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Add a checkpoint, and report its cost to the old tasks.

    \b
    Example:
      dap stack add task7.pt --dry-run
    """
    result = open_client(stack, server).add(
        Checkpoint.load(file), replace=replace, drop_labels=drop_labels, dry_run=dry_run, expect=expect
    )
    _print_result(result, as_json, dry_run)


@app.command("remove")
def remove_task(
    name: Annotated[str, typer.Argument(help="The task's name.")],
    expect: ExpectOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Remove a task. A rollback restores it.

    \b
    Example:
      dap stack remove leaves
    """
    _print_result(open_client(stack, server).remove(name, expect=expect), as_json)


@app.command("rollback")
def roll_back(
    version: Annotated[int, typer.Argument(min=0, help="The version to restore; 0 has no tasks.")],
    expect: ExpectOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Write a new version with the tasks and settings of an earlier one.

    \b
    Example:
      dap stack rollback 3
    """
    _print_result(open_client(stack, server).rollback(version, expect=expect), as_json)


@app.command("rename")
def rename_label(
    label: LabelArgument,
    to: Annotated[str, typer.Argument(help="Its new name.")],
    expect: ExpectOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Rename a label in every task. Renaming it to an existing label merges the two.

    \b
    Example:
      dap stack rename "oak tree" oak
    """
    _print_result(open_client(stack, server).rename_label(label, to, expect=expect), as_json)


@app.command("retire")
def retire_label(
    label: LabelArgument,
    expect: ExpectOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Stop predicting a label.

    \b
    Example:
      dap stack retire oak
    """
    _print_result(open_client(stack, server).retire_label(label, expect=expect), as_json)


@app.command("unknown-rate")
def set_unknown_rate(
    rate: Annotated[float, typer.Argument(help="From 0, which disables `unknown`, to 0.5. Initially 0.05.")],
    expect: ExpectOption = None,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Set the maximum fraction of known images that `unknown` may flag.

    \b
    Example:
      dap stack unknown-rate 0.01
    """
    _print_result(open_client(stack, server).set_unknown_rate(rate, expect=expect), as_json)


@app.command("copy")
def copy_stack(
    locations: Annotated[
        list[str], typer.Argument(metavar="[SOURCE] TARGET", help="Directories or s3:// URLs.")
    ],
    review: Annotated[bool, typer.Option("--review", help="Also copy the captured images.")] = False,
    stack: StackOption = None,
) -> None:
    """Copy a stack with its history, update an earlier copy, or repair a stack from its backup.

    \b
    Example:
      dap stack copy s3://models/stack
    """
    if len(locations) > 2:
        raise typer.BadParameter("Give a target, or a source and a target.")
    source = open_local_stack(locations[0] if len(locations) == 2 else stack)
    with show_progress() as progress:
        version = maintenance.copy_stack(source, target := Stack(locations[-1]), progress)
    if review:
        ReviewQueue(source.store).copy_to(target.store)
    print_line(f"{locations[-1]} is at version {version}.")


@app.command("verify")
def verify_stack(stack: StackOption = None) -> None:
    """Check every file against its hash, and run a test prediction.

    \b
    Example:
      dap stack verify --stack /backup/stack
    """
    with show_progress() as progress:
        errors = list(dict.fromkeys(maintenance.verify_stack(open_local_stack(stack), progress)))
    for line in errors or ["The stack is intact."]:
        print_line(line)
    raise typer.Exit(DapError.exit_code if errors else 0)


@app.command("gc")
def collect_garbage(
    keep: Annotated[
        int | None, typer.Option(help="How many versions to keep for rollbacks.", show_default="all")
    ] = None,
    grace_hours: Annotated[
        float, typer.Option("--grace", help="Keep the files that were written within this many hours.")
    ] = maintenance.GRACE_HOURS,
    dry_run: DryRunOption = False,
    stack: StackOption = None,
) -> None:
    """Delete the files that no kept version needs.

    \b
    Example:
      dap stack gc --keep 20
    """
    keys = maintenance.collect_garbage(open_local_stack(stack), keep, grace_hours, dry_run=dry_run)
    for key in keys:
        print_line(key)
    print(f"{'Would delete' if dry_run else 'Deleted'} {format_count(len(keys), 'file')}.")


def _print_result(result: WriteResult, as_json: bool, dry_run: bool = False) -> None:
    if as_json:
        print(result.model_dump_json())
    else:
        print_write_result(result, dry_run)
