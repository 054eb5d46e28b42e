"""A prediction, and its serialized forms for HTTP, JSON lines, CSV and Parquet."""

import os
import time
from dataclasses import dataclass, field
from typing import Any

from dap_serve.errors import InvalidInputError

Row = dict[str, Any]
ID_PATTERN = "[0-9a-f]{32}"
ROW_FIELDS = ("label", "confidence", "task", "unknown", "top", "error")


def create_id() -> str:
    """Return 32 hexadecimal digits that sort by time. An id is unique, but is not a secret."""
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


def get_id_time(value: str) -> float:
    """Return the Unix time at which `create_id` returned `value`."""
    return int(value[:16], 16) / 1e9


@dataclass(frozen=True)
class Score:
    label: str
    confidence: float


@dataclass(frozen=True)
class ImagePrediction:
    """The fields that belong to one image. An HTTP response states the version once, for all its images."""

    label: str
    confidence: float
    task: str
    unknown: bool
    top: list[Score]
    second_pass: bool  # whether it took a zoom pass or an adapted pass
    early_exit: bool  # whether it was decided before the last layer
    id: str = field(default_factory=create_id, compare=False, kw_only=True)  # for POST /v1/feedback


@dataclass(frozen=True)
class Prediction(ImagePrediction):
    """The most probable `label` of an image, the `task` that has it, and the `top` labels in order.

    `unknown` is set if the image is unlike its task's images. `second_pass` is set after a zoom or adapted
    pass, and `early_exit` if it was decided before the last layer. `id` identifies it in feedback, and
    `version` is the stack's.
    """

    version: int


def require_prediction(result: Prediction | InvalidInputError) -> Prediction:
    """Return `result`, or raise it if it is an invalid image's error."""
    if isinstance(result, InvalidInputError):
        raise result
    return result


def serialize_prediction(result: Prediction | InvalidInputError) -> Row:
    """Return the fields of `ImagePrediction` as JSON values, or `error` alone."""
    if isinstance(result, InvalidInputError):
        return {"error": str(result)}
    # `dataclasses.asdict` is 10 times slower.
    fields = vars(result) | {"top": [vars(score).copy() for score in result.top]}
    del fields["version"]
    return fields


def serialize_row(path: str, result: Prediction | InvalidInputError, version: int) -> Row:
    fields = {name: value for name, value in serialize_prediction(result).items() if name in ROW_FIELDS}
    return {"path": path, **fields, "version": version}


def escape_csv_cell(text: str) -> str:
    """Prefix `'` to text that a spreadsheet would evaluate as a formula."""
    is_formula = text.lstrip().startswith(tuple("=+-@＝＋－＠")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text
