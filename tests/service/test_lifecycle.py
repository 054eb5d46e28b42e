"""Startup, shutdown and failure of the service. Each test starts its own."""

import http.server
import os
import shutil
import subprocess
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from dap_serve import Stack
from helpers.processes import BIN, ROOT, TOKEN, run_dap, run_service, wait_until
from helpers.samples import approximate


def test_empty_service_accepts_base_and_remote_training(service, data, images, tmp_path):
    with run_service(
        Stack(tmp_path / "stack"), tmp_path, [BIN / "dap", "serve"], DAP_READ_TOKEN="reader"
    ) as empty:
        assert empty.anonymous_client.get("/readyz").is_success
        assert empty.classify(images[0]).status_code == 401
        empty.anonymous_client.headers["Authorization"] = "Bearer reader"
        assert "dap train" in empty.classify(images[0]).json()["error"]
        base = service.anonymous_client.get("/v1/base").content
        assert empty.anonymous_client.put("/v1/base", content=base).status_code == 401
        assert empty.write_client.put("/v1/base", content=base[: len(base) // 2]).status_code == 400
        assert not (tmp_path / "stack").exists()
        assert empty.write_client.put("/v1/base", content=base).json()["base"] == service.stack.base.id
        train = ["train", data / "low", "--quick", "--server", empty.url]
        assert "token" in run_dap(*train, cwd=tmp_path, code=1, DAP_TOKEN="reader").stderr
        run_dap(*train, cwd=tmp_path, DAP_TOKEN=TOKEN)
        assert empty.classify(images[0]).json()["predictions"] == approximate(
            service.classify(images[0]).json()["predictions"]
        )


def test_full_queue_returns_503_and_sigterm_drains_requests(full_stack, images, tmp_path):
    files = [("image", image.read_bytes()) for image in images * 12]
    with (
        run_service(full_stack, tmp_path, DAP_QUEUE="1", DAP_TOKEN="") as service,
        ThreadPoolExecutor(1) as pool,
    ):
        assert "Writes are off" in service.write_client.delete("/v1/tasks/low").json()["error"]
        long_request = pool.submit(service.anonymous_client.post, "/v1/classify", files=files)
        wait_until(lambda: "dap_predictions_total{" in service.anonymous_client.get("/metrics").text)
        refused = service.classify(images[0])
        service.process.terminate()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert len(long_request.result().json()["predictions"]) == len(files)
        assert service.process.wait(60) == 0


def test_unloadable_stack_is_live_but_not_ready(create_stack, images, tmp_path):
    stack = create_stack("low")
    blob = stack.store.get_blob_path(stack.base.get_graph_digests("int8")[0])
    blob.rename(tmp_path / "backup")
    with run_service(stack, tmp_path) as service:
        assert [service.anonymous_client.get(path).status_code for path in ("/livez", "/readyz")] == [
            200,
            503,
        ]
        assert "will not load" in service.classify(images[0]).json()["error"]
        (tmp_path / "backup").rename(blob)
        wait_until(lambda: service.anonymous_client.get("/readyz").is_success)


def test_deleted_blob_or_stack_is_reported_until_restored(create_stack, images, tmp_path):
    stack = create_stack("low", "mid")
    directory = Path(stack.location)
    with run_service(stack, tmp_path) as service:
        client = service.write_client

        def wait_for_error(expected):
            wait_until(lambda: service.read_metrics()["dap_fault",] == expected)
            assert bool(client.get("/v1/status").json()["fault"]) == expected

        wait_for_error(False)
        (directory / "blobs").rename(tmp_path / "blobs")
        wait_for_error(True)
        assert service.classify(images[0]).is_success  # from memory
        for method, route in [
            ("GET", "base"),
            ("GET", "checkpoint?task=low"),
            ("DELETE", "tasks/mid"),
            ("POST", "labels/retire?label=0"),
            ("POST", "unknown-rate?rate=0.1"),
        ]:
            response = client.request(method, f"/v1/{route}")
            assert (response.status_code, stack.location in response.text) == (503, False), route
        (tmp_path / "blobs").rename(directory / "blobs")
        wait_for_error(False)

        directory.rename(tmp_path / "backup")
        wait_for_error(True)
        responses = [client.get("/readyz"), client.get("/v1/tasks"), service.classify(images[0])]
        assert [response.status_code for response in responses] == [503] * 3
        (tmp_path / "backup").rename(directory)
        wait_for_error(False)
        assert service.classify(images[0]).json()["version"] == 2


def test_invalid_setting_aborts_startup(tmp_path):
    for name, value in (
        ("DAP_QUEUE", "many"),
        ("DAP_DEVICE", "gpu"),
        ("DAP_ALLOWED_HOSTS", "https://dap.example"),
    ):
        assert name in run_dap("serve", cwd=tmp_path, code=2, **{name: value}).stderr


def test_dead_worker_is_replaced_and_none_outlives_supervisor(full_stack, images, tmp_path):
    settings = {"DAP_WORKERS": "2", "BENTOML_CONTAINERIZED": "true"}
    with run_service(full_stack, tmp_path, [BIN / "dap", "serve"], **settings) as service:

        def list_workers():
            return set(service.find_processes("worker.service"))

        killed, _ = wait_until(lambda: len(workers := list_workers()) == 2 and workers)
        killed.kill()
        workers = wait_until(lambda: len(workers := list_workers() - {killed}) == 2 and workers)
        assert service.classify(images[0]).is_success
        service.process.kill()
        wait_until(lambda: not any(map(is_running, workers)))
        with pytest.raises(ConnectionRefusedError):
            service.connect()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def proxy():
    """An HTTPS proxy that records and refuses every outbound connection."""
    destinations = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            destinations.append(self.path)
            self.send_error(403)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", destinations
        server.shutdown()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkout")
    for name in ("dap_serve", "service"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("bentofile.yaml", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    for name in (".env", "task1.pt", "service/.env", "dap_serve/photo.jpg"):
        (directory / name).write_text("SECRET=1")
    return directory


def test_bentoml_serve_sends_no_telemetry_and_isolates_metrics(
    service, checkout, full_stack, images, proxy, tmp_path
):
    url, destinations = proxy
    settings = {
        "BENTOML_DO_NOT_TRACK": "",
        "HTTPS_PROXY": url,
        "https_proxy": url,
        "NO_PROXY": "",
        "no_proxy": "",
    }
    key = "dap_predictions_total", "low"
    service.classify(images[0])
    prediction_count = service.read_metrics()[key]
    with run_service(full_stack, tmp_path, [BIN / "bentoml", "serve"], checkout, **settings) as second:
        assert second.classify(images[0]).json()["predictions"][0]["label"] == "0"
        assert second.read_metrics()[key] == 1
        assert service.read_metrics()[key] == prediction_count >= 1
    assert destinations == []


def test_bento_contains_only_code_and_serves(checkout, full_stack, images, tmp_path):
    environment = os.environ | {"BENTOML_DO_NOT_TRACK": "true"}
    subprocess.run([BIN / "bentoml", "build", "--version", "1"], cwd=checkout, env=environment, check=True)
    files = [path for path in Path(os.environ["BENTOML_HOME"], "bentos/dap/1").rglob("*") if path.is_file()]
    assert not [path for path in files if b"SECRET=1" in path.read_bytes()]
    parent_directory = Path(full_stack.location).parent
    with run_service(
        full_stack,
        tmp_path,
        [BIN / "bentoml", "serve", "dap:1"],
        parent_directory,
        DAP_STACK="",
        PWD=str(parent_directory),
    ) as service:
        assert service.classify(images[0]).json()["predictions"][0]["label"] == "0"
        assert service.anonymous_client.get("/page/main.js").is_success


def test_bentofile_lists_package_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = yaml.safe_load((ROOT / "bentofile.yaml").read_text())["python"]["packages"]
    assert listed == project["dependencies"] + extras["cpu"] + extras["s3"]


def test_demo_learns_by_upload_and_by_review(weights, tmp_path):
    lines = run_dap("demo", "--backbone", weights, "--size", 32, cwd=tmp_path).stdout.splitlines()
    second, third = (
        [int(line.split()[2]) for line in lines if line.startswith(f"  {name} task")]
        for name in ("second", "third")
    )
    assert (second[0], third[0]) == (0, 0)
    assert min(second[-1], third[-1]) > 15  # of 30
