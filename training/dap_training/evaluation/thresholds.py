"""Selective classification: the precision and coverage of accepting only the confident predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dap_serve.decision.cost import compute_wilson_interval


@dataclass(frozen=True)
class OperatingPoint:
    """The result of accepting the predictions with a confidence of at least `threshold`."""

    threshold: float
    coverage: float  # the fraction of the images that is accepted
    accepted_count: int
    correct_count: int

    @property
    def precision(self) -> float:
        return self.correct_count / self.accepted_count

    @property
    def precision_interval(self) -> tuple[float, float]:
        return compute_wilson_interval(self.correct_count, self.accepted_count)


def compute_precision_curve(confidences: Sequence[float], is_correct: Sequence[bool]) -> list[OperatingPoint]:
    """Return a point for each distinct confidence, in ascending order of coverage."""
    negated_thresholds, groups = np.unique(np.negative(confidences), return_inverse=True)
    accepted_counts, correct_counts = np.bincount(groups).cumsum(), np.bincount(groups, is_correct).cumsum()
    return [
        OperatingPoint(float(-negated), int(accepted) / len(groups), int(accepted), int(correct))
        for negated, accepted, correct in zip(
            negated_thresholds, accepted_counts, correct_counts, strict=True
        )
    ]


def find_operating_point(curve: Sequence[OperatingPoint], target_precision: float) -> OperatingPoint | None:
    """Return the point of largest coverage that reaches `target_precision`, or None if none does."""
    return next((point for point in reversed(curve) if point.precision >= target_precision), None)
