"""Hugging Face's image-classification protocol, as `huggingface_hub.InferenceClient` sends it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, PositiveInt

from dap_serve.errors import InvalidInputError

from ...worker import ClassifyOptions
from ..auth import Reader
from ..classification import (
    JsonBody,
    classify_images,
    is_json,
    parse_json,
    receive_parts,
    require_predictions,
)
from ..openapi import describe_body

router = APIRouter()


class Parameters(BaseModel, extra="forbid"):
    top_k: PositiveInt | None = None
    function_to_apply: Literal["softmax"] | None = None  # the scores are always probabilities


class ImageClassificationJson(JsonBody):
    inputs: str
    parameters: Parameters = Parameters()

    def take_base64_images(self) -> list[str]:
        image, self.inputs = self.inputs, ""
        return [image]


class LabelScore(BaseModel):
    label: str
    score: float


_JSON_SCHEMA = {
    "type": "object",
    "properties": {"inputs": {"type": "string"}, "parameters": Parameters.model_json_schema()},
    "required": ["inputs"],
}


@router.post("/v1/image-classification", openapi_extra=describe_body(_JSON_SCHEMA))
async def classify_for_hugging_face(
    request: Request, worker: Reader, options: Annotated[ClassifyOptions, Query()]
) -> list[LabelScore]:
    """Classify a raw image, or JSON with base64 in `inputs`. Returns the best labels with their scores."""
    images = await receive_parts(request, worker)
    if images[0].field is not None:
        raise InvalidInputError("The body is a form. Send a raw image, or JSON with base64 in `inputs`.")
    if is_json(images):
        body, images = await parse_json(images[0], ImageClassificationJson)
        options = options.model_copy(update={"top": body.parameters.top_k or options.top})
    _, results = await classify_images(request, worker, images, options)
    (prediction,) = require_predictions(results)
    return [LabelScore(label=score.label, score=score.confidence) for score in prediction.top]
