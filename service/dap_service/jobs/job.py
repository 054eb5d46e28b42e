"""The stored record of a training job. See docs/formats.md."""

from typing import ClassVar, Literal

from pydantic import AwareDatetime, BaseModel, Field

from dap_serve.formats.record import Digest, Record
from dap_serve.schemas.cost import Cost
from dap_serve.schemas.jobs import JobSource
from dap_serve.schemas.review import TaskPreview
from dap_serve.schemas.training import Report


class PendingCommit(BaseModel, frozen=True):
    """Saved before a job's task is added, so that the outcome can be read from the stack after a crash."""

    checkpoint: Digest
    after_version: int


class Job(Record, frozen=True):
    FORMAT: ClassVar[int] = 2  # format 1 lacks only fields that have a default

    id: str
    name: str
    source: JobSource = "upload"
    quick: bool
    review: bool
    replace: bool
    drop_labels: bool = False
    status: Literal["queued", "running", "review", "done", "failed", "cancelled"] = "queued"
    updated: AwareDatetime
    stage: str = "Queued"
    done: int = 0
    total: int = 0
    report: Report | None = None
    unusable_labels: list[str] = Field(default_factory=list)  # sent, but without a usable training image
    cost: Cost | None = None
    preview: TaskPreview | None = None  # the effect on the captured images
    dropped_labels: list[str] = Field(default_factory=list)  # of the replaced task, lacking in the new one
    checked_version: int | None = None  # the stack version that the three fields above describe
    pending_commit: PendingCommit | None = None
    version: int | None = None  # the stack version that published the task
    error: str | None = None

    @property
    def is_active(self) -> bool:
        return self.status in ("queued", "running")
