"""The results of training a task."""

from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

from dap_serve.schemas.datasets import Suspect


class LabelScore(BaseModel, frozen=True):
    label: str
    images: int
    precision: float | None  # None if the label was never predicted
    recall: float | None  # None if it has no images


def compute_label_scores(labels: Sequence[str], predictions: Sequence[str]) -> list[LabelScore]:
    """Return the precision and recall of each label that occurs in either sequence."""
    true_counts, predicted_counts = Counter(labels), Counter(predictions)
    correct_counts = Counter(a for a, b in zip(labels, predictions, strict=True) if a == b)
    return [
        LabelScore(
            label=label,
            images=true_counts[label],
            precision=correct_counts[label] / predicted_counts[label] if predicted_counts[label] else None,
            recall=correct_counts[label] / true_counts[label] if true_counts[label] else None,
        )
        for label in sorted(true_counts | predicted_counts)
    ]


class Collision(BaseModel, frozen=True):
    """The fraction `share` of `label`'s images is predicted as `taken_by`, a label of another task."""

    label: str
    taken_by: str
    share: float


class Mistake(BaseModel, frozen=True):
    image: str  # its name or, outside a `Report`, its index among the checkpoint's calibration images
    label: str
    predicted: str
    confidence: float


class Validation(BaseModel, frozen=True):
    """A task's results on its validation images in a stack, with all tasks competing."""

    validation_images: int = 0
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None  # the 95% Wilson interval
    labels: list[LabelScore] = []
    mistakes: list[Mistake] = []  # the most confident first
    collisions: list[Collision] = []  # the images that other tasks take


class Report(Validation, frozen=True):
    images: int
    skipped: list[str]
    suspects: list[Suspect] = []  # the most probable first
    generator: str  # whether the task has a generator, and why
