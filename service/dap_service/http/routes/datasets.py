"""The route that summarizes an uploaded data set without training on it."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

from fastapi import APIRouter, Request

from dap_serve.errors import InvalidInputError, TooLargeError, get_error_type
from dap_serve.schemas.datasets import UploadSummary
from dap_serve.schemas.jobs import JobEvent, JobSpec

from ...jobs.workspace import translate_disk_errors
from ..auth import Writer
from ..dataset_upload import DATASET_BODY, DatasetQuery, receive_dataset, require_training

INSPECTION_TIMEOUT_SECONDS = 120

router = APIRouter(prefix="/v1/datasets")


@router.post("/inspect", openapi_extra=DATASET_BODY)
async def inspect_dataset(request: Request, worker: Writer, dataset_options: DatasetQuery) -> UploadSummary:
    """What `POST /v1/jobs` would learn from the same body. Parts with an image's file name may be empty."""
    require_training()
    workspace = await asyncio.to_thread(worker.job_runner.create_workspace)
    try:
        files = await receive_dataset(request, workspace.directory)
        spec = JobSpec(stack="", name="upload", quick=False, files=files, dataset_options=dataset_options)
        return await asyncio.to_thread(_run_inspection, workspace.directory, spec)
    finally:
        await asyncio.to_thread(workspace.delete)


def _run_inspection(directory: Path, spec: JobSpec) -> UploadSummary:
    """Parse the untrusted files in a subprocess, so that they cannot stall or exhaust this worker."""
    with translate_disk_errors():
        (directory / "spec.json").write_text(spec.model_dump_json(), "utf-8")
    command = [sys.executable, "-m", "dap_training.job_process", str(directory), "--inspect"]
    # communicate() would close stdin, which tells the subprocess to exit.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        timer = threading.Timer(INSPECTION_TIMEOUT_SECONDS, process.kill)
        timer.start()
        output = process.stdout.readline() if process.stdout else b""
        timer.cancel()
        process.kill()
    if not output.endswith(b"\n"):
        raise TooLargeError(
            f"Listing the upload crashed or took more than {INSPECTION_TIMEOUT_SECONDS} s. "
            "Run `dap inspect` on it locally."
        )
    event = JobEvent.model_validate_json(output)
    if event.summary is None:
        raise get_error_type(event.error_status or InvalidInputError.status)(event.error)
    return event.summary
