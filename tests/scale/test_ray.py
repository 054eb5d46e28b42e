"""Prediction and training on a real Ray cluster."""

import json
import re
import shutil
import subprocess
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest
from ray.cluster_utils import Cluster

from dap_serve import Classifier
from dap_serve.storage.store import open_store
from dap_training import train_task
from helpers.processes import BIN, run_dap, wait_until


@pytest.fixture(scope="module")
def address(s3_server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps the nodes on loopback
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(
                num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1", object_store_memory=2**28
            )
        yield cluster.address
        cluster.shutdown()


def read_rows(directory):
    table = pq.read_table(directory).to_pylist()
    return sorted(
        ({name: value for name, value in row.items() if value is not None} for row in table),
        key=lambda row: row["path"],
    )


def list_busy_workers():
    """Ray sets an actor's process title to the method that it is running."""
    busy_workers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if re.search(r"_Worker.*\.submit", " ".join(process.cmdline())):
                busy_workers.append(process)
    return busy_workers


def test_rows_survive_killed_worker_and_new_version(address, create_stack, data, tmp_path):
    stack, directory = create_stack("low", "high"), tmp_path / "images"
    for copy_name in "ab":
        shutil.copytree(data / "digits", directory / copy_name)
    (directory / "invalid.png").write_text("no")
    lines = run_dap("predict", directory, "--json", "--stack", stack.location, code=2).stdout.splitlines()
    command = [
        BIN / "dap",
        "predict",
        directory,
        "--ray",
        address,
        "--out",
        tmp_path / "out",
        "--stack",
        stack.location,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        worker = wait_until(list_busy_workers, 180)[0]
        stack.remove("high")
        worker.kill()
        assert "1 with an error" in job.communicate()[0]
    assert job.returncode == 2
    assert read_rows(tmp_path / "out") == sorted(map(json.loads, lines), key=lambda row: row["path"])
    assert "not empty" in run_dap(*command[1:], code=1).stderr


def test_local_ray_with_gpu_classifies_s3_prefix(prefix, full_stack, images, tmp_path):
    store = open_store(prefix)
    for image in images[:5]:
        store.put(f"a/{image.name}", image.read_bytes(), replace=True)
    arguments = (
        "predict",
        prefix,
        "--ray",
        "local",
        "--out",
        tmp_path / "out",
        "--stack",
        full_stack.location,
    )
    # A logical GPU; inference falls back to the CPU.
    assert "\tINFO " not in run_dap(*arguments, RAY_OVERRIDE_RESOURCES='{"GPU": 1}').stderr
    expected = zip(images[:5], Classifier(full_stack).predict(images[:5]), strict=True)
    actual = {row["path"]: row["confidence"] for row in read_rows(tmp_path / "out")}
    assert actual == pytest.approx(
        {f"{prefix}/a/{image.name}": result.confidence for image, result in expected}, abs=1e-4
    )


def test_parallel_training_matches_serial_training(address, create_stack, data, images, tmp_path):
    parallel, serial = create_stack(), create_stack()
    result = run_dap(
        "train", data / "mid", data / "low", "--ray", address, "--stack", parallel.location, cwd=tmp_path
    )
    for name in ("mid", "low"):
        serial.add(train_task(data / name, serial))
    assert [manifest.change for manifest in parallel.iter_manifests()] == ["add low", "add mid"]
    assert result.stdout.count("Validation accuracy") == len(list(tmp_path.glob("task?.pt"))) == 2
    for actual, expected in zip(
        *(Classifier(stack).predict(images) for stack in (parallel, serial)), strict=True
    ):
        assert (actual.label, actual.confidence) == (
            expected.label,
            pytest.approx(expected.confidence, abs=1e-3),
        )
