import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import yaml

from dap_serve import Classifier, Stack
from dap_serve.errors import UnavailableError
from dap_serve.maintenance import collect_garbage, copy_stack, verify_stack
from dap_service.cli.background import reserve_port, run_in_background
from helpers.processes import run_dap, run_service, wait_until
from helpers.samples import modify_checkpoint

needs_traefik = pytest.mark.skipif(not shutil.which("traefik"), reason="needs traefik")


@contextmanager
def run_proxy(directory, urls, port=None, dropped_header="X-None"):
    port = port or reserve_port()
    routes = {
        "routers": {"all": {"rule": "PathPrefix(`/`)", "service": "all", "middlewares": ["drop"]}},
        "middlewares": {"drop": {"headers": {"customRequestHeaders": {dropped_header: ""}}}},
        "services": {"all": {"loadBalancer": {"servers": [{"url": url} for url in urls]}}},
    }
    (directory / f"{port}.yaml").write_text(yaml.safe_dump({"http": routes}))
    command = [
        "traefik",
        f"--entryPoints.web.address=127.0.0.1:{port}",
        f"--providers.file.filename={directory}/{port}.yaml",
    ]
    command += ["--global.checkNewVersion=false", "--global.sendAnonymousUsage=false"]
    url = f"http://127.0.0.1:{port}"
    with run_in_background(command, dict(os.environ), url, directory / "proxy.log") as process:
        wait_until(lambda: httpx.get(url, trust_env=False).status_code != 404)
        yield url
        process.kill()


def test_s3_stack_matches_local_stack(prefix, create_stack, full_stack, checkpoints, images):
    copy_stack(create_stack("low", "mid"), stack := Stack(prefix))
    stack.add(checkpoints["high"])
    expected = Classifier(full_stack).predict(images)
    assert Classifier(prefix).predict(images) == expected
    cached_path = stack.store.get_blob_path(stack.get_state().tasks["low"].checkpoint)
    cached_path.write_bytes(b"damaged")
    assert Classifier(prefix).predict(images) == expected
    cached_path.write_bytes(b"damaged")  # while `stack` has the checkpoint open
    stack.remove("high")
    stack.remove("mid")
    stack.rollback(2)
    assert len([key for key in collect_garbage(stack, 1, grace_hours=0) if key.startswith("blobs/")]) == 1
    assert not list(verify_stack(stack))


def test_copy_skips_directory_markers(prefix, s3_server, create_stack, tmp_path):
    copy_stack(create_stack("low"), stack := Stack(prefix))
    expected_names = set(stack.store.list_names("blobs"))
    for directory in ("", "blobs/", "versions/"):
        httpx.put(f"{prefix.replace('s3:/', s3_server)}/{directory}", trust_env=False).raise_for_status()
    assert set(stack.store.list_names("blobs")) == expected_names
    assert copy_stack(stack, Stack(tmp_path / "copy")) == 1


def test_wrong_credentials_error_names_variables(prefix):
    assert "AWS_" in run_dap("stack", "list", "--stack", prefix, code=1, AWS_SECRET_ACCESS_KEY="wrong").stderr


@needs_traefik
def test_store_without_create_only_writes_is_refused(
    prefix, s3_server, create_stack, checkpoints, tmp_path, monkeypatch
):
    copy_stack(create_stack("low"), Stack(prefix))
    with run_proxy(tmp_path, [s3_server], dropped_header="If-None-Match") as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")  # the header would be signed
        with pytest.raises(UnavailableError, match="overwrites"):
            Stack(prefix).add(checkpoints["mid"])
        assert Stack(prefix).version == 1


@needs_traefik
def test_replicas_share_stack_and_survive_store_outage(
    prefix, s3_server, create_stack, checkpoints, images, tmp_path
):
    copy_stack(create_stack("low"), stack := Stack(prefix))
    port = reserve_port()
    with ExitStack() as services, ExitStack() as store:
        endpoint = store.enter_context(run_proxy(tmp_path, [s3_server], port))
        replicas = [
            services.enter_context(
                run_service(stack, tmp_path, AWS_ENDPOINT_URL=endpoint, XDG_CACHE_HOME=str(tmp_path / name))
            )
            for name in "abc"
        ]
        balancer_url = services.enter_context(run_proxy(tmp_path, [replica.url for replica in replicas]))

        def add_task(index):
            data = modify_checkpoint(checkpoints["mid"], name=f"task{index}").data
            return replicas[index % 3].write_client.post("/v1/tasks", content=data)

        with ThreadPoolExecutor(6) as pool:
            assert sorted(response.json()["version"] for response in pool.map(add_task, range(6))) == list(
                range(2, 8)
            )
        for _ in replicas:
            response = httpx.post(
                f"{balancer_url}/v1/classify?min_version=7", content=images[0].read_bytes(), trust_env=False
            )
            assert response.json()["version"] == 7
        add_task(6)
        wait_until(lambda: all(replica.classify(images[0]).json()["version"] == 8 for replica in replicas))

        store.close()
        refused = add_task(7)
        assert (refused.status_code, "does not answer" in refused.text, "127.0.0.1" in refused.text) == (
            503,
            True,
            False,
        )
        for replica in replicas:
            wait_until(lambda replica=replica: replica.anonymous_client.get("/v1/status").json()["fault"])
            assert replica.classify(images[0]).json()["version"] == 8
            assert replica.anonymous_client.get("/readyz").is_success
        store.enter_context(run_proxy(tmp_path, [s3_server], port))
        assert add_task(7).json()["version"] == 9
        wait_until(lambda: not replicas[0].anonymous_client.get("/v1/status").json()["fault"])
