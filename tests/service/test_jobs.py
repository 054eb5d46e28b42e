import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path
from select import select

import pytest

from dap_serve import Stack
from dap_serve.errors import ConflictError, UnavailableError
from dap_service.jobs import lease, repository
from dap_service.jobs.job import Job
from dap_service.jobs.repository import JobRepository
from dap_service.jobs.workspace import MAX_WORKSPACES
from dap_training import train_task
from helpers.processes import FIXTURES, TOKEN, wait_until
from helpers.samples import create_zip, modify_checkpoint

JOB_PROCESS = "dap_training.job_process"
PUBLISH_AND_DIE = """
import os, signal, sys
from dap_serve import Stack
from dap_service.jobs.repository import JobRepository

location, job_id, moment = sys.argv[1:]
stack = Stack(location)

def add_task(checkpoint, **options):
    if moment == "after_commit":
        stack.add(checkpoint, **options)
    os.kill(os.getpid(), signal.SIGKILL)

JobRepository(stack, add_task).publish(job_id)
"""


def submit_job(service, name, query=None, **body):
    response = service.write_client.post("/v1/jobs", params={"name": name} | (query or {}), **body)
    return response.raise_for_status().json()["id"]


def list_workspaces():
    return list(Path(os.environ["XDG_CACHE_HOME"]).glob("dap-serve/jobs/*/job-*"))


def complete_job(stack, checkpoint, add_task=None, **options):
    """Return a repository, and a job in it whose training gave `checkpoint`."""
    jobs = JobRepository(stack, add_task or stack.add)
    return jobs, jobs.complete(jobs.create(checkpoint.info.name, **options), checkpoint)


def expire_heartbeats(monkeypatch):
    for module in (lease, repository):
        monkeypatch.setattr(module, "HEARTBEAT_TIMEOUT_SECONDS", 0)


def test_create_job_trains_zip_like_train_task_and_publishes(service, data):
    expected = train_task(data / "mid", service.stack)
    job = service.wait_for_job(submit_job(service, "mid", content=create_zip(data / "mid")))
    assert (job["status"], job["version"]) == ("done", service.stack.version), job
    assert job["cost"]["tasks"][0]["task"] == "low"
    assert service.stack.get_label_index(service.stack.get_state()).tasks[1].checkpoint.info == expected.info
    assert not list_workspaces()


def test_create_job_with_form_waits_for_review(service, data):
    threes, fours = (sorted((data / "mid" / label).iterdir()) for label in "34")
    files = [("three", (path.name, path.read_bytes())) for path in threes]
    files += [("image", (f"four/{path.name}", path.read_bytes())) for path in fours]
    files += [
        ("label", (None, '"5"')),
        ("image", ("a.png", b"bad")),
        ("image", next((data / "high/5").iterdir()).read_bytes()),
    ]
    job = service.wait_for_job(submit_job(service, "new", {"quick": True, "review": True}, files=files))
    assert job["status"] == "review", job
    assert job["report"]["skipped"][0].startswith("a.png")
    client, url, version = service.write_client, f"/v1/jobs/{job['id']}", job["checked_version"]
    assert client.post(f"{url}/publish", params={"expect": version - 1}).status_code == 409
    assert client.post(f"{url}/publish", params={"dry_run": True}).json()["status"] == "review"
    assert service.stack.version == version
    assert client.post(f"{url}/publish", params={"expect": version}).json()["status"] == "done"
    assert client.get("/v1/tasks").json()["tasks"][1]["labels"] == ['"5"', "four", "three"]
    assert client.delete(url).status_code == 409


def test_jobs_run_serially_at_low_priority_and_end_when_cancelled_or_killed(service, data, images):
    job_ids = [submit_job(service, name, content=create_zip(data / "high")) for name in "ab"]
    wait_until(lambda: [process for process in service.find_processes(JOB_PROCESS) if process.nice() == 19])
    listed_jobs = service.write_client.get("/v1/jobs").json()["jobs"]
    ids_by_status = {job["status"]: job["id"] for job in listed_jobs if job["id"] in job_ids}
    (first,) = service.find_processes(JOB_PROCESS)
    assert service.classify(images[0]).is_success
    assert service.write_client.delete(f"/v1/jobs/{ids_by_status['running']}").json()["status"] == "cancelled"
    (second,) = wait_until(
        lambda: [process for process in service.find_processes(JOB_PROCESS) if process != first]
    )
    second.kill()
    assert "crashed" in service.wait_for_job(ids_by_status["queued"])["error"]
    assert not list_workspaces()
    assert list(service.stack.get_state().tasks) == ["low"]


def test_create_job_rejects_invalid_requests(service, data):
    client, archive = service.write_client, create_zip(data / "low")
    assert client.post("/v1/jobs?name=a", content=b"hello").status_code == 400
    assert client.post("/v1/jobs?name=low", content=archive).status_code == 409
    assert client.post("/v1/jobs?name=a&expect=0", content=archive).status_code == 409
    assert "zip" in service.wait_for_job(submit_job(service, "a", content=archive[:-50]))["error"]


def test_create_job_limits_concurrent_uploads_across_workers(service):
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Length": "1000"}
    with ExitStack() as cleanup:
        connections = [HTTPConnection(service.url.removeprefix("http://")) for _ in range(40)]
        for connection in connections:
            cleanup.callback(connection.close)
            connection.request("POST", "/v1/jobs?name=a", b"PK", headers)  # the body stays incomplete

        def list_answered():
            return [connection for connection in connections if select([connection.sock], [], [], 0)[0]]

        wait_until(lambda: len(list_answered()) == 40 - MAX_WORKSPACES)
        assert {connection.getresponse().status for connection in list_answered()} == {503}
        assert len(list_workspaces()) == MAX_WORKSPACES
    wait_until(lambda: not list_workspaces())


def test_create_job_returns_503_when_cache_is_not_writable(service, tmp_path):
    service.write_client.post("/v1/jobs?name=a", content=b"creates the directory")
    directory = Path(os.environ["XDG_CACHE_HOME"]) / "dap-serve/jobs"
    directory.rename(tmp_path / "jobs")
    directory.touch()
    try:
        response = service.write_client.post("/v1/jobs?name=a", content=b"PK\x03\x04")
    finally:
        directory.unlink()
    assert (response.status_code, "XDG_CACHE_HOME" in response.json()["error"]) == (503, True)


def test_killed_worker_ends_its_job_and_deletes_the_upload(service, data, monkeypatch):
    job_id = submit_job(service, "a", content=create_zip(data / "high"))
    (process,) = wait_until(lambda: service.find_processes(JOB_PROCESS))
    process.parent().kill()
    wait_until(lambda: not list_workspaces())
    expire_heartbeats(monkeypatch)
    jobs = JobRepository(service.stack, service.stack.add)
    assert (jobs.get(job_id).status, jobs.cancel(job_id).status) == ("failed", "cancelled")


def test_cancelled_job_cannot_be_completed_or_published(create_stack, checkpoints):
    stack = create_stack()
    jobs = JobRepository(stack, stack.add)
    job = jobs.create("low")
    jobs.cancel(job.id)
    with pytest.raises(ConflictError):
        jobs.complete(job, checkpoints["low"])
    with pytest.raises(ConflictError):
        jobs.publish(job.id)
    assert (jobs.get(job.id).status, stack.version) == ("cancelled", 0)


def test_complete_keeps_task_whose_name_was_taken(create_stack, checkpoints):
    stack = create_stack("low")
    jobs, job = complete_job(stack, modify_checkpoint(checkpoints["mid"], name="low"))
    assert (job.status, "replace" in job.error) == ("review", True)
    stack.remove("low")
    assert jobs.publish(job.id).version == 3


def test_replacement_that_loses_labels_requires_drop_labels(create_stack, checkpoints):
    stack, replacement = create_stack("low"), modify_checkpoint(checkpoints["mid"], name="low")
    jobs, job = complete_job(stack, replacement, replace=True)
    assert (job.status, "drop_labels" in job.error, stack.version) == ("review", True, 1)
    assert jobs.publish(job.id, dry_run=True).dropped_labels == ["0", "1", "2"]
    with pytest.raises(ConflictError, match="expect"):
        jobs.publish(job.id, drop_labels=True, expect=0)
    with pytest.raises(ConflictError, match="drop_labels"):
        jobs.publish(job.id)
    assert jobs.publish(job.id, drop_labels=True).version == 2
    stack.rollback(1)
    assert complete_job(stack, replacement, replace=True, drop_labels=True)[1].version == 4


@pytest.mark.parametrize("error_type", [UnavailableError, MemoryError])
@pytest.mark.parametrize("is_committed", [False, True])
def test_failed_publish_reports_whether_task_is_live(create_stack, checkpoints, error_type, is_committed):
    stack = create_stack()
    jobs, job = complete_job(stack, checkpoints["low"], review=True)

    def add_task(checkpoint, **options):
        if is_committed:
            stack.add(checkpoint, **options)
        raise error_type

    with pytest.raises(error_type):
        JobRepository(stack, add_task).publish(job.id)
    if is_committed:
        with pytest.raises(ConflictError):
            jobs.cancel(job.id)
        assert (jobs.get(job.id).status, jobs.publish(job.id).version, stack.version) == ("done", 1, 1)
    else:
        assert (jobs.get(job.id).status, jobs.cancel(job.id).status) == ("review", "cancelled")


@pytest.mark.parametrize(
    ("moment", "status", "action", "final_status"),
    [
        ("before_commit", "review", "cancel", "cancelled"),
        ("before_commit", "review", "publish", "done"),
        ("after_commit", "done", "publish", "done"),
    ],
)
def test_killed_publish_recovers(
    create_stack, checkpoints, monkeypatch, moment, status, action, final_status
):
    stack = create_stack()
    jobs, job = complete_job(stack, checkpoints["low"], review=True)
    process = subprocess.run([sys.executable, "-c", PUBLISH_AND_DIE, stack.location, job.id, moment])
    assert process.returncode == -signal.SIGKILL
    expire_heartbeats(monkeypatch)
    assert jobs.get(job.id).status == status
    assert getattr(jobs, action)(job.id).status == final_status
    assert stack.version == (1 if final_status == "done" else 0)


def test_job_interrupted_after_training_awaits_review(create_stack, checkpoints):
    stack = create_stack()
    jobs, job = complete_job(stack, checkpoints["low"], review=True)
    jobs.save(job, status="running", updated=datetime.now(UTC) - timedelta(hours=1))
    assert (jobs.get(job.id).status, jobs.publish(job.id).version) == ("review", 1)


def test_cancel_waits_for_concurrent_publish(create_stack, checkpoints):
    stack, is_adding, may_add = create_stack(), threading.Event(), threading.Event()
    jobs, job = complete_job(stack, checkpoints["low"], review=True)

    def add_task(checkpoint, **options):
        is_adding.set()
        may_add.wait()
        return stack.add(checkpoint, **options)

    with ThreadPoolExecutor() as pool:
        publication = pool.submit(JobRepository(stack, add_task).publish, job.id)
        is_adding.wait()
        threading.Timer(0.5, may_add.set).start()
        with pytest.raises(ConflictError):
            jobs.cancel(job.id)
    assert publication.result().status == jobs.get(job.id).status == "done"


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1}', b'{"format": 99}'])
def test_damaged_record_affects_no_other_job(service, content):
    jobs, store = JobRepository(service.stack, service.stack.add), service.stack.store
    intact, damaged = jobs.cancel(jobs.create("intact").id), jobs.create("damaged")
    for key in (f"jobs/{damaged.id}.json", "jobs/stray.json"):
        store.put(key, content, replace=True)
    first, second, *_ = service.write_client.get("/v1/jobs").json()["jobs"]
    store.delete(f"jobs/{damaged.id}.json")
    assert (first["status"], damaged.id in first["error"]) == ("failed", True)
    assert (second["id"], second["status"]) == (intact.id, "cancelled")


@pytest.mark.parametrize("content", [b"", b'{"format": 1}'])
def test_cancel_discards_job_with_damaged_record(create_stack, checkpoints, content):
    jobs, job = complete_job(stack := create_stack(), checkpoints["low"], review=True)
    stack.store.put(f"jobs/{job.id}.json", content, replace=True)
    assert jobs.cancel(job.id).status == jobs.get(job.id).status == "cancelled"
    assert not stack.store.exists(f"jobs/{job.id}.pt")


def test_cancel_keeps_record_of_later_format(create_stack):
    jobs = JobRepository(stack := create_stack(), stack.add)
    job_id, content = jobs.create("low").id, b'{"format": 99}'
    stack.store.put(f"jobs/{job_id}.json", content, replace=True)
    with pytest.raises(UnavailableError, match="format 99"):
        jobs.cancel(job_id)
    assert stack.store.get(f"jobs/{job_id}.json") == content


@pytest.mark.parametrize(
    ("record_format", "directory"), [(1, "format1-generator/stack/jobs"), (2, "format2-job")]
)
def test_stored_job_is_publishable(tmp_path, record_format, directory):
    stack = Stack(shutil.copytree(FIXTURES / "format1-generator/stack", tmp_path / "stack"))
    shutil.copytree(FIXTURES / directory, tmp_path / "stack/jobs", dirs_exist_ok=True)
    jobs, version = JobRepository(stack, stack.add), stack.version
    (job,) = jobs.list_recent()
    assert (job.format, job.status, job.report.validation_images) == (record_format, "review", 18)
    assert jobs.publish(job.id).version == version + 1
    assert (jobs.get(job.id).format, jobs.get(job.id).report) == (Job.FORMAT, job.report)
