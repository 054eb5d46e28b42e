"""`dap predict`."""

import csv
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from dap_serve.cli.options import PrecisionOption, RayOption, ServerOption, StackOption, open_client
from dap_serve.cli.output import escape_control_characters, format_count, print_line, print_stderr
from dap_serve.clients.local import predict_files
from dap_serve.errors import InvalidInputError
from dap_serve.image_files import find_images
from dap_serve.inference.classifier import DEFAULT_TOP
from dap_serve.schemas.predictions import Row, escape_csv_cell
from dap_serve.utils.imports import require_extra

CSV_COLUMNS = ("path", "label", "confidence", "task", "unknown", "version", "error")


def predict(
    paths: Annotated[
        list[str], typer.Argument(help="Images and directories; with --ray, s3:// prefixes too.")
    ],
    top: Annotated[int | None, typer.Option(min=1, help="How many labels to give for each image.")] = None,
    task: Annotated[str | None, typer.Option(help="Choose among this task's labels only.")] = None,
    version: Annotated[
        int | None, typer.Option(min=1, help="The stack's version to use.", show_default="the newest")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each image.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe in a spreadsheet.")] = False,
    precision: PrecisionOption = None,
    ray: RayOption = None,
    output_location: Annotated[
        str | None, typer.Option("--out", help="With --ray: a new directory for the Parquet files.")
    ] = None,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Classify images. An invalid image is reported, the others are classified, and the exit code is 2.

    \b
    Example:
      dap predict photos/ leaf.jpg --top 3
    """
    client, label_count = open_client(stack, server), top or DEFAULT_TOP
    if as_json + as_csv + bool(ray) > 1 or bool(ray) != bool(output_location):
        raise InvalidInputError("Choose one of --json, --csv, and --ray with --out.")
    if ray and output_location:
        source = client.require_stack("--ray")
        with require_extra("ray"):
            from dap_serve.distributed.predict import predict_on_ray
        result = predict_on_ray(
            source,
            paths,
            output_location,
            ray,
            top=label_count,
            task=task,
            version=version,
            precision=precision,
        )
        print_line(
            f"Wrote {format_count(result.row_count, 'row')} of version {result.version} "
            f"to {output_location}; {result.error_count:,} with an error."
        )
        raise typer.Exit(InvalidInputError.exit_code if result.error_count else 0)

    if url := next((path for path in paths if "://" in path), None):
        raise InvalidInputError(f"{url} is a URL. Give files and directories, or an s3:// prefix with --ray.")
    images = find_images([Path(path) for path in paths])
    if precision:
        rows = predict_files(
            client.require_stack("--precision"), images, label_count, task, version, precision
        )
    else:
        rows = client.predict_files(images, label_count, task, version)
    print_row = (
        _print_json if as_json else (_create_csv_printer if as_csv else _create_text_printer)(top or 1)
    )
    has_errors = False
    for row in rows:
        print_row(row)
        sys.stdout.flush()
        if "error" in row:
            has_errors = True
            print_stderr(f"Error: {row['error']}")
    raise typer.Exit(InvalidInputError.exit_code if has_errors else 0)


def _print_json(row: Row) -> None:
    print(json.dumps(row))


def _create_text_printer(label_count: int) -> Callable[[Row], None]:
    def print_row(row: Row) -> None:
        if "error" not in row:
            scores = ", ".join(
                f"{score['label']} {score['confidence']:.1%}" for score in row["top"][:label_count]
            )
            print_line(f"{row['path']}: {scores} ({row['task']}{', unknown' if row['unknown'] else ''})")

    return print_row


def _create_csv_printer(label_count: int) -> Callable[[Row], None]:
    """Print the header. Labels after the first get the columns `label_2`, `confidence_2` and so on."""
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    rank_columns = [
        f"{field}_{rank}" for rank in range(2, label_count + 1) for field in ("label", "confidence")
    ]
    print(",".join([*CSV_COLUMNS, *rank_columns]))

    def print_row(row: Row) -> None:
        rank_cells = [value for score in row.get("top", [])[1:label_count] for value in score.values()]
        cells = [*map(row.get, CSV_COLUMNS), *rank_cells, *[None] * (len(rank_columns) - len(rank_cells))]
        writer.writerow(
            escape_control_characters(escape_csv_cell(cell), keep="\t\n") if isinstance(cell, str) else cell
            for cell in cells
        )

    return print_row
