"""The FastAPI app: its routers, error responses, and the checks and records that all requests share."""

import time
from contextlib import ExitStack

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dap_serve.errors import (
    DapError,
    InvalidInputError,
    OverloadedError,
    UnauthorizedError,
    UnavailableError,
)

from ..log_config import log_request, logger
from ..settings import Settings
from .openapi import ErrorResponse
from .query import check_query_parameters
from .routes import (
    bentoml_client,
    classify,
    datasets,
    hugging_face,
    jobs,
    open_inference,
    page,
    review,
    stack,
    status,
)
from .uploads import CLEANUP_KEY, MB, UploadBudget

API_PATH_PREFIXES = ("/v1/", "/v2", bentoml_client.ROUTE)
CLIENT_CLOSED_REQUEST = 499  # nginx's status; it reaches only the log and the metrics


def create_api(settings: Settings) -> FastAPI:
    api = FastAPI(
        title="dap-serve",
        version="1",
        docs_url=None,  # these two load scripts from other hosts
        redoc_url=None,
        dependencies=[Depends(check_query_parameters)],
        responses={
            status_range: {"model": ErrorResponse, "description": "An error, with its cause."}
            for status_range in ("4XX", "5XX")
        },
        exception_handlers={
            DapError: _handle_dap_error,
            OSError: _handle_os_error,
            RequestValidationError: _handle_validation_error,
            HTTPException: _handle_routing_error,
            ClientDisconnect: _handle_disconnect,
            Exception: _handle_unexpected_error,
        },
    )
    api.state.upload_budget = UploadBudget(settings.upload_mb * MB)
    api.router.routes.append(classify.direct_route)
    for module in (
        classify,
        status,
        stack,
        jobs,
        datasets,
        review,
        page,
        bentoml_client,
        hugging_face,
        open_inference,
    ):
        api.include_router(module.router)
    api.add_middleware(_RequestMiddleware)
    return api


async def _handle_dap_error(_: Request, error: DapError) -> Response:
    headers = {"Retry-After": "1"} if isinstance(error, OverloadedError) else {}
    if isinstance(error, UnauthorizedError):
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse({"error": str(error)}, error.status, headers)


async def _handle_os_error(_: Request, error: OSError) -> Response:
    """The response omits the file's path, which clients must not learn."""
    logger.error("A file operation failed.", exc_info=error)
    message = f"The service cannot access one of its files: {error.strerror}. Its log has the path."
    return JSONResponse({"error": message}, UnavailableError.status)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    detail = error.errors()[0]
    return JSONResponse({"error": f"{detail['loc'][-1]}: {detail['msg']}."}, InvalidInputError.status)


async def _handle_routing_error(_: Request, error: HTTPException) -> Response:
    return JSONResponse(
        {"error": f"{error.detail}. /docs lists the routes."}, error.status_code, error.headers
    )


async def _handle_disconnect(_: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=CLIENT_CLOSED_REQUEST)


async def _handle_unexpected_error(_: Request, error: Exception) -> Response:
    return JSONResponse({"error": "The service failed. Its log has the cause."}, 500)


class _RequestMiddleware:
    """Releases a request's resources, and records a metric and a log line by route pattern, not by path."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time, status_code = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            with ExitStack() as scope[CLEANUP_KEY]:
                return await self.app(scope, receive, send_and_record_status)
        finally:
            route, seconds = scope.get("route"), time.perf_counter() - start_time
            is_known = scope["method"] in getattr(route, "methods", ())
            name = f"{scope['method']} {route.path}" if route and is_known else "other"
            scope["app"].state.worker.metrics.record_request(name, status_code, seconds)
            log_request(name, status_code, seconds)
