"""`dap init` and `dap train`."""

import itertools
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import dap_training
from dap_serve.cli.options import (
    DropLabelsOption,
    DryRunOption,
    RayOption,
    ReplaceOption,
    ServerOption,
    StackOption,
    open_client,
)
from dap_serve.cli.output import (
    format_count,
    print_line,
    print_skipped,
    print_stderr,
    print_validation,
    print_write_result,
    show_progress,
)
from dap_serve.clients.client import StackClient
from dap_serve.errors import ConflictError, DapError, InvalidInputError
from dap_serve.formats.base import Base
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.record import require_name
from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.stack.label_changes import plan_replacement
from dap_serve.stack.stack import create_name_conflict_error
from dap_serve.utils.atomic_write import write_atomically
from dap_serve.utils.imports import require_extra
from dap_training.cache import create_run_directory
from dap_training.cli.inspect import print_suspects, read_training_data
from dap_training.cli.options import (
    BaseOptions,
    QuickOption,
    SeedOption,
    TrainingOptions,
    expand_option_models,
)
from dap_training.data.index import DatasetIndex
from dap_training.result import TrainingResult

MAX_LISTED_SUSPECTS = 10


@expand_option_models
def init_stack(
    source: Annotated[
        Path | None, typer.Argument(help="Labelled images to train the base generator on.")
    ] = None,
    seed: SeedOption = 0,
    stack: StackOption = None,
    server: ServerOption = None,
    *,
    base_options: BaseOptions,
    training_options: TrainingOptions,
    dataset_options: DatasetOptions,
) -> None:
    """Create a stack's base, which is permanent, and compile its graphs.

    \b
    Example:
      dap init photos/leaves --backbone vit_small_patch16_224.augreg_in21k
    """
    index = read_training_data(source, dataset_options) if source else None
    _create_base(open_client(stack, server), index, base_options, seed=seed, **dict(training_options))
    print_line("Next: dap train DIRECTORY" + _format_location_flags(stack, server))


@expand_option_models
def train_tasks(
    sources: Annotated[
        list[Path], typer.Argument(help="One for each task: a directory, a zip, a tar or a label file.")
    ],
    name: Annotated[str | None, typer.Option(help="The task's name.", show_default="the source's")] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The checkpoint file.", show_default="taskN.pt, for the first unused N"),
    ] = None,
    no_add: Annotated[bool, typer.Option("--no-add", help="Only write the checkpoint.")] = False,
    quick: QuickOption = False,
    replace: ReplaceOption = False,
    drop_labels: DropLabelsOption = False,
    dry_run: DryRunOption = False,
    seed: SeedOption = 0,
    ray: RayOption = None,
    stack: StackOption = None,
    server: ServerOption = None,
    *,
    base_options: BaseOptions,
    training_options: TrainingOptions,
    dataset_options: DatasetOptions,
) -> None:
    """Train a task, write its checkpoint and add it. An empty stack first gets its permanent base.

    \b
    Example:
      dap train photos/leaves
    """
    client = open_client(stack, server)
    if len(sources) > 1 and (name or out):
        raise InvalidInputError(f"--name and --out take one source, but {len(sources)} were given.")
    ray_stack = client.require_stack("--ray") if ray else None
    indexes = [read_training_data(source, dataset_options) for source in sources]
    names = [require_name(index.name if name is None else name) for index in indexes]
    if duplicate := next((task_name for task_name in names if names.count(task_name) > 1), None):
        raise InvalidInputError(
            f"Two tasks would be named {duplicate!r}. Train one of them separately, with --name."
        )
    if not no_add:
        _check_addable(client, dict(zip(names, indexes, strict=True)), replace, drop_labels)
    _check_output_path(out)

    options: dict[str, Any] = {"seed": seed, **dict(training_options)}
    if (base := client.get_base()) is None:
        if dry_run:
            raise InvalidInputError(
                "--dry-run needs a stack with a base, but this one is empty. Run `dap init` first."
            )
        if quick and base_options.recipe not in (None, "default"):
            raise InvalidInputError(f"--quick does not apply to the {base_options.recipe} recipe.")
        base = _create_base(client, None if quick else indexes[0], base_options, **options)
    _check_base_options(base, base_options)

    if ray and ray_stack:
        with require_extra("ray"):
            from dap_training.distributed import train_on_ray
        results = train_on_ray(
            sources, names, ray_stack, ray, dataset_options=dataset_options, quick=quick, **options
        )
    else:
        results = _train_locally(indexes, names, base, quick=quick, **options)
    for result in results:
        path, info = _save_checkpoint(result.checkpoint, out), result.checkpoint.info
        print_skipped(result.skipped)
        sizes = f"{format_count(len(info.labels), 'label')}, {format_count(info.image_count, 'image')}"
        print_line(f"Wrote {path}: the task {info.name!r}, {sizes}. {result.generator_note}")
        print_suspects(result.suspects, MAX_LISTED_SUSPECTS)
        if no_add:
            _print_accuracy_in_stack(client, result.checkpoint)
        else:
            print_write_result(
                client.add(result.checkpoint, replace=replace, drop_labels=drop_labels, dry_run=dry_run),
                dry_run,
            )
        add_command = (
            f"stack add {shlex.quote(str(path))}{' --replace' * replace}{' --drop-labels' * drop_labels}"
        )
        next_command = add_command if no_add or dry_run else "predict IMAGE"
        print_line(f"Next: dap {next_command}{_format_location_flags(stack, server)}")


def _check_addable(
    client: StackClient, indexes: dict[str, DatasetIndex], replace: bool, drop_labels: bool
) -> None:
    """Raise before training the error that adding the tasks named in `indexes` would raise after it."""
    client.check_writable()
    if replace and drop_labels:
        return
    for task in client.list_tasks().tasks:
        if task.name in indexes:
            if not replace:
                raise create_name_conflict_error(task.name)
            plan_replacement(
                task.name, task.labels, task.relabelled, indexes[task.name].labels, drop_labels=False
            )


def _check_output_path(output_path: Path | None) -> None:
    if output_path and output_path.exists():
        raise ConflictError(f"{output_path} exists already. Choose another --out.")
    directory = next(
        parent for parent in (output_path or Path("task.pt")).absolute().parents if parent.exists()
    )
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InvalidInputError(
            f"A checkpoint cannot be written in {directory} ({error.strerror}). Give --out."
        ) from None


def _check_base_options(base: Base, base_options: BaseOptions) -> None:
    for option, value in base_options.model_dump(exclude_none=True).items():
        if (actual := getattr(base.architecture, option)) != (
            Path(value).name if option == "backbone" else value
        ):
            raise ConflictError(
                f"--{option.replace('_', '-')} is {value}, but the stack's permanent base {base} "
                f"has {actual}. Use a new --stack."
            )


def _create_base(
    client: StackClient, index: DatasetIndex | None, base_options: BaseOptions, **options: Any
) -> Base:
    options |= base_options.model_dump(exclude_none=True)
    with show_progress() as progress:
        base = client.create_base(
            lambda stack: dap_training.init_base(stack, index, **options, progress=progress)
        )
    print_line(f"Created the base {base}. It is permanent: another base means training every task again.")
    if index is None:
        print_stderr(
            "Its generator is untrained. One from `dap init DIRECTORY` makes every task more accurate."
        )
    return base


def _train_locally(
    indexes: list[DatasetIndex], names: list[str], base: Base, **options: Any
) -> Iterator[TrainingResult]:
    with require_extra("train"):
        from dap_training.task import run_training
    for index, name in zip(indexes, names, strict=True):
        with create_run_directory(base.id, name) as cache:  # kept until the caller has saved the checkpoint
            with show_progress() as progress:
                result = run_training(index, base, name=name, progress=progress, cache=cache, **options)
            yield result


def _save_checkpoint(checkpoint: Checkpoint, output_path: Path | None) -> Path:
    if output_path:
        checkpoint.save(output_path)
        return output_path
    paths = (Path(f"task{number}.pt") for number in itertools.count(1))
    return next(
        path for path in paths if not path.exists() and write_atomically(path, checkpoint.data, replace=False)
    )


def _print_accuracy_in_stack(client: StackClient, checkpoint: Checkpoint) -> None:
    try:
        if cost := client.add(checkpoint, replace=True, drop_labels=True, dry_run=True).cost:
            print_validation(cost.validation)
    except DapError as error:  # such as a service that was given only the read token
        print_line(f"No validation accuracy, which takes a dry run on the stack: {error}")


def _format_location_flags(stack: str | None, server: str | None) -> str:
    return "".join(
        f" --{flag} {shlex.quote(value)}"
        for flag, value in {"stack": stack, "server": server}.items()
        if value
    )
