"""Routes that read and change the stack."""

import asyncio
import json
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, NonNegativeInt, ValidationError

from dap_serve.clients.local import list_tasks, list_versions, summarize_task
from dap_serve.errors import InvalidInputError, NotFoundError, UnavailableError, format_validation_error
from dap_serve.formats import checkpoint
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.record import require_name
from dap_serve.inference.loader import DELETED_STACK_MESSAGE
from dap_serve.schemas.stack import TaskListing, VersionListing, WriteResult
from dap_serve.stack import base_archive

from ...worker import Worker
from ..auth import Reader, Writer
from ..openapi import FILE, DropLabels, Expect, Replace, describe_body
from ..uploads import MB, create_upload_file, receive_body

MAX_LABEL_CHANGES_HEADER_BYTES = 2048  # proxies commonly limit response headers to 4 kB in all

router = APIRouter(prefix="/v1")
DOWNLOAD_OPTIONS: dict = {
    "response_class": Response,
    "responses": {200: {"content": {"application/octet-stream": {"schema": FILE}}}},
}


class Rollback(BaseModel, extra="forbid"):
    version: NonNegativeInt
    expect: NonNegativeInt | None = None


class InstallResult(BaseModel):
    version: int
    changed: bool
    base: str


@router.get("/tasks")
def get_tasks(worker: Reader, version: Annotated[int | None, Query(ge=0)] = None) -> TaskListing:
    """The tasks of `version`, by default the current one."""
    _check_stack_exists(worker)
    return list_tasks(worker.stack, version)


@router.post("/tasks", openapi_extra=describe_body())
async def add_task(
    request: Request,
    worker: Writer,
    replace: Replace = False,
    drop_labels: DropLabels = False,
    dry_run: bool = False,
    expect: Expect = None,
) -> WriteResult:
    """Add the checkpoint in the body, and report its cost to the old tasks."""
    (part,) = await receive_body(request, create_upload_file(request), checkpoint.MAX_BYTES)

    def read_and_add() -> WriteResult:
        with worker.add_lock:  # waiting uploads stay on disk
            return worker.add(
                Checkpoint(part.read()),
                replace=replace,
                drop_labels=drop_labels,
                dry_run=dry_run,
                expect=expect,
            )

    return await asyncio.to_thread(read_and_add)


@router.delete("/tasks/{name:path}")
def remove_task(worker: Writer, name: str, expect: Expect = None) -> WriteResult:
    """Remove a task. A rollback brings it back."""
    return worker.stack.remove(name, expect=expect)


@router.get("/checkpoint", **DOWNLOAD_OPTIONS)
def download_checkpoint(
    worker: Writer, task: str, version: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    """A task's checkpoint in `version`, by default the current one. It needs the write token, since it
    holds the queries of some of its images.

    The file does not contain renames and retirements. The header `Dap-Label-Change-Count` counts them, and
    `Dap-Label-Changes` lists them as JSON if they fit; `relabelled` in the task listing always does.
    """
    name, stack = require_name(task), worker.stack
    summary = summarize_task(stack.load_task(name, stack.get_state(version).get_task(name)))
    data = stack.store.get_cached_blob(summary.checkpoint)
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(task, safe='')}.pt",
        "Dap-Label-Change-Count": str(len(summary.relabelled)),
    }
    if len(label_changes := json.dumps(summary.relabelled)) <= MAX_LABEL_CHANGES_HEADER_BYTES:
        headers["Dap-Label-Changes"] = label_changes
    return Response(data, media_type="application/octet-stream", headers=headers)


@router.get("/versions")
def get_versions(
    worker: Reader,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[int | None, Query(ge=1)] = None,
) -> VersionListing:
    """The versions, newest first."""
    _check_stack_exists(worker)
    return list_versions(worker.stack, limit, before)


@router.post(
    "/rollback",
    openapi_extra={
        "requestBody": {"content": {"application/json": {"schema": Rollback.model_json_schema()}}}
    },
)
async def roll_back(
    request: Request,
    worker: Writer,
    version: Annotated[int | None, Query(ge=0)] = None,
    expect: Expect = None,
) -> WriteResult:
    """Write a new version with the contents of the one that the URL or the JSON body names."""
    (part,) = await receive_body(request, create_upload_file(request), MB // 16)
    try:  # regardless of Content-Type, since `curl -d` labels JSON as a form
        body = (
            Rollback.model_validate_json(part.read() or "{}")
            if version is None
            else Rollback(version=version)
        )
    except ValidationError as error:
        raise InvalidInputError(
            f'Specify `version`, as ?version=3 or {{"version": 3}} ({format_validation_error(error)}).'
        ) from None
    return await asyncio.to_thread(
        worker.stack.rollback, body.version, expect=body.expect if expect is None else expect
    )


@router.post("/labels/rename")
def rename_label(worker: Writer, label: str, to: str, expect: Expect = None) -> WriteResult:
    """Rename a label in every task. Renaming it to another label merges the two."""
    return worker.stack.rename_label(label, to, expect=expect)


@router.post("/labels/retire")
def retire_label(worker: Writer, label: str, expect: Expect = None) -> WriteResult:
    """Stop predicting a label."""
    return worker.stack.retire_label(label, expect=expect)


@router.post("/unknown-rate")
def set_unknown_rate(worker: Writer, rate: float, expect: Expect = None) -> WriteResult:
    """Set the largest fraction of known images that `unknown` may flag."""
    return worker.stack.set_unknown_rate(rate, expect=expect)


@router.get("/base", **DOWNLOAD_OPTIONS)
def get_base(worker: Reader) -> Response:
    """The base, as a tar file."""
    if not worker.stack.has_base:
        raise NotFoundError(
            "The stack has no base yet. Send one with PUT /v1/base, or run `dap init --server URL`."
        )
    base = worker.stack.base
    for digest in base.list_blob_digests():  # the status code cannot change once streaming has begun
        if not worker.stack.store.exists(f"blobs/{digest}"):
            raise UnavailableError(f"The base's blobs/{digest} is missing. Restore it from a backup.")
    return StreamingResponse(base_archive.archive_base(base), media_type="application/octet-stream")


@router.put("/base", openapi_extra=describe_body())
async def put_base(request: Request, worker: Writer) -> InstallResult:
    """Give an empty stack its permanent base, as GET /v1/base gives it."""

    def install_base() -> InstallResult:
        file.seek(0)
        changed = base_archive.install_base(worker.stack, file)
        return InstallResult(version=worker.stack.version, changed=changed, base=worker.stack.base.id)

    file = create_upload_file(request)
    await receive_body(request, file, base_archive.MAX_BYTES)
    return await asyncio.to_thread(install_base)


def _check_stack_exists(worker: Worker) -> None:
    """A deleted stack must not be listed as an empty one."""
    if worker.loader.is_stack_deleted and not worker.stack.version:
        raise UnavailableError(DELETED_STACK_MESSAGE)
