"""The options of an evaluation. Each field is a flag of `dap eval`."""

from pathlib import Path

from pydantic import BaseModel, Field

from dap_serve.formats.base import Precision


class EvaluationOptions(BaseModel, frozen=True):
    ckpt: list[Path] = Field(
        default=[], description="Evaluate the stack as it would be with this checkpoint. Repeatable."
    )
    version: int | None = Field(
        default=None, ge=0, description="The stack's version. Default: the current one."
    )
    compare: int | None = Field(
        default=None, ge=0, description="List the labels and images that differ from this version."
    )
    min_accuracy: float | None = Field(
        default=None, ge=0, le=1, description="Exit with 1 below this accuracy, a fraction such as 0.9."
    )
    max_drop: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Exit with 1 if the accuracy on the labels of the current version, or of --compare, "
        "drops by more than this fraction.",
    )
    target_precision: float | None = Field(
        default=None, gt=0, le=1, description="Find the confidence threshold that reaches this precision."
    )
    precision: Precision | None = Field(
        default=None, description="The backbone's precision. Default: int8, or fp16 on a GPU."
    )
