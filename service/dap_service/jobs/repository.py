"""Job records and their state changes. They are in the stack's store, so all workers and replicas share them.

During training, only the job's own worker writes its record. Every later change holds the job's lease.
"""

import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from dap_serve.errors import ConflictError, CorruptDataError, DapError, NotFoundError, UnavailableError
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.review.estimates import preview_task
from dap_serve.review.queue import ReviewQueue
from dap_serve.schemas.stack import WriteResult
from dap_serve.stack.stack import Stack
from dap_serve.storage.store import compute_digest

from .job import Job, PendingCommit
from .lease import HEARTBEAT_TIMEOUT_SECONDS, JobCancelledError, JobLease, LeaseState

MAX_LISTED_JOBS = 20
JOB_ID_PATTERN = "[0-9a-f]{48}"
TRAINING_INTERRUPTED = "The service stopped while this job ran. Send the images again."
PUBLICATION_INTERRUPTED = "The service stopped before it added the trained task. Publish or discard the job."


class JobRepository:
    """The jobs of `stack`. `add_task` has the signature of `Stack.add`."""

    def __init__(
        self, stack: Stack, add_task: Callable[..., WriteResult], review_queue: ReviewQueue | None = None
    ) -> None:
        self._stack, self._store, self._add_task = stack, stack.store, add_task
        self._review_queue = review_queue or ReviewQueue(stack.store)

    def create(self, name: str, **options: object) -> Job:
        """Store a queued job. `options` are `Job`'s source, quick, review, replace and drop_labels."""
        job_id = f"{time.time_ns():016x}{uuid.uuid4().hex}"  # sorts by time, and cannot be guessed
        return self.save(_build_job(job_id, name=name, **options))

    def save(self, job: Job, **changes: object) -> Job:
        """Store `job` with `changes` applied. This is also an active job's heartbeat."""
        job = job.model_copy(update={"format": Job.FORMAT, "updated": datetime.now(UTC), **changes})
        self._store.put(_get_record_key(job.id), job.to_stored(), replace=True)
        return job

    def get(self, job_id: str) -> Job:
        """Return the job in its actual state, which differs from the stored one after a crash."""
        if not (re.fullmatch(JOB_ID_PATTERN, job_id) and self._store.exists(_get_record_key(job_id))):
            raise NotFoundError(f"There is no job with the id {job_id[:60]!r}. GET /v1/jobs lists the jobs.")
        state, job = JobLease(self._store, job_id).get_state(), self._load(job_id)
        if state is LeaseState.CANCELLED and job.status != "done":
            return job.model_copy(update={"status": "cancelled"})
        return job if state is LeaseState.HELD else self._recover(job)

    def list_recent(self) -> list[Job]:
        """Return the latest jobs, newest first. An unreadable one is listed as failed, with the cause."""
        names = sorted(self._store.list_names("jobs"), reverse=True)
        job_ids = [match[1] for name in names if (match := re.fullmatch(rf"({JOB_ID_PATTERN})\.json", name))]
        jobs = []
        for job_id in job_ids[:MAX_LISTED_JOBS]:
            try:
                jobs.append(self.get(job_id))
            except DapError as error:
                jobs.append(_build_unreadable_job(job_id, error))
        return jobs

    def is_cancelled(self, job_id: str) -> bool:
        return JobLease(self._store, job_id).get_state() is LeaseState.CANCELLED

    def cancel(self, job_id: str) -> Job:
        """Stop or discard a job. Raises ConflictError if its task was added to the stack.

        A damaged record is replaced by one that has only the cause.
        """
        try:
            job = self.get(job_id)
        except CorruptDataError as error:
            job = self.save(_build_unreadable_job(job_id, error))
        if job.status != "done":
            with suppress(JobCancelledError), JobLease(self._store, job_id).acquire(LeaseState.CANCELLED):
                _require_unpublished(self._recover(self._load(job_id)))
        self._store.delete(_get_checkpoint_key(job_id))
        return self.save(_require_unpublished(self.get(job_id)))  # gc may delete lease entries first

    def complete(self, job: Job, checkpoint: Checkpoint) -> Job:
        """Store a trained task, then publish it or await review. One that the stack refuses awaits review."""
        with JobLease(self._store, job.id).acquire():
            job = self.save(job, stage="Checking the task", done=0, total=0)
            self._store.put(_get_checkpoint_key(job.id), checkpoint.data, replace=True)
            try:
                if job.review:
                    return self.save(self._check(job, checkpoint), status="review")
                if job.source == "review":
                    job = self.save(self._add_preview(job, checkpoint, self._stack.version))
                return self._commit(job, checkpoint)
            except DapError as error:
                return self.fail(job.id, str(error))

    def fail(self, job_id: str, cause: str) -> Job:
        """End an active job with the error `cause`. If its checkpoint is stored, it awaits review instead."""
        status = "review" if self._store.exists(_get_checkpoint_key(job_id)) else "failed"
        return self._recover(self.save(self._load(job_id), status=status, error=cause))

    def publish(
        self,
        job_id: str,
        *,
        replace: bool = False,
        drop_labels: bool = False,
        dry_run: bool = False,
        expect: int | None = None,
    ) -> Job:
        """Add the task of a job that awaits review. Publishing a published job changes nothing.

        `replace` and `drop_labels` apply in addition to the job's own options. With `dry_run`, return
        the job with `cost` and `dropped_labels` for the current version, and store nothing.
        """

        def load_task(job: Job) -> tuple[Job, Checkpoint]:
            options = {"replace": job.replace or replace, "drop_labels": job.drop_labels or drop_labels}
            return job.model_copy(update=options), Checkpoint(self._store.get(_get_checkpoint_key(job_id)))

        job = self.get(job_id)
        if job.status == "done":
            return job
        if job.status != "review":
            raise ConflictError(f"The job's status is {job.status}, but publishing requires review.")
        if dry_run:
            return self._check(*load_task(job), expect)
        with JobLease(self._store, job_id).acquire():
            job = self._recover(self._load(job_id))  # the previous holder may have published it
            return job if job.status == "done" else self._commit(*load_task(job), expect)

    def _check(self, job: Job, checkpoint: Checkpoint, expect: int | None = None) -> Job:
        result = self._add_task(
            checkpoint, replace=job.replace, drop_labels=True, dry_run=True, expect=expect
        )
        job = self._add_preview(job, checkpoint, result.version)
        return _apply_result(job, result, checked_version=result.version)

    def _add_preview(self, job: Job, checkpoint: Checkpoint, version: int) -> Job:
        preview = None
        with suppress(UnavailableError):  # a damaged queue, or a damaged task that the job replaces
            preview = preview_task(self._stack, version, checkpoint, self._review_queue.read_state())
        return job.model_copy(update={"preview": preview})

    def _commit(self, job: Job, checkpoint: Checkpoint, expect: int | None = None) -> Job:
        """Add the task and save the outcome. The caller holds the lease."""
        stored_job = self._load(job.id)  # without this request's options, which end with a refusal
        commit = PendingCommit(checkpoint=compute_digest(checkpoint.data), after_version=self._stack.version)
        self.save(stored_job, pending_commit=commit)
        try:
            result = self._add_task(
                checkpoint, replace=job.replace, drop_labels=job.drop_labels, expect=expect
            )
        except DapError as error:
            if not isinstance(error, UnavailableError):  # a failed store request may still have been applied
                self.save(stored_job)
            raise
        checked_version = result.version - 1 if result.changed else result.version
        job = _apply_result(
            job, result, status="done", version=result.version, checked_version=checked_version
        )
        with suppress(UnavailableError):  # the task is live; `_recover` finds it from the pending commit
            job = self.save(job, pending_commit=None)
            self._store.delete(_get_checkpoint_key(job.id))
        return job

    def _load(self, job_id: str) -> Job:
        key = _get_record_key(job_id)
        return Job.from_stored(self._store.get(key), key).model_copy(update={"id": job_id})

    def _recover(self, job: Job) -> Job:
        """Return `job` with the state that an interrupted training run or publication left it in."""
        if version := self._find_published_version(job):
            changes = {"status": "done", "version": version, "error": None, "pending_commit": None}
            return job.model_copy(update=changes)
        if job.is_active and (datetime.now(UTC) - job.updated).total_seconds() > HEARTBEAT_TIMEOUT_SECONDS:
            if self._store.exists(_get_checkpoint_key(job.id)):
                return job.model_copy(update={"status": "review", "error": PUBLICATION_INTERRUPTED})
            return job.model_copy(update={"status": "failed", "error": TRAINING_INTERRUPTED})
        return job

    def _find_published_version(self, job: Job) -> int | None:
        if not (commit := job.pending_commit):
            return None
        for version in range(commit.after_version + 1, self._stack.version + 1):
            with suppress(CorruptDataError):  # a later version holds the task too
                task = self._stack.get_state(version).tasks.get(job.name)
                if task and task.checkpoint == commit.checkpoint:
                    return version
        return None


def _build_job(job_id: str, **fields: object) -> Job:
    defaults = {"name": "", "quick": False, "review": False, "replace": False, "updated": datetime.now(UTC)}
    return Job.model_validate({"format": Job.FORMAT, "id": job_id} | defaults | fields)


def _build_unreadable_job(job_id: str, error: DapError) -> Job:
    return _build_job(job_id, status="failed", error=str(error))


def _apply_result(job: Job, result: WriteResult, **changes: object) -> Job:
    return job.model_copy(
        update={"cost": result.cost, "dropped_labels": result.dropped_labels, "error": None} | changes
    )


def _require_unpublished(job: Job) -> Job:
    if job.status == "done":
        raise ConflictError(f"The job was published in version {job.version}. Remove the task {job.name!r}.")
    return job


def _get_record_key(job_id: str) -> str:
    return f"jobs/{job_id}.json"


def _get_checkpoint_key(job_id: str) -> str:
    return f"jobs/{job_id}.pt"
