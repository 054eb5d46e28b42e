"""The `dap review` commands."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from dap_serve.cli.options import (
    JsonOption,
    ServerOption,
    StackOption,
    create_app,
    open_client,
    set_global_options,
)
from dap_serve.cli.output import format_count, print_line, show_progress
from dap_serve.clients.client import StackClient
from dap_serve.errors import ConflictError, InvalidInputError, format_validation_error
from dap_serve.schemas.review import (
    MAX_PAGE_GROUPS,
    FeedbackRequest,
    ProductionAccuracy,
    ReviewItem,
    ReviewQuery,
    Subset,
)
from dap_serve.utils.concurrency import map_ordered
from dap_serve.utils.progress import track_progress

DOWNLOAD_CONCURRENCY = 8

app = create_app("Label the images that the service has captured.\n\n\b\nExample:\n  dap review list")
app.callback()(set_global_options)

IdsArgument = Annotated[list[str], typer.Argument(metavar="ID...", help="From `dap review list`.")]
SubsetOption = Annotated[Subset, typer.Option(help="`sample` is the unlabelled random sample.")]


@app.command("list")
def list_groups(
    subset: SubsetOption = "unlabelled",
    offset: Annotated[int, typer.Option(min=0, help="The number of groups to skip.")] = 0,
    limit: Annotated[int, typer.Option(min=1, max=MAX_PAGE_GROUPS, help="The number of groups.")] = 20,
    as_json: JsonOption = False,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """List the captured images in groups, and the production accuracy.

    \b
    Example:
      dap review list --subset sample
    """
    page = open_client(stack, server).list_review(ReviewQuery(subset=subset, offset=offset, limit=limit))
    if as_json:
        print(page.model_dump_json())
        return
    if not any(page.image_counts.values()):
        print("The review queue is empty. `dap serve --capture unknown,unsure,sample` fills it.")
        return
    print(
        f"{format_count(page.image_counts['unlabelled'], 'unlabelled image')}, "
        f"{page.image_counts['labelled']:,} labelled."
    )
    print_production_accuracy(page.production)
    for number, group in enumerate(page.groups, offset + 1):
        notes = [
            format_count(len(group.items), "image"),
            group.sample and "random sample",
            group.items[0].label and f"labelled {group.items[0].label}",
            group.suggested_label and f"probably {group.suggested_label}",
        ]
        print_line(f"Group {number} of {page.group_count}: {', '.join(note for note in notes if note)}")
        for item in group.items:
            prediction = f"{item.prediction.label} {item.prediction.confidence:.0%}"
            print_line(f"  {item.id}  {prediction} ({', '.join(item.reasons)})")
    if page.next_offset:
        print(f"--offset {page.next_offset} lists the next groups.")


@app.command("label")
def label_images(
    label: Annotated[str, typer.Argument(help="A new or an existing label.")],
    ids: IdsArgument,
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Label images, replacing their earlier labels.

    \b
    Example:
      dap review label rust $(dap review list --json | jq -r '.groups[0].items[].id')
    """
    result = open_client(stack, server).send_feedback(_create_request(ids=ids, label=label))
    print_line(f"Labelled {format_count(result.images, 'image')} as {label}.")
    for previous_label, count in result.previous_labels.items():
        print_line(f"This replaces the label {previous_label} on {format_count(count, 'image')}.")


@app.command("discard")
def discard_images(ids: IdsArgument, stack: StackOption = None, server: ServerOption = None) -> None:
    """Delete images permanently.

    \b
    Example:
      dap review discard $(dap review list --json | jq -r '.groups[].items[].id')
    """
    result = open_client(stack, server).send_feedback(_create_request(ids=ids, discard=True))
    print(f"Deleted {format_count(result.images, 'image')}.")


@app.command("export")
def export_images(
    output_directory: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    stack: StackOption = None,
    server: ServerOption = None,
) -> None:
    """Write the labelled images as a data set that `dap train` reads.

    \b
    Example:
      dap review export reviewed && dap train reviewed --quick
    """
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InvalidInputError(f"The output directory {output_directory} is not empty. Give a new one.")
    client = open_client(stack, server)
    if not (labels := {item.id: item.label for item in _iter_labelled_items(client)}):
        raise ConflictError("The review queue has no labelled image. Label some with `dap review label`.")
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    images = zip(labels, map_ordered(client.read_review_image, labels, DOWNLOAD_CONCURRENCY), strict=True)
    with show_progress() as progress:
        for capture_id, data in track_progress(images, progress, "Exporting", len(labels)):
            (output_directory / f"{capture_id}.jpg").write_bytes(data)
    # A label can be any text, which a directory name or a spreadsheet-safe CSV cell cannot hold.
    lines = (json.dumps({"file_name": f"{key}.jpg", "label": label}) + "\n" for key, label in labels.items())
    (output_directory / "metadata.jsonl").write_text("".join(lines))
    label_count = format_count(len(set(labels.values())), "label")
    print_line(f"Wrote {format_count(len(labels), 'image')} with {label_count} to {output_directory}.")


def print_production_accuracy(production: ProductionAccuracy) -> None:
    if production.accuracy_interval:
        low, high = production.accuracy_interval
        print(
            f"Production accuracy: {production.accuracy:.1%} (95% interval {low:.0%} to {high:.0%}), "
            f"from {production.labelled:,} labelled of {format_count(production.sampled, 'sampled image')}."
        )


def _iter_labelled_items(client: StackClient) -> Iterator[ReviewItem]:
    offset: int | None = 0
    while offset is not None:
        page = client.list_review(ReviewQuery(subset="labelled", offset=offset, limit=MAX_PAGE_GROUPS))
        yield from (item for group in page.groups for item in group.items)
        offset = page.next_offset


def _create_request(**fields: Any) -> FeedbackRequest:
    try:
        return FeedbackRequest(**fields)
    except ValidationError as error:
        raise InvalidInputError(f"{format_validation_error(error)}.") from None
