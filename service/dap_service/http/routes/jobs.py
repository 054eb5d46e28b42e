"""Routes that train a task on uploaded images."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from dap_serve.errors import ConflictError, InvalidInputError
from dap_serve.formats.record import require_name
from dap_serve.review.training import check_review_training
from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.schemas.jobs import JobSource, JobSpec
from dap_serve.stack.stack import Stack, create_name_conflict_error

from ...jobs.job import Job
from ..auth import Reader, Writer
from ..dataset_upload import DATASET_BODY, DatasetQuery, receive_dataset, require_training
from ..openapi import DropLabels, Expect, Replace

_OPTIONAL_DATASET_BODY = {"requestBody": DATASET_BODY["requestBody"] | {"required": False}}

router = APIRouter(prefix="/v1/jobs")


class RecentJobs(BaseModel):
    jobs: list[Job]


@router.post("", status_code=202, openapi_extra=_OPTIONAL_DATASET_BODY)
async def create_job(
    request: Request,
    response: Response,
    worker: Writer,
    dataset_options: DatasetQuery,
    name: Annotated[str, Query(description="The task's name.")],
    source: Annotated[
        JobSource, Query(description="`review`: the labelled captures, not a body.")
    ] = "upload",
    quick: Annotated[
        bool | None, Query(description="Fit the statistics and the head only. The default for source=review.")
    ] = None,
    review: Annotated[bool, Query(description="Wait for approval before the task goes live.")] = False,
    replace: Replace = False,
    drop_labels: DropLabels = False,
    expect: Expect = None,
) -> Job:
    """Train a task on an archive, a form of `dataset` files, or a form of each `label` and its images."""
    require_training()
    name = require_name(name)
    if source == "review":
        if dataset_options != DatasetOptions() or await _has_body(request):
            raise InvalidInputError("source=review takes no body and no data set options.")
        if await asyncio.to_thread(check_review_training, worker.stack, worker.review_queue, name):
            replace = drop_labels = True  # the queue has all of that task's images that still have a label
    await asyncio.to_thread(_check_preconditions, worker.stack, name, replace, expect)
    workspace = await asyncio.to_thread(worker.job_runner.create_workspace)
    try:
        files = await receive_dataset(request, workspace.directory) if source == "upload" else None
        spec = JobSpec(
            stack=worker.settings.stack,
            name=name,
            source=source,
            quick=source == "review" if quick is None else quick,
            files=files,
            dataset_options=dataset_options,
        )
        options = {"review": review, "replace": replace, "drop_labels": drop_labels}
        job = await asyncio.to_thread(worker.job_runner.submit, workspace, spec, **options)
    except BaseException:
        workspace.delete()
        raise
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(worker: Writer) -> RecentJobs:
    """The latest jobs, newest first."""
    return RecentJobs(jobs=worker.jobs.list_recent())


@router.get("/{id}")
def get_job(worker: Reader, id: str) -> Job:
    """A job's progress, and then its validation metrics and its cost to the old tasks."""
    return worker.jobs.get(id)


@router.post("/{id}/publish")
def publish_job(
    worker: Writer,
    id: str,
    replace: Replace = False,
    drop_labels: DropLabels = False,
    dry_run: Annotated[bool, Query(description="Only compute the cost for the current version.")] = False,
    expect: Expect = None,
) -> Job:
    """Add the task of a job that waits for review."""
    return worker.jobs.publish(id, replace=replace, drop_labels=drop_labels, dry_run=dry_run, expect=expect)


@router.delete("/{id}")
def cancel_job(worker: Writer, id: str) -> Job:
    """Cancel a job, or discard one that waits for review."""
    return worker.jobs.cancel(id)


async def _has_body(request: Request) -> bool:
    return bool(await anext(request.stream(), b""))


def _check_preconditions(stack: Stack, name: str, replace: bool, expect: int | None) -> None:
    """Refuse a job before its upload if the stack is not in the state that the client assumes."""
    version = stack.version
    if expect not in (None, version):
        raise ConflictError(
            f"The stack is at version {version}, but expect is {expect}. List the tasks again."
        )
    if not replace and name in stack.get_state(version).tasks:
        raise create_name_conflict_error(name)
