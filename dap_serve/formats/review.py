"""The stored records of the review queue. See docs/formats.md."""

import base64
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from dap_serve.formats.record import Digest, Name, Record

CaptureReason = Literal["unknown", "unsure", "sample"]
QUERY_DTYPE = "<f2"


class CapturedPrediction(BaseModel, frozen=True):
    label: str
    confidence: float
    task: str
    unknown: bool
    version: int

    @classmethod
    def from_prediction(cls, prediction: object) -> Self:
        return cls.model_validate(prediction, from_attributes=True)


class Capture(Record, frozen=True):
    """One captured prediction. The captures of near-duplicates share one `image`."""

    FORMAT: ClassVar[int] = 1

    id: str
    image: Digest
    image_bytes: NonNegativeInt
    reasons: list[CaptureReason]
    prediction: CapturedPrediction
    query: Annotated[str, Field(repr=False)]  # the full-depth query, as `encode_query` returns it


class Feedback(Record, frozen=True):
    """One labelling action. The newest one that names an image sets its label, and None removes it."""

    FORMAT: ClassVar[int] = 1

    images: list[Digest]
    label: Name | None


class TrainingLabels(Record, frozen=True):
    """The label that each image had when a checkpoint was trained on the review queue."""

    FORMAT: ClassVar[int] = 1

    labels: dict[Digest, Name]


def encode_query(query: np.ndarray) -> str:
    return base64.b64encode(query.astype(QUERY_DTYPE).tobytes()).decode()


def decode_queries(captures: Sequence[Capture]) -> np.ndarray:
    """Return the queries [N, D] of one or more `captures`."""
    data = b"".join(base64.b64decode(capture.query) for capture in captures)
    return np.frombuffer(data, QUERY_DTYPE).reshape(len(captures), -1).astype(np.float32)
