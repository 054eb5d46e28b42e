"""Runs a server as a subprocess, for the demo, the tests and the benchmarks."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from dap_serve.errors import UnavailableError

START_TIMEOUT_SECONDS = 120


def reserve_port() -> int:
    """Return a free loopback port that the kernel will not assign to another socket for about a minute.

    Closing the server's end of a connection first leaves the port in TIME_WAIT. A server can still bind it,
    with SO_REUSEADDR.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


@contextmanager
def run_in_background(
    command: list[str], environment: dict[str, str], probe_url: str, log_path: Path, cwd: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command`, wait until `probe_url` responds, and terminate the process on exit."""
    with (
        log_path.open("ab") as file,
        subprocess.Popen(command, env=environment, cwd=cwd, stdout=file, stderr=file) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_responding(probe_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise UnavailableError(
                        f"The service did not start. Its log ends: {log_path.read_text()[-2000:]}"
                    )
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


def _is_responding(url: str) -> bool:
    with suppress(httpx.TransportError):
        return bool(httpx.get(url, trust_env=False, verify=False))  # plain HTTP; loading certificates is slow
    return False
