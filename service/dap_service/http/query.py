"""Query parameters: the check that every route shares, and the options of a classification."""

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from dap_serve.errors import InvalidInputError

from ..worker import ClassifyOptions

_DEFAULT_OPTIONS = ClassifyOptions()


async def check_query_parameters(request: Request) -> None:
    """Refuse a query parameter that the route does not declare. Routes outside the schema are exempt."""
    route = request.scope["route"]
    if not (request.scope["query_string"] and route.include_in_schema):
        return
    operation = request.app.openapi()["paths"][route.path_format][min(route.methods).lower()]
    expected = [item["name"] for item in operation.get("parameters", ()) if item["in"] == "query"]
    if unknown := [name for name in request.query_params if name not in expected]:
        raise InvalidInputError(
            f"Unknown query parameter {', '.join(map(repr, unknown))}. "
            f"{request.method} {route.path} takes {', '.join(expected) or 'none'}."
        )


def parse_classify_options(request: Request) -> ClassifyOptions:
    """Validate the query string as FastAPI does for a `Query()` model, with the same errors."""
    if not request.scope["query_string"]:
        return _DEFAULT_OPTIONS
    try:
        return ClassifyOptions.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
