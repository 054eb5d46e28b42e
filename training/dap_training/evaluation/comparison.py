"""What got better and worse between two versions, on the same images."""

from collections import Counter
from collections.abc import Sequence

from pydantic import BaseModel

from dap_serve.utils.text import escape_surrogates
from dap_training.evaluation.metrics import ExampleResult, compute_accuracy

type ResultPair = tuple[ExampleResult, ExampleResult]  # one image's baseline result and evaluated result


class LabelChange(BaseModel, frozen=True):
    label: str
    images: int
    baseline_recall: float
    recall: float


class ImageChange(BaseModel, frozen=True):
    path: str
    label: str
    baseline_predicted: str
    predicted: str


class Changes(BaseModel, frozen=True):
    labels: list[LabelChange]  # the largest change first
    images: list[ImageChange]  # the most confident first


class Comparison(BaseModel, frozen=True):
    """`version`, `accuracy` and `known_images` are the baseline's."""

    version: int
    accuracy: float
    known_images: int  # whose label the baseline has
    drop: float | None  # in accuracy on those images, so that new labels cannot offset a regression
    better: Changes
    worse: Changes


def compare_results(pairs: Sequence[ResultPair], baseline_version: int) -> Comparison:
    image_counts = Counter(result.example.label for _, result in pairs)
    baseline_counts, counts = (
        Counter(result.example.label for result in results if result.is_correct)
        for results in zip(*pairs, strict=True)
    )
    labels = [
        LabelChange(
            label=label,
            images=total,
            baseline_recall=baseline_counts[label] / total,
            recall=counts[label] / total,
        )
        for label, total in sorted(image_counts.items())
    ]
    labels.sort(key=lambda change: -abs(change.recall - change.baseline_recall))
    losses = [
        baseline.is_correct - result.is_correct for baseline, result in pairs if baseline.has_known_label
    ]
    return Comparison(
        version=baseline_version,
        accuracy=compute_accuracy([baseline for baseline, _ in pairs]),
        known_images=len(losses),
        drop=sum(losses) / len(losses) if losses else None,
        better=Changes(
            labels=[change for change in labels if change.recall > change.baseline_recall],
            images=list(map(_describe_change, select_changed_pairs(pairs, is_correct=True))),
        ),
        worse=Changes(
            labels=[change for change in labels if change.recall < change.baseline_recall],
            images=list(map(_describe_change, select_changed_pairs(pairs, is_correct=False))),
        ),
    )


def select_changed_pairs(pairs: Sequence[ResultPair], *, is_correct: bool) -> list[ResultPair]:
    """Return the images that became correct, or became errors, in descending order of confidence."""
    changed = (pair for pair in pairs if pair[0].is_correct != pair[1].is_correct == is_correct)
    return sorted(changed, key=lambda pair: -pair[1].confidence)


def _describe_change(pair: ResultPair) -> ImageChange:
    baseline, result = pair
    return ImageChange(
        path=escape_surrogates(result.example.name),
        label=result.example.label,
        baseline_predicted=baseline.predicted,
        predicted=result.predicted,
    )
