"""Messages between the service and the subprocess of a training job."""

from typing import Literal

from pydantic import BaseModel

from dap_serve.schemas.datasets import DatasetOptions, UploadedFile, UploadSummary
from dap_serve.schemas.training import Report

JobSource = Literal["upload", "review"]


class JobSpec(BaseModel, frozen=True):
    """What a job's process is to train."""

    stack: str
    name: str
    quick: bool
    source: JobSource = "upload"
    files: list[UploadedFile] | None  # None where the upload is one archive
    dataset_options: DatasetOptions = DatasetOptions()


class JobEvent(BaseModel, frozen=True):
    """A line from a job's process."""

    stage: str | None = None
    done: int = 0
    total: int = 0
    report: Report | None = None
    unusable_labels: list[str] = []  # with `report`: uploaded labels that the trained task lacks
    summary: UploadSummary | None = None
    error: str | None = None
    error_status: int | None = None  # the HTTP status of `error`
