"""The manifest: the stored record of one version of a stack. See docs/formats.md."""

from datetime import datetime
from typing import Annotated, ClassVar

from pydantic import BaseModel, Field, NonNegativeInt

from dap_serve.errors import NotFoundError
from dap_serve.formats.record import Digest, Name, Record

MAX_UNKNOWN_RATE = 0.5


class TaskReference(BaseModel, frozen=True, extra="forbid"):
    """A task in a version: its checkpoint, and the label changes made since it was trained."""

    checkpoint: Digest
    # Maps a label of the checkpoint to its current name, or to None if it is retired.
    relabelled: dict[Name, Name | None] = {}


class StackState(BaseModel, frozen=True, extra="forbid"):
    """Everything besides the base that determines a version's predictions."""

    tasks: dict[Name, TaskReference] = {}
    unknown_rate: Annotated[float, Field(ge=0, le=MAX_UNKNOWN_RATE)] = 0.05

    def get_task(self, name: str) -> TaskReference:
        if name not in self.tasks:
            raise create_missing_task_error(name, list(self.tasks))
        return self.tasks[name]

    def with_tasks(self, tasks: dict[str, TaskReference]) -> StackState:
        return self.model_copy(update={"tasks": dict(sorted(tasks.items()))})


class Manifest(Record, frozen=True, validate_by_name=True):
    FORMAT: ClassVar[int] = 1

    version: NonNegativeInt
    base: Digest
    created: datetime
    change: str
    state: Annotated[StackState, Field(alias="contents")]


def get_manifest_key(version: int) -> str:
    return f"versions/{version:08d}.json"


def create_missing_task_error(name: str, names: list[str]) -> NotFoundError:
    listed_names = ", ".join(map(repr, names[:10])) + (", …" if len(names) > 10 else "")
    return NotFoundError(
        f"There is no task named {name[:300]!r}. The stack has {listed_names or 'no tasks'}."
    )
