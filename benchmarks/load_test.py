"""Starts a service on the loopback interface, and sends it requests."""

import http.client
import json
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dap_serve import Stack
from dap_service.cli.background import reserve_port, run_in_background
from dap_service.cli.launch import build_launch_command
from timing import measure_seconds

TOKEN = secrets.token_urlsafe()
MAX_IDLE_SECONDS = 2  # below the keep-alive timeout of any benchmarked server


class HttpClient:
    """Uses http.client, because a heavier client would take CPU time from the service."""

    def __init__(self, port: int) -> None:
        self._connection, self._last_use = http.client.HTTPConnection("127.0.0.1", port), time.monotonic()

    def send_request(self, method: str, path: str, body: bytes = b"", **headers: str) -> Any:
        if time.monotonic() - self._last_use > MAX_IDLE_SECONDS:
            self._connection.close()  # the next request reopens it
        self._connection.request(method, path, body, {"Authorization": f"Bearer {TOKEN}", **headers})
        response = self._connection.getresponse()
        content, self._last_use = response.read(), time.monotonic()
        if response.status != 200:
            raise RuntimeError(f"{method} {path} returned {response.status}: {content!r}")
        return json.loads(content)

    def classify_image(self, image: bytes) -> dict:
        return self.send_request("POST", "/v1/classify", image)

    def add_task(self, checkpoint: bytes) -> int:
        """Return the new version."""
        return self.send_request("POST", "/v1/tasks", checkpoint)["version"]


@dataclass(frozen=True)
class Service:
    port: int
    process: psutil.Process

    def get_worker_megabytes(self) -> float:
        return max(child.memory_info().rss for child in self.process.children()) / 1e6


@contextmanager
def run_service(stack: Stack, target: str | None = None, **variables: str) -> Iterator[Service]:
    """Serve `stack` with one worker, or else the BentoML service `target` from this directory.

    `variables` are added to its environment.
    """
    command, environment = build_launch_command(stack, "127.0.0.1", port := reserve_port(), workers=1)
    if target:
        command[command.index("serve") + 1] = target
        command[command.index("--working-dir") + 1] = str(Path(__file__).parent)
    with tempfile.TemporaryDirectory() as directory:
        environment |= {"DAP_TOKEN": TOKEN, "BENTOML_HOME": directory, **variables}
        probe_url, log_path = f"http://127.0.0.1:{port}/readyz", Path(directory, "log")
        with run_in_background(command, environment, probe_url, log_path) as process:
            yield Service(port, psutil.Process(process.pid))


def run_load_test(
    port: int,
    images: Sequence[bytes],
    client_count: int = 16,
    send_image: Callable[[HttpClient, bytes], Any] = HttpClient.classify_image,
) -> dict[str, float]:
    """Send each image once, from `client_count` closed-loop clients."""

    def run_client(client_index: int) -> list[float]:
        client = HttpClient(port)
        return [measure_seconds(send_image, client, image) for image in images[client_index::client_count]]

    start_time = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        latencies = 1000 * np.concatenate(list(pool.map(run_client, range(client_count))))
    return {
        "requests_per_second": len(images) / (time.perf_counter() - start_time),
        "p50_ms": np.median(latencies),
        "p99_ms": np.quantile(latencies, 0.99),
    }
