"""Adjusts how BentoML and uvicorn run the service, where they have no setting that a bento can carry.

These adjustments use BentoML's internals, so pyproject.toml pins its minor version.
"""

import atexit
import os
import shutil
import signal
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import bentoml.serving
import psutil
import uvicorn.config
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.server.http import traffic
from bentoml._internal.utils.analytics import usage_stats
from starlette.types import ASGIApp, Receive, Scope, Send

from .http import protocol
from .http.hosts import HostCheckMiddleware

SUPERVISOR_VARIABLE = "DAP_SUPERVISOR_PID"
SUPERVISOR_POLL_SECONDS = 0.5


def configure_process() -> None:
    """Call on import of the service, which happens in the supervisor and in every worker."""
    # BentoML's command line has already cached this variable, but sends no report before this import.
    os.environ["BENTOML_DO_NOT_TRACK"] = "true"
    usage_stats.do_not_track.cache_clear()
    # Its timeout includes upload time, and returns 504 for a write that still commits.
    traffic.TimeoutMiddleware = lambda app, timeout: app  # type: ignore[assignment, misc, return-value]
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{protocol.__name__}:{protocol.BoundedHttpProtocol.__name__}"
    # In a container it would not replace a dead worker, while the other workers keep /livez at 200.
    bentoml.serving.running_inside_container = lambda: False  # type: ignore[assignment]
    # The default directory is shared by all services of one user, and every start empties it.
    metrics_directory = Path(BentoMLContainer.bentoml_home.get(), "dap_metrics", uuid.uuid4().hex)
    BentoMLContainer.prometheus_multiproc_dir.set(str(metrics_directory))


def wrap_application(api: ASGIApp, path_prefixes: tuple[str, ...], allowed_hosts: Sequence[str]) -> None:
    """Check every request's host, and send those under `path_prefixes` directly to the mounted `api`.

    BentoML's middleware and its second route lookup take longer than the API itself. They are kept if
    BentoML's tracing or CORS is configured.
    """
    create_application = bentoml.Service.to_asgi

    def create_wrapped_application(service: bentoml.Service, is_main: bool = True) -> ASGIApp:
        application = create_application(service, is_main)
        needs_middleware = (
            BentoMLContainer.tracing.exporter_type.get() or BentoMLContainer.http.cors.enabled.get()
        )

        async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
            is_direct = not needs_middleware and scope.get("path", "").startswith(path_prefixes)
            await (api if is_direct else application)(scope, receive, send)

        return HostCheckMiddleware(dispatch_request, allowed_hosts)

    bentoml.Service.to_asgi = create_wrapped_application


def list_endpoint(endpoint: dict[str, Any]) -> None:
    """Add a mounted route to /schema.json, which otherwise lists only `@bentoml.api` methods.

    Such a method would bypass this service's tokens and limits, and would fetch URLs that clients send.
    """
    get_schema = bentoml.Service.schema
    bentoml.Service.schema = lambda self: get_schema(self) | {"routes": [endpoint]}


def register_supervisor() -> None:
    """Call in the supervisor, before it starts the workers."""
    os.environ[SUPERVISOR_VARIABLE] = str(os.getpid())
    atexit.register(shutil.rmtree, BentoMLContainer.prometheus_multiproc_dir.get(), ignore_errors=True)


def watch_supervisor() -> None:
    """Call in a worker. It shuts down gracefully if the supervisor is killed, which releases the port."""

    def wait_and_terminate() -> None:
        with suppress(psutil.NoSuchProcess):
            supervisor = psutil.Process(int(os.environ[SUPERVISOR_VARIABLE]))
            while supervisor.is_running() and supervisor.status() != psutil.STATUS_ZOMBIE:
                time.sleep(SUPERVISOR_POLL_SECONDS)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait_and_terminate, daemon=True).start()
