"""The native classification route."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from pydantic_core import to_json
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from dap_serve.errors import InvalidInputError
from dap_serve.schemas.predictions import serialize_prediction

from ...worker import ClassifyOptions
from ..auth import Reader, authorize_read, parse_credentials
from ..classification import MAX_IMAGES, JsonBody, classify_images, is_json, parse_json, receive_parts
from ..openapi import FILE, ClassifyResponse, describe_body
from ..query import check_query_parameters, parse_classify_options

ROUTE = "/v1/classify"

router = APIRouter()


class ClassifyJson(JsonBody):
    image: Annotated[
        str | Annotated[list[str], Field(min_length=1, max_length=MAX_IMAGES)],
        Field(description="An image file as base64 or a data URL, or a list of them."),
    ]

    def take_base64_images(self) -> list[str]:
        images, self.image = self.image, ""
        return [images] if isinstance(images, str) else images


@router.post(
    ROUTE,
    response_model=ClassifyResponse,
    openapi_extra=describe_body(ClassifyJson.model_json_schema(), image={"type": "array", "items": FILE}),
)
async def classify(
    request: Request, worker: Reader, options: Annotated[ClassifyOptions, Query()]
) -> Response:
    """Classify a raw image, multipart `image` fields, or JSON. Among several, a bad one gets an `error`."""
    images = await receive_parts(request, worker)
    if is_json(images):
        _, images = await parse_json(images[0], ClassifyJson)
    if fields := [image.field for image in images if image.field not in (None, "image")]:
        raise InvalidInputError(
            f"The form has the field {fields[0]!r}. Name each file `image`, and put options in the URL."
        )
    version, results = await classify_images(request, worker, images, options)
    if len(results) == 1 and isinstance(results[0], InvalidInputError):
        raise results[0]
    content = {"version": version, "predictions": list(map(serialize_prediction, results))}
    return Response(to_json(content), media_type="application/json")


class _DirectEndpoint:
    """Calls `classify` without FastAPI's routing and dependency resolution, which cost more than it does."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = direct_route  # FastAPI sets it only for its own routes
        request = Request(scope, receive)
        await check_query_parameters(request)
        worker = await authorize_read(request, await parse_credentials(request))
        response = await classify(request, worker, parse_classify_options(request))
        await response(scope, receive, send)


# It precedes `router`, whose route then provides only the OpenAPI description.
direct_route = Route(ROUTE, _DirectEndpoint(), methods=["POST"])
