"""Running the product's commands and service as real processes."""

import os
import selectors
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from dap_serve import Stack
from dap_service.cli.background import reserve_port, run_in_background
from dap_service.cli.launch import build_launch_command

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
BIN = Path(sys.executable).parent
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
TOKEN = "s3cret-for-tests"


def run_dap(*arguments, cwd=None, code=0, program=BIN / "dap", **environment):
    """Run `program` with extra `environment` variables, and assert that it exits with `code`."""
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def read_status_code(connection):
    return int(connection.recv(2**16).split()[1])


def has_response(connection):
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


@dataclass
class Service:
    url: str
    stack: Stack
    process: subprocess.Popen
    log: Path
    write_client: httpx.Client
    anonymous_client: httpx.Client

    def classify(self, image, **query):
        return self.anonymous_client.post("/v1/classify", content=image.read_bytes(), params=query)

    def capture(self, images):
        """Classify `images` on a service that captures all of them. Return the ids, once they are stored."""
        files = [("image", image.read_bytes()) for image in images]
        predictions = self.anonymous_client.post("/v1/classify", files=files).json()["predictions"]
        ids = [prediction["id"] for prediction in predictions]
        keys = [f"review/captures/{capture_id}.json" for capture_id in ids]
        wait_until(lambda: all(map(self.stack.store.exists, keys)))
        return ids

    def wait_for_job(self, job_id):
        """Return the job, once it is neither queued nor running."""

        def get_inactive_job():
            job = self.anonymous_client.get(f"/v1/jobs/{job_id}").json()
            return job["status"] not in ("queued", "running") and job

        return wait_until(get_inactive_job, 120)

    def read_metrics(self):
        """Return each sample's value by its name and label values."""
        families = text_string_to_metric_families(self.write_client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return Counter({(sample.name, *sample.labels.values()): sample.value for sample in samples})

    def connect(self, data=b""):
        """Open a raw connection, and send `data`."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=30)
        connection.sendall(data)
        return connection

    def start_upload(self, body, length=None, path="/v1/classify", content_type="image/png"):
        """Send a request without reading its response. With a larger `length`, the upload stalls."""
        headers = f"Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {length or len(body)}"
        return self.connect(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)

    def find_processes(self, text):
        """Return the service's live descendants whose command line contains `text`."""
        matches = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() != "zombie" and text in " ".join(process.cmdline()):
                    matches.append(process)
        return matches


@contextmanager
def run_service(stack, log_directory, command=None, cwd=None, **settings):
    """`command`, if given, is a `bentoml serve` or `dap serve` without its address."""
    port = reserve_port()
    default_command, environment = build_launch_command(stack, "127.0.0.1", port, None)
    command = [*command, "--host", "127.0.0.1", "--port", str(port)] if command else default_command
    url, log = f"http://127.0.0.1:{port}", log_directory / f"service{port}.log"
    # A new connection for each request, so that they spread over the workers.
    options = {
        "base_url": url,
        "timeout": 60,
        "limits": httpx.Limits(max_keepalive_connections=0),
        "trust_env": False,
    }
    with (
        run_in_background(
            command, environment | {"DAP_TOKEN": TOKEN} | settings, f"{url}/livez", log, cwd
        ) as process,
        httpx.Client(headers={"Authorization": f"Bearer {TOKEN}"}, **options) as write_client,
        httpx.Client(**options) as anonymous_client,
    ):
        yield Service(url, stack, process, log, write_client, anonymous_client)
