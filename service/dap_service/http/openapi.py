"""The parts of the OpenAPI description that no route's signature provides."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import BaseModel

from dap_serve.schemas.predictions import ImagePrediction

FILE = {"type": "string", "format": "binary"}

Expect = Annotated[int | None, Query(ge=0, description="Fail with 409 unless the stack is at this version.")]
DropLabels = Annotated[bool, Query(description="With `replace`: allow the task to lose labels.")]
Replace = Annotated[bool, Query(description="Replace a task of the same name.")]


class ErrorResponse(BaseModel):
    error: str


class ClassifyResponse(BaseModel):
    version: int
    predictions: list[ImagePrediction | ErrorResponse]


def describe_body(json_schema: dict[str, Any] | None = None, /, **form_fields: object) -> dict[str, Any]:
    """Return `openapi_extra` for a raw body, which may also be JSON, or a form of `form_fields`."""
    content: dict[str, object] = {"application/octet-stream": {"schema": FILE}}
    if form_fields:
        content["multipart/form-data"] = {"schema": {"type": "object", "properties": form_fields}}
    if json_schema:
        content["application/json"] = {"schema": json_schema}
    return {"requestBody": {"required": True, "content": content}}
