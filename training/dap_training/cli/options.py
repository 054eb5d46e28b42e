"""The flags that the training commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic import BaseModel, Field, ValidationError

from dap_serve.errors import InvalidInputError, format_validation_error
from dap_serve.formats.architecture import (
    DEFAULT_BACKBONE,
    Ablation,
    PaperVariant,
    RecipeName,
)

QuickOption = Annotated[
    bool, typer.Option("--quick", help="Fit class statistics and a head only, with no generator.")
]
SeedOption = Annotated[int, typer.Option(min=0, help="Seeds the validation split and the training order.")]


class BaseOptions(BaseModel, frozen=True):
    """The permanent settings of a base. None stands for the default, or for an existing base's value."""

    backbone: str | None = Field(
        None, description=f"A timm name, a model directory or a weights file. Default: {DEFAULT_BACKBONE}."
    )
    size: int | None = Field(
        None, description="The input resolution. Default: 160, or 224 for the paper recipe."
    )
    mean: tuple[float, float, float] | None = Field(
        None, description="The RGB mean that a weights file without config.json expects, in [0, 1]."
    )
    std: tuple[float, float, float] | None = Field(
        None, description="The RGB standard deviation, with --mean."
    )
    pixel_range: tuple[float, float] | None = Field(
        None, description="LOW HIGH: the black and white levels of images with over 8 bits."
    )
    recipe: RecipeName | None = Field(None, description="`paper` is DAP as published.")
    paper_variant: PaperVariant | None = Field(
        None, description="The paper's main configuration, or its supplement's. Default: per-image."
    )
    prompts: int | None = Field(None, ge=1, le=256, description="Prompts per layer. Default: 10.")
    token_pruning: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The fraction of the patch tokens to drop in each of the pruning layers. Default: 0.",
    )
    ablation: Ablation | None = Field(None, description="One of the paper's ablations.")


class TrainingOptions(BaseModel, frozen=True):
    epochs: int | None = Field(None, ge=1, description="For the paper recipe. Default: 5.")
    max_minutes: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="The time for training each generator. Default: a step count for the device.",
    )
    device: str | None = Field(
        None, description="A torch device, such as cpu or cuda. Default: cuda if available."
    )


def expand_option_models(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each keyword-only parameter of `command`, a pydantic model, with one flag per field."""
    signature = inspect.signature(command)
    models = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY
    }
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in models]
    for name, field in (item for model in models.values() for item in model.model_fields.items()):
        is_repeatable = field.default == []
        flag, metavar = f"--{name.replace('_', '-')}", "<str>" if is_repeatable else None
        option = typer.Option(flag, help=field.description, metavar=metavar, show_default=False)
        annotation: Any = Annotated[field.annotation, option]
        default = None if is_repeatable else field.default
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=default,
                annotation=annotation,
            )
        )

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, model in models.items():
            values = {field: arguments.pop(field) for field in model.model_fields}
            try:
                arguments[name] = model(
                    **{field: value for field, value in values.items() if value is not None}
                )
            except ValidationError as error:
                raise InvalidInputError(f"--{format_validation_error(error).replace('_', '-')}.") from None
        command(**arguments)

    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
