"""A data set in a request: its query parameters, and which part of the body is which file.

Only the form's own conventions are here. Label files and directory layouts are read in a subprocess.
"""

import asyncio
import inspect
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from fastapi import Depends, Query, Request

from dap_serve.errors import InvalidInputError, NotInstalledError
from dap_serve.formats.record import require_name
from dap_serve.image_files import has_image_suffix
from dap_serve.schemas.datasets import DatasetOptions, UploadedFile

from ..jobs.runner import is_training_available
from ..jobs.workspace import translate_disk_errors
from .openapi import FILE, describe_body
from .uploads import MB, Part, receive_body

MAX_BODY_BYTES = 8192 * MB
MAX_PART_COUNT = 100_000
DATASET_FIELD = "dataset"
IMAGE_FIELDS = ("image", "images", "file", "files")
# zip, gzip, bzip2, xz, zstd and tar
ARCHIVE_SIGNATURE = re.compile(rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", re.DOTALL)
PARQUET_SIGNATURE = b"PAR1"
SIGNATURE_BYTES = 262

_FILES = {"type": "array", "items": FILE}
DATASET_BODY = describe_body(dataset=_FILES, label={"type": "string"}, image=_FILES)


def _parse_dataset_options(**values: Any) -> DatasetOptions:
    return DatasetOptions(**values)


# FastAPI expands a model into query parameters only on a route that has no others.
_parse_dataset_options.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=Query(field.default, description=field.description),
            annotation=field.annotation,
        )
        for name, field in DatasetOptions.model_fields.items()
    ]
)
DatasetQuery = Annotated[DatasetOptions, Depends(_parse_dataset_options)]


def require_training() -> None:
    if not is_training_available():
        raise NotInstalledError(
            "Training needs torch. Install dap-serve[train] on the server, or use `dap train --server`."
        )


async def receive_dataset(request: Request, directory: Path) -> list[UploadedFile] | None:
    """Store the body as `directory`/upload. Return its files, or None if it is one archive."""
    with translate_disk_errors(), (directory / "upload").open("w+b") as file:
        parts = await receive_body(request, file, MAX_BODY_BYTES, MAX_PART_COUNT)
        return await asyncio.to_thread(_list_files, parts)


def _list_files(parts: list[Part]) -> list[UploadedFile] | None:
    if len(parts) == 1:
        signature = Part(parts[0].file, size=SIGNATURE_BYTES).read()
        if ARCHIVE_SIGNATURE.match(signature):
            return None
        if signature.startswith(PARQUET_SIGNATURE):
            path = f"{(parts[0].filename or 'upload').removesuffix('.parquet')}.parquet"
            return [UploadedFile(path=path, offset=0, size=parts[0].size)]
    if parts[0].field is None:
        raise InvalidInputError("The body is not a zip, a tar, a Parquet file or a multipart form.")
    if parts[-1].field == "label" and not parts[-1].filename:
        raise InvalidInputError("The form ends with a `label`. Send each label before its images.")
    files, stated_label = [], None
    for part in parts:
        if part.field != DATASET_FIELD:
            part.check_image()
        if part.field == "label" and not part.filename:
            stated_label = part.read().decode(errors="replace")
        elif part.filename or part.field in IMAGE_FIELDS:
            files.append(_describe_file(part, stated_label))
        else:
            raise _create_unlabelled_error(part.field or "")
    # Without a file that could hold labels, an image outside any directory has none.
    if all(file.path == "unnamed" or has_image_suffix(PurePosixPath(file.path)) for file in files):
        for file in files:
            if file.use_parent_label and "/" not in file.path:
                raise _create_unlabelled_error(file.path)
    return files


def _describe_file(part: Part, stated_label: str | None) -> UploadedFile:
    """The label is the `label` field before an image field, or the name of any other field."""
    is_image_field = part.field in IMAGE_FIELDS
    label = stated_label if is_image_field else None if part.field == DATASET_FIELD else part.field
    return UploadedFile(
        path=(part.filename or "unnamed").replace("\\", "/").replace("%22", '"'),  # browsers escape quotes
        offset=part.offset,
        size=part.size,
        label=require_name(label.strip()) if label else None,
        use_parent_label=is_image_field and not label,
    )


def _create_unlabelled_error(name: str) -> InvalidInputError:
    return InvalidInputError(f"{name!r} is not a labelled image. Send a `label`, then its `image` files.")
