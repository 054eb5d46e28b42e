"""A lock on one job across workers and replicas, which expires when its holder dies.

Acquisitions form an append-only log in the store: `jobs/ID.verdict`, `jobs/ID.verdict.1`, and so on.
Each entry is created with a create-only write, and only after the previous one was released or has expired.
The last entry is the current state, and a cancellation is final.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum

from dap_serve.errors import ConflictError, UnavailableError
from dap_serve.storage.store import Store

HEARTBEAT_INTERVAL_SECONDS = 1
HEARTBEAT_TIMEOUT_SECONDS = 20  # a lease or an active job without a heartbeat for this long is abandoned
POLL_INTERVAL_SECONDS = 0.2


class JobCancelledError(ConflictError):
    def __init__(self) -> None:
        super().__init__("The job was cancelled. Submit a new one with POST /v1/jobs.")


class LeaseState(Enum):
    """The values are the stored spellings."""

    FREE = b"release"
    HELD = b"publish"
    CANCELLED = b"cancel"


class JobLease:
    def __init__(self, store: Store, job_id: str) -> None:
        self._store, self._job_id = store, job_id

    def get_state(self) -> LeaseState:
        return self._read_log()[0]

    @contextmanager
    def acquire(self, final_state: LeaseState = LeaseState.FREE) -> Iterator[None]:
        """Hold the lease for the block, then store `final_state`, or FREE if the block raises.

        Waits for another holder to finish or expire. Raises JobCancelledError if the job is cancelled.
        """
        key, stopped = self._append_entry(), threading.Event()

        def send_heartbeats() -> None:
            while not stopped.wait(HEARTBEAT_INTERVAL_SECONDS):
                with suppress(UnavailableError):
                    self._store.touch(key)

        heartbeat = threading.Thread(target=send_heartbeats, daemon=True)
        heartbeat.start()
        state = LeaseState.FREE
        try:
            yield
            state = final_state
        finally:
            stopped.set()
            heartbeat.join()
            try:
                self._store.put(key, state.value, replace=True)
            except UnavailableError:
                if state is not LeaseState.FREE:  # an unreleased lease becomes free by expiring
                    raise

    def _append_entry(self) -> str:
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS + HEARTBEAT_INTERVAL_SECONDS
        while time.monotonic() < deadline:
            state, key = self._read_log()
            if state is LeaseState.CANCELLED:
                raise JobCancelledError
            if state is LeaseState.FREE and self._store.put(key, LeaseState.HELD.value, replace=False):
                return key
            time.sleep(POLL_INTERVAL_SECONDS)
        raise ConflictError("Another request is publishing the job. Check its status, then try again.")

    def _read_log(self) -> tuple[LeaseState, str]:
        """Return the current state and the key of the next entry."""
        entry_count, renewed_at = 0, 0.0
        while (modified_time := self._store.get_modified_time(self._get_key(entry_count))) is not None:
            entry_count, renewed_at = entry_count + 1, modified_time
        value = self._store.get(self._get_key(entry_count - 1)) if entry_count else None
        is_recent = time.time() - renewed_at < HEARTBEAT_TIMEOUT_SECONDS
        is_in_force = value == LeaseState.CANCELLED.value or (value == LeaseState.HELD.value and is_recent)
        return LeaseState(value) if is_in_force else LeaseState.FREE, self._get_key(entry_count)

    def _get_key(self, index: int) -> str:
        return f"jobs/{self._job_id}.verdict" + (f".{index}" if index else "")
