"""Requests and responses of the review queue."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, model_validator

from dap_serve.formats.record import Name
from dap_serve.formats.review import CapturedPrediction, CaptureReason
from dap_serve.schemas.predictions import ID_PATTERN

MAX_FEEDBACK_IDS = 10_000
MAX_PAGE_GROUPS = 100

Subset = Literal["unlabelled", "sample", "labelled"]
PredictionId = Annotated[str, StringConstraints(pattern=f"^{ID_PATTERN}$")]


class ReviewQuery(BaseModel, frozen=True):
    subset: Annotated[Subset, Field(description="`sample` is the unlabelled random sample.")] = "unlabelled"
    offset: Annotated[int, Field(ge=0, description="The number of groups to skip.")] = 0
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE_GROUPS, description="Groups per page.")] = 20


class ReviewItem(BaseModel, frozen=True):
    id: PredictionId
    captured: datetime
    reasons: list[CaptureReason]
    prediction: CapturedPrediction  # as it was served
    label: str | None
    thumbnail: str  # a URL path, which requires the write token


class ReviewGroup(BaseModel, frozen=True):
    suggested_label: str | None
    sample: bool  # whether the images are from the random sample
    items: list[ReviewItem]  # in a cluster, the most typical first


class ProductionAccuracy(BaseModel, frozen=True):
    """The accuracy of the served predictions in the random sample."""

    sampled: int
    labelled: int
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None  # the 95% Wilson interval


class ReviewPage(BaseModel, frozen=True):
    groups: list[ReviewGroup]
    group_count: int
    next_offset: int | None
    image_counts: dict[Subset, int]
    production: ProductionAccuracy
    tasks: list[str]  # the current tasks that were trained on this queue
    capture: list[CaptureReason] | None = None  # the service's DAP_CAPTURE; None without a service


class FeedbackRequest(BaseModel, frozen=True, extra="forbid"):
    """Either `label`, which is null to remove the images' labels, or `discard`."""

    ids: Annotated[list[PredictionId], Field(min_length=1, max_length=MAX_FEEDBACK_IDS)]
    label: Name | None = None
    discard: bool = False

    @model_validator(mode="after")
    def _require_one_action(self) -> Self:
        if ("label" in self.model_fields_set) == self.discard:
            raise ValueError("exactly one of label and discard is required")
        return self


class FeedbackResult(BaseModel, frozen=True):
    images: int
    previous_labels: dict[str, int]  # the labels that were replaced or removed, with their image counts


class PredictionChange(BaseModel, frozen=True):
    """None stands for `unknown`."""

    before: str | None
    after: str | None
    images: int


class LabelConflict(BaseModel, frozen=True):
    """Images that have `label` in the review queue, but that `task` would predict as `predicted`."""

    label: str
    predicted: str
    task: str
    images: int


class TaskPreview(BaseModel, frozen=True):
    """The estimated effect of a new task on the captured images. Each list has the most frequent first."""

    sample_images: int
    changed_images: int
    changes: list[PredictionChange]
    labelled_images: int
    conflicting_images: int
    conflicts: list[LabelConflict]
