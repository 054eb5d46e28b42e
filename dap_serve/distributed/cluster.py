"""Connecting to a Ray cluster."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from dap_serve.errors import DapError, UnavailableError
from dap_serve.utils.concurrency import get_cpu_count


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect for the duration of the block, and re-raise a remote DapError as itself.

    The address `local` starts Ray on this machine. An existing connection is reused and left open.
    """
    owns_connection = not ray.is_initialized()
    if owns_connection:
        _initialize_ray(address)
    try:
        yield
    except RayError as error:
        cause: BaseException | None = error
        while cause and type(cause).__module__ != DapError.__module__:  # Ray's wrappers subclass the cause
            cause = getattr(cause, "cause", None) or cause.__cause__
        last_line = str(error).strip().rpartition("\n")[2]
        raise cause or UnavailableError(f"The Ray job failed: {last_line}") from error
    finally:
        if owns_connection:
            ray.shutdown()


def _initialize_ray(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    options: dict[str, Any] = {}
    if address == "local":
        options = {"num_cpus": get_cpu_count(), "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UnavailableError(
            f"Ray at {address} cannot be reached ({error}). Give `local`, or host:port on a cluster node."
        ) from None
