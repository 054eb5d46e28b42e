"""Writes the log to stderr, one JSON object per line."""

import logging
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime

from pydantic_core import to_json
from pythonjsonlogger.json import JsonFormatter

logger = logging.getLogger("dap_service")


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(
            "%(levelname)s %(process)s %(message)s", timestamp=True, rename_fields={"levelname": "level"}
        )
    )
    for package_logger in (logger, logging.getLogger("dap_serve")):
        package_logger.handlers, package_logger.propagate = [handler], False
        package_logger.setLevel(logging.INFO)


def log_request(route: str, status_code: int, seconds: float) -> None:
    """Write a request's line in the format of `logger`, which would take several times as long."""
    record = {"level": "INFO", "process": os.getpid(), "message": "Request", "route": route}
    record |= {
        "status": status_code,
        "ms": round(1000 * seconds, 1),
        "timestamp": datetime.now(UTC).isoformat(),
    }
    with suppress(OSError):  # as in `logging`, a full or closed log fails no request
        os.write(sys.stderr.fileno(), to_json(record) + b"\n")
