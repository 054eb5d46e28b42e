"""`dap inspect`, and the data set summary that the training commands share."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dap_serve.cli.options import JsonOption, ServerOption, StackOption, open_client
from dap_serve.cli.output import (
    escape_control_characters,
    format_count,
    print_line,
    print_skipped,
    show_progress,
)
from dap_serve.errors import ConflictError
from dap_serve.schemas.datasets import DatasetInspection, DatasetOptions, DatasetSummary, SplitCounts, Suspect
from dap_training.cli.options import expand_option_models
from dap_training.data.index import DatasetIndex, read_index
from dap_training.data.suspects import inspect_labels

SPLITS = tuple(SplitCounts.model_fields)


@expand_option_models
def inspect_dataset(
    source: Annotated[Path, typer.Argument(help="A directory, a zip, a tar or a label file.")],
    suspects: Annotated[
        bool, typer.Option("--suspects", help="List probably mislabelled images, using the stack's base.")
    ] = False,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
    *,
    dataset_options: DatasetOptions,
) -> None:
    """Show a data set's format, its image counts by label and split, and what is skipped.

    \b
    Example:
      dap inspect export.zip --label-column species
    """
    index = read_index(source, dataset_options)
    if not suspects:
        summary = index.summarize()
    elif base := open_client(stack, server).get_base():
        with show_progress() as progress:
            summary = inspect_labels(index, base, progress)
    else:
        raise ConflictError(
            "--suspects needs a stack with a base. Give --stack or --server, or run `dap init`."
        )
    if as_json:
        print(summary.model_dump_json(ensure_ascii=True))
        return
    print_summary(summary)
    if isinstance(summary, DatasetInspection):
        print_suspects(summary.suspects)
        if not summary.suspects:
            print("No image appears to be mislabelled.")


def read_training_data(source: Path, options: DatasetOptions) -> DatasetIndex:
    """Print the summary of `source`, and return what may be trained on."""
    index = read_index(source, options)
    print_summary(index.summarize())
    return replace(index, skipped=[]).select_training_data()  # so that the report does not repeat them


def print_summary(summary: DatasetSummary) -> None:
    """Print the counts to stdout, and the skipped files to stderr."""
    counts = {
        label: [getattr(split_counts, split) for split in SPLITS]
        for label, split_counts in summary.labels.items()
    }
    image_count = format_count(sum(map(sum, counts.values())), "image")
    lines = [f"{summary.name}: {image_count}, {format_count(len(counts), 'label')}, from {summary.format}."]
    lines.append("".join(f"{split:>12}" for split in SPLITS) + "  label")
    lines += ["".join(f"{count:>12,}" for count in row) + f"  {label}" for label, row in counts.items()]
    print("\n".join(map(escape_control_characters, lines)), flush=True)
    print_skipped(summary.skipped)


def print_suspects(suspects: list[Suspect], max_count: int | None = None) -> None:
    if suspects:
        print(f"Probably mislabelled: {format_count(len(suspects), 'image')}")
    for suspect in suspects[:max_count]:
        print_line(f"  {suspect.path}: labelled {suspect.label}, but resembles {suspect.predicted}")
    if max_count and len(suspects) > max_count:
        print("  … `dap inspect SOURCE --suspects` lists them all.")
