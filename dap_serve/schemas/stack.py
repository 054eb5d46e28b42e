"""Results of reading and writing a stack, as the command line and the service return them."""

from datetime import datetime

from pydantic import BaseModel

from dap_serve.formats.record import Digest
from dap_serve.schemas.cost import Cost


class WriteResult(BaseModel, frozen=True):
    """The outcome of a write. `version` is the stack's version after it."""

    version: int
    changed: bool
    change: str
    cost: Cost | None = None
    dropped_labels: list[str] = []  # labels of a replaced task that its replacement lacks


class TaskSummary(BaseModel, frozen=True):
    name: str
    labels: list[str]
    images: int
    accuracy: float | None  # on its validation images, with all tasks competing
    own_generator: bool
    checkpoint: str
    bytes: int
    # Label changes that are not in the checkpoint file: its label → current name, or None if retired.
    relabelled: dict[str, str | None] = {}


class TaskListing(BaseModel, frozen=True):
    version: int
    base: Digest | None
    backbone: str | None
    compiler_version: int | None = None  # of the base's graphs; None if it needs `dap stack compile`
    unknown_rate: float
    tasks: list[TaskSummary]


class VersionSummary(BaseModel, frozen=True):
    version: int
    created: datetime
    change: str
    tasks: list[str]


class VersionListing(BaseModel, frozen=True):
    version: int
    versions: list[VersionSummary]  # newest first
