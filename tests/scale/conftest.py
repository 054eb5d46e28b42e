"""A real S3 server on loopback."""

import json
import os
import shutil
import uuid
from contextlib import suppress

import httpx
import pytest

from dap_serve import DapError
from dap_serve.storage.store import open_store
from dap_service.cli.background import reserve_port, run_in_background
from helpers.processes import wait_until


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs seaweedfs")
    directory = tmp_path_factory.mktemp("s3")
    ports = {name: reserve_port() for name in ("master", "volume", "filer", "s3")}
    command = [
        "weed",
        "server",
        "-s3.port.iceberg=0",  # disables a listener whose default port is the same for every test worker
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={directory}",
        "-volume.max=20",
    ]
    command += [f"-{name}.port={port}" for name, port in ports.items()]
    command += [f"-{name}.port.grpc={reserve_port()}" for name in ports]
    command += [
        "-master.volumeSizeLimitMB=256",
        "-volume.preStopSeconds=0",
        "-master.telemetry=false",
        f"-s3.config={directory / 's3.json'}",
    ]
    user = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    anonymous_user = {"name": "anonymous", "actions": ["Admin"]}  # for a proxy that changes headers
    (directory / "s3.json").write_text(json.dumps({"identities": [user, anonymous_user]}))
    url = f"http://127.0.0.1:{ports['s3']}"
    settings = {
        "ENDPOINT_URL": url,
        "ACCESS_KEY_ID": "key",
        "SECRET_ACCESS_KEY": "secret",
        "REGION": "us-east-1",
    }

    def is_writable():
        with suppress(DapError):
            return open_store("s3://models").put("probe", b"1", replace=True)

    with (
        run_in_background(command, dict(os.environ), url, directory / "log") as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        httpx.post(f"http://127.0.0.1:{ports['filer']}/buckets/models/", trust_env=False)
        wait_until(is_writable)
        yield url
        process.kill()


@pytest.fixture
def prefix(s3_server):
    return f"s3://models/{uuid.uuid4().hex}"
