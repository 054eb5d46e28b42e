"""Pass-or-fail checks of an evaluation. An unreadable image always counts against the evaluated version."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from dap_training.evaluation.comparison import Comparison
from dap_training.evaluation.metrics import ExampleResult


class Gate(BaseModel, frozen=True):
    name: Literal["min_accuracy", "max_drop"]
    limit: float
    value: float | None  # None if it cannot be measured, which fails the gate
    passed: bool
    message: str


def check_min_accuracy(limit: float, results: Sequence[ExampleResult], unreadable_count: int) -> Gate:
    accuracy = sum(result.is_correct for result in results) / (len(results) + unreadable_count)
    note = _describe_unreadable(unreadable_count)
    message = f"The accuracy is {accuracy:.2%}{note}; --min-accuracy is {limit:g}."
    return Gate(name="min_accuracy", limit=limit, value=accuracy, passed=accuracy >= limit, message=message)


def check_max_drop(limit: float, comparison: Comparison, unreadable_count: int) -> Gate:
    if comparison.drop is None:
        message = (
            f"--max-drop has nothing to compare: no readable image has a label of version "
            f"{comparison.version}. Add test images of its labels."
        )
        return Gate(name="max_drop", limit=limit, value=None, passed=False, message=message)
    lost_count = round(comparison.drop * comparison.known_images)
    drop = (lost_count + unreadable_count) / (comparison.known_images + unreadable_count)
    message = (
        f"On the labels of version {comparison.version}, the accuracy {'drops' if drop >= 0 else 'rises'} by "
        f"{abs(drop):.2%}{_describe_unreadable(unreadable_count)}; --max-drop is {limit:g}."
    )
    return Gate(name="max_drop", limit=limit, value=drop, passed=drop <= limit, message=message)


def _describe_unreadable(count: int) -> str:
    return f", with the missing or unreadable images ({count:,}) counted as errors" if count else ""
