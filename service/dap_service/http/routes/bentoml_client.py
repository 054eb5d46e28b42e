"""The endpoint for BentoML's own clients: `bentoml.SyncHTTPClient(url).classify(image=path)`."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from dap_serve.errors import InvalidInputError, format_validation_error
from dap_serve.schemas.predictions import Prediction, serialize_prediction

from ...worker import ClassifyOptions
from ..auth import Reader
from ..classification import classify_images, receive_parts, require_predictions
from ..openapi import FILE, describe_body
from ..uploads import Part

ROUTE = "/classify"
MAX_OPTION_BYTES = 4096

router = APIRouter()


def describe_endpoint() -> dict[str, Any]:
    """Return this route's entry for /schema.json, where BentoML's clients discover endpoints."""
    properties = {"image": {"type": "file"}} | ClassifyOptions.model_json_schema()["properties"]
    return {
        "name": "classify",
        "route": ROUTE,
        "doc": classify_for_bentoml.__doc__,
        "input": {"type": "object", "properties": properties, "required": ["image"]},
        "output": {"type": "object"},
    }


@router.post(ROUTE, response_model=Prediction, openapi_extra=describe_body(image=FILE))
async def classify_for_bentoml(request: Request, worker: Reader) -> Response:
    """Classify one `image`. Other form fields are the options of /v1/classify, each as JSON."""
    parts = await receive_parts(request, worker)
    images = [part for part in parts if part.field == "image" and part.filename]
    if len(images) != 1:  # the client sends a URL as text
        raise InvalidInputError(
            f"Expected a form with 1 `image` file, but got {len(images)}. No URL is fetched."
        )
    options = _parse_options([part for part in parts if part is not images[0]])
    version, results = await classify_images(request, worker, images, options)
    (prediction,) = require_predictions(results)
    content = serialize_prediction(prediction) | {"version": version}
    return Response(to_json(content), media_type="application/json")


def _parse_options(parts: list[Part]) -> ClassifyOptions:
    values = {}
    for part in parts:
        try:
            values[part.field] = from_json(
                Part(part.file, part.offset, min(part.size, MAX_OPTION_BYTES)).read()
            )
        except ValueError:
            raise InvalidInputError(f"The form field {part.field!r} is not a short JSON value.") from None
    try:
        return ClassifyOptions.model_validate(values, extra="forbid")
    except ValidationError as error:
        raise InvalidInputError(f"{format_validation_error(error)}.") from None
