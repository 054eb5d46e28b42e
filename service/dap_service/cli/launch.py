"""The command that starts the service from an installed package."""

import ipaddress
import os
import socket
import sys
from pathlib import Path

from dap_serve.engines.onnx_runtime import import_onnxruntime
from dap_serve.errors import ConflictError, InvalidInputError
from dap_serve.stack.stack import Stack
from dap_serve.storage.store import make_absolute

from ..settings import Settings

SHUTDOWN_TIMEOUT_SECONDS = 30


def build_launch_command(
    stack: Stack, host: str, port: int, workers: int | None
) -> tuple[list[str], dict[str, str]]:
    """Validate the settings and the address, and return the `bentoml serve` command and environment."""
    import_onnxruntime()
    Settings.from_environment()
    host = "127.0.0.1" if host == "localhost" else host
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except ValueError:
        raise InvalidInputError(
            f"--host is {host!r}, but must be an IP address such as 127.0.0.1 or 0.0.0.0."
        ) from None
    except OSError as error:
        raise ConflictError(
            f"Cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}). Try another --port."
        ) from None
    command = [sys.executable, "-m", "bentoml", "serve", "dap_service.app:Dap", "--host", host]
    command += ["--port", str(port), "--timeout-graceful-shutdown", str(SHUTDOWN_TIMEOUT_SECONDS)]
    command += ["--working-dir", str(Path(__file__).parents[2])]
    environment = {**os.environ, "DAP_STACK": make_absolute(stack.location), "BENTOML_DO_NOT_TRACK": "true"}
    return command, environment | ({"DAP_WORKERS": str(workers)} if workers else {})
