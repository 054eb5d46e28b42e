"""Metrics of a classifier's results on labelled images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from dap_serve.decision.cost import compute_wilson_interval
from dap_serve.errors import InvalidInputError
from dap_serve.schemas.training import LabelScore, compute_label_scores
from dap_training.data.index import Example

CALIBRATION_BIN_COUNT = 15


@dataclass(frozen=True)
class ExampleResult:
    """The fields that default to None are not in a service's predictions."""

    example: Example
    predicted: str
    confidence: float
    has_known_label: bool  # whether any task has the image's label
    is_unknown: bool
    used_early_exit: bool
    used_second_pass: bool
    matched_task: int | None = None
    is_match_correct: bool | None = None  # whether the matched task has the image's label
    unknown_margin: float | None = None  # negative for an image that is flagged as unknown
    depth_fraction: float | None = None  # of the layers, in the first pass
    used_zoom_pass: bool | None = None
    used_adapted_pass: bool | None = None

    @property
    def is_correct(self) -> bool:
        return self.predicted == self.example.label


class EvaluationMetrics(BaseModel, frozen=True):
    version: int
    images: int  # all that could be read
    accuracy: float  # of those; an image whose label the stack lacks is an error
    accuracy_interval: tuple[float, float]  # the 95% Wilson interval
    labels: list[LabelScore]
    known_images: int  # whose label the stack has; the metrics up to `own_generator_share` are of these
    known_accuracy: float
    matching_accuracy: float | None
    calibration_error: float
    unknown_share: float
    early_exit_share: float
    mean_depth_fraction: float | None
    second_pass_share: float  # with a zoom pass or an adapted pass
    own_generator_share: float | None  # with an adapted pass
    other_images: int  # whose label the stack lacks
    other_unknown_share: float | None
    unknown_auroc: float | None  # of separating the known images from the others
    skipped: list[str]


def compute_metrics(results: Sequence[ExampleResult], version: int, skipped: list[str]) -> EvaluationMetrics:
    known, others = (
        [result for result in results if result.has_known_label == value] for value in (True, False)
    )
    if not known:
        raise InvalidInputError(
            f"No image of the stack's labels could be read. {skipped[-1] if skipped else ''}"
        )
    return EvaluationMetrics(
        version=version,
        images=len(results),
        accuracy=compute_accuracy(results),
        accuracy_interval=compute_wilson_interval(sum(result.is_correct for result in results), len(results)),
        labels=compute_label_scores(
            [result.example.label for result in results], [result.predicted for result in results]
        ),
        known_images=len(known),
        known_accuracy=compute_accuracy(known),
        matching_accuracy=_compute_mean(result.is_match_correct for result in known),
        calibration_error=compute_calibration_error(
            [result.confidence for result in known], [result.is_correct for result in known]
        ),
        unknown_share=fmean(result.is_unknown for result in known),
        early_exit_share=fmean(result.used_early_exit for result in known),
        mean_depth_fraction=_compute_mean(result.depth_fraction for result in known),
        second_pass_share=fmean(result.used_second_pass for result in known),
        own_generator_share=_compute_mean(result.used_adapted_pass for result in known),
        other_images=len(others),
        other_unknown_share=_compute_mean(result.is_unknown for result in others),
        unknown_auroc=_compute_auroc(known, others)
        if others and others[0].unknown_margin is not None
        else None,
        skipped=skipped,
    )


def compute_accuracy(results: Sequence[ExampleResult]) -> float:
    return fmean(result.is_correct for result in results)


def compute_calibration_error(confidences: Sequence[float], is_correct: Sequence[bool]) -> float:
    """Σ over equal-width confidence bins of (the bin's fraction of images) · |accuracy - mean confidence|."""
    bins = np.minimum(np.multiply(confidences, CALIBRATION_BIN_COUNT), CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, np.subtract(confidences, is_correct))).sum() / len(bins))


def compute_continual_metrics(accuracies: list[list[float]]) -> dict[str, float]:
    """`accuracies[i][j]` is the accuracy on task j after training task i."""
    final = accuracies[-1]
    drops = [
        max(row[task] for row in accuracies[task:-1]) - final[task] for task in range(len(accuracies) - 1)
    ]
    return {
        "average_accuracy": fmean(final),
        "forgetting": fmean(drops) if drops else 0.0,
        "learning_accuracy": fmean(row[-1] for row in accuracies),
    }


def _compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None without any."""
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def _compute_auroc(known: list[ExampleResult], others: list[ExampleResult]) -> float:
    from scipy.stats import mannwhitneyu  # slow to import

    margins = ([result.unknown_margin for result in group] for group in (known, others))
    return float(mannwhitneyu(*margins).statistic / (len(known) * len(others)))
