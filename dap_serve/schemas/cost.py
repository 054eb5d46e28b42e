"""The estimated effect of adding a task."""

from pydantic import BaseModel

from dap_serve.schemas.training import Collision, Validation


class TaskCost(BaseModel, frozen=True):
    """The fraction `share` of an old task's images gets another label from the new task."""

    task: str
    probes: int  # the number of calibration images behind the estimate
    share: float | None  # None without calibration images
    collisions: list[Collision]


class SharedLabel(BaseModel, frozen=True):
    """A label of the new task that other `tasks` have too. It counts as one label."""

    label: str
    tasks: list[str]


class Cost(BaseModel, frozen=True):
    tasks: list[TaskCost]  # the largest share first
    shared_labels: list[SharedLabel]
    similar_labels: dict[str, str]  # a new label, and a distinct old label that differs only in case
    validation: Validation = Validation()  # of the new task
