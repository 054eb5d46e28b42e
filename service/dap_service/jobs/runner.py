"""Runs training jobs, each in its own subprocess, one at a time on this machine."""

import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec

from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from pydantic import ValidationError

from dap_serve.errors import DapError, UnavailableError
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.schemas.jobs import JobEvent, JobSpec
from dap_serve.storage.store import compute_digest

from ..log_config import logger
from .job import Job
from .lease import HEARTBEAT_INTERVAL_SECONDS, POLL_INTERVAL_SECONDS, JobCancelledError
from .repository import TRAINING_INTERRUPTED, JobRepository
from .workspace import JobWorkspace, delete_stale_workspaces, translate_disk_errors


@cache
def is_training_available() -> bool:
    return all(map(find_spec, ("dap_training", "torch", "timm", "onnx")))


class JobRunner:
    """Supervises the jobs that were uploaded to this worker, each in a thread."""

    def __init__(self, jobs: JobRepository, stack_location: str) -> None:
        self._jobs = jobs
        self._workspace_root = (
            user_cache_path("dap-serve") / "jobs" / compute_digest(stack_location.encode())[:16]
        )
        self._threads: set[threading.Thread] = set()
        self._stopped = threading.Event()
        with suppress(OSError):  # classification needs no workspace
            delete_stale_workspaces(self._workspace_root)

    def create_workspace(self) -> JobWorkspace:
        return JobWorkspace(self._workspace_root)

    def submit(self, workspace: JobWorkspace, spec: JobSpec, **options: bool) -> Job:
        """Queue a job that owns `workspace` from now on. `options` go to `JobRepository.create`."""
        with translate_disk_errors():
            (workspace.directory / "spec.json").write_text(spec.model_dump_json(), "utf-8")
        job = self._jobs.create(spec.name, source=spec.source, quick=spec.quick, **options)

        def run_job() -> None:
            _JobSupervisor(job, workspace, self._jobs, self._stopped).run()
            self._threads.remove(thread)

        thread = threading.Thread(target=run_job, daemon=True)
        self._threads.add(thread)
        thread.start()
        return job

    def stop(self) -> None:
        """Fail the queued and running jobs, and wait for their subprocesses to exit."""
        self._stopped.set()
        for thread in list(self._threads):
            thread.join()


class _JobSupervisor:
    def __init__(
        self, job: Job, workspace: JobWorkspace, jobs: JobRepository, stopped: threading.Event
    ) -> None:
        self._job, self._workspace, self._jobs, self._stopped = job, workspace, jobs, stopped
        self._last_event, self._last_heartbeat_time = JobEvent(), 0.0

    def run(self) -> None:
        try:
            with ExitStack() as cleanup:
                cleanup.callback(self._workspace.delete)  # before clients can see that the job has ended
                checkpoint = self._train(cleanup)
            self._jobs.complete(self._job, checkpoint)
        except DapError as error:
            self._save_failure(str(error))
        except Exception:
            logger.exception("A job failed.")
            self._save_failure("The job failed. The service's log has the cause.")

    def _save_failure(self, cause: str) -> None:
        with suppress(DapError):  # without a heartbeat, the job times out
            self._jobs.fail(self._job.id, cause)

    def _train(self, cleanup: ExitStack) -> Checkpoint:
        directory = self._workspace.directory
        training_lock = FileLock(directory.parent / "training.lock", timeout=0)
        while True:
            with translate_disk_errors(), suppress(Timeout):
                cleanup.enter_context(training_lock)
                break
            self._poll()
        self._job = self._jobs.save(self._job, status="running", stage="Starting")
        command = [sys.executable, "-m", "dap_training.job_process", str(directory)]
        process = cleanup.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        reader = threading.Thread(target=self._read_events, args=[process])
        reader.start()
        cleanup.callback(reader.join)
        cleanup.callback(process.kill)
        while reader.is_alive():
            self._poll()
        if not self._last_event.report:
            raise DapError(
                self._last_event.error
                or "Training crashed, perhaps out of memory. The service's log may say more."
            )
        results = {"report": self._last_event.report, "unusable_labels": self._last_event.unusable_labels}
        self._job = self._job.model_copy(update=results)
        return Checkpoint((directory / "task.pt").read_bytes())

    def _read_events(self, process: subprocess.Popen[bytes]) -> None:
        for line in process.stdout or ():
            with suppress(ValidationError):  # a line that a library printed
                self._last_event = JobEvent.model_validate_json(line)
                if self._last_event.report or self._last_event.error:
                    return

    def _poll(self) -> None:
        """Sleep for one interval and send a heartbeat if one is due. Raises if the job has to stop."""
        if self._stopped.wait(POLL_INTERVAL_SECONDS):
            raise DapError(TRAINING_INTERRUPTED)
        if time.monotonic() > self._last_heartbeat_time + HEARTBEAT_INTERVAL_SECONDS:
            self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        self._last_heartbeat_time, event = time.monotonic(), self._last_event
        progress = event.model_dump(include={"stage", "done", "total"}) if event.stage else {}
        with suppress(UnavailableError):  # training continues while the store is down
            self._job = self._jobs.save(self._job, **progress)
            if self._jobs.is_cancelled(self._job.id):
                raise JobCancelledError
