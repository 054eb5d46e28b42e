"""Polls a stack, loads its versions, and swaps them in without interrupting predictions."""

import logging
import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from dap_serve.engines.engine import Engine
from dap_serve.errors import DapError, NotFoundError, UnavailableError
from dap_serve.formats.base import Base
from dap_serve.inference.cascade import decide_from_queries, run_cascade
from dap_serve.inference.snapshot import Snapshot
from dap_serve.stack.stack import Stack

RETRY_SECONDS = 5  # between attempts to load a version that failed
POLL_SECONDS = 0.5
LOCAL_BLOB_CHECK_SECONDS, REMOTE_BLOB_CHECK_SECONDS = 2, 60  # a check lists all blobs
MAX_CACHED_VERSIONS = 4  # older versions that `get_version` keeps loaded
EMPTY_STACK_MESSAGE = "The stack has no tasks yet. Train one with `dap train DIRECTORY`, or add a checkpoint."
DELETED_STACK_MESSAGE = "The stack's versions were deleted. Restore them, or train a new first task."

logger = logging.getLogger(__name__)


class VersionLoader:
    """Keeps the newest loadable version of `stack` in memory, or `pinned_version` if given. Thread-safe.

    `engine_factory` is called once for each base. While the newest version fails to load, the last
    loadable one stays in use and `load_error` gives the cause.
    """

    def __init__(
        self, stack: Stack, engine_factory: Callable[[Base], Engine], pinned_version: int | None = None
    ) -> None:
        self.stack = stack
        self.snapshot: Snapshot | None = None  # None if no loadable version has tasks
        self.is_stack_deleted = False  # it had versions, and now has none
        self._version_error: str | None = None
        self._blob_error: str | None = None
        self._next_blob_check = 0.0
        self._cached_versions: OrderedDict[tuple[int, int], Snapshot] = OrderedDict()  # (generation, version)
        self._engine_factory, self._pinned_version = engine_factory, pinned_version
        self._engine: tuple[str, Engine] | None = None  # a base's id, and its engine
        self._attempted_version, self._retry_at, self._generation = -1, math.inf, stack.generation
        self._lock, self._cache_lock = threading.RLock(), threading.Lock()
        self.refresh()
        if stack.store.is_remote and pinned_version is None:
            threading.Thread(target=_poll_versions, args=[weakref.ref(self)], daemon=True).start()

    @property
    def load_error(self) -> str | None:
        """Why the newest version failed to load, or would fail after a restart. None if all is well."""
        return self._version_error or self._blob_error

    @property
    def loaded_version(self) -> int:
        snapshot = self.snapshot
        return snapshot.version if snapshot else 0

    def get_engine(self, base: Base) -> Engine:
        """Return the engine of `base`, creating it on first use."""
        cached = self._engine
        if cached is None or cached[0] != base.id:
            with self._lock:
                if self._engine is None or self._engine[0] != base.id:
                    self._engine = base.id, self._engine_factory(base)
                cached = self._engine
        return cached[1]

    def get_snapshot(self, min_version: int = 0) -> Snapshot:
        """Return the version to predict with. Raise UnavailableError if none reaches `min_version`."""
        self.get_current(min_version)
        return self.require_snapshot(min_version)

    def require_snapshot(self, min_version: int = 0) -> Snapshot:
        """Like `get_snapshot`, but without accessing the store."""
        snapshot = self.snapshot
        if snapshot is None:
            error = UnavailableError(self.load_error or EMPTY_STACK_MESSAGE)
            error.add_note(f"The stack is {self.stack.location}; --stack or $DAP_STACK names another.")
            raise error
        if snapshot.version < min_version:
            raise UnavailableError(
                self.load_error or f"The stack is at version {snapshot.version}, below {min_version}."
            )
        return snapshot

    def get_version(self, version: int) -> Snapshot:
        """Return exactly `version`. The MAX_CACHED_VERSIONS most recently used ones stay loaded."""
        with self._cache_lock:
            key = self.stack.generation, version
            snapshot = self.find_loaded(version)
            if snapshot is None and self.stack.get_state(version).tasks:
                snapshot = self._load_version(version)
            if snapshot is None:
                raise NotFoundError(f"Version {version} has no tasks.")
            self._cached_versions[key] = snapshot
            while len(self._cached_versions) > MAX_CACHED_VERSIONS:
                self._cached_versions.popitem(last=False)
            return snapshot

    def find_loaded(self, version: int) -> Snapshot | None:
        """Return `version` if it is in memory. Never blocks."""
        snapshot, key = self.snapshot, (self.stack.generation, version)
        if snapshot and snapshot.version == version:
            return snapshot
        with suppress(KeyError):
            self._cached_versions.move_to_end(key)
            return self._cached_versions[key]
        return None

    def get_current(self, min_version: int = 0) -> Snapshot | None:
        """Check a directory on every call, and object storage only if a newer version is known to exist."""
        if (
            self.stack.store.is_remote
            and max(min_version, self.stack.last_written_version) <= self._attempted_version
        ):
            return self.snapshot
        return self.refresh()

    def refresh(self) -> Snapshot | None:
        """Load the newest version unless it is loaded, and return `snapshot`."""
        try:
            version = self.stack.version if self._pinned_version is None else self._pinned_version
        except UnavailableError as error:
            self._set_version_error(str(error))
            self._retry_at = 0  # clears the error as soon as the store responds again
            return self.snapshot
        if self._needs_load(version):
            with self._lock:
                if self._needs_load(version):
                    self._load_latest(version)
        return self.snapshot

    def poll(self) -> None:
        """Refresh, and periodically check that the loaded version is still stored. Never raises."""
        try:
            snapshot = self.refresh()
            if not self._version_error and time.monotonic() >= self._next_blob_check:
                self._check_blobs(snapshot)
        except Exception as error:
            message = (
                str(error) if isinstance(error, DapError) else f"Polling failed: {type(error).__name__}."
            )
            self._set_version_error(message, exc_info=True)
            self._retry_at = 0

    def _check_blobs(self, snapshot: Snapshot | None) -> None:
        store, missing = self.stack.store, set()
        if snapshot:
            required = {*snapshot.base.list_blob_digests(), *(task.id for task in snapshot.label_index.tasks)}
            missing = required - set(store.list_names("blobs"))
        message = (
            f"The stack's blobs/{min(missing)} is missing. Restore it from a backup." if missing else None
        )
        if message and message != self._blob_error:
            logger.warning("%s", message)
        self._blob_error = message
        interval = REMOTE_BLOB_CHECK_SECONDS if store.is_remote else LOCAL_BLOB_CHECK_SECONDS
        self._next_blob_check = time.monotonic() + interval

    def _needs_load(self, version: int) -> bool:
        return (
            version > self._attempted_version
            or self._generation != self.stack.generation
            or time.monotonic() > self._retry_at
        )

    def _load_latest(self, latest_version: int) -> None:
        generation = self.stack.generation
        if self._generation != generation:
            self.snapshot = None
        self.is_stack_deleted = not latest_version and (self.is_stack_deleted or self._attempted_version > 0)
        load_error = DELETED_STACK_MESSAGE if self.is_stack_deleted else None
        loaded_version = self.loaded_version
        for version in range(latest_version, loaded_version - 1, -1):
            try:
                if not self.snapshot or version != loaded_version:
                    self.snapshot = self._load_version(version)
                break
            except Exception as error:
                if self._pinned_version is not None:
                    raise
                if not isinstance(error, DapError):
                    logger.exception("Version %d will not load.", version)
                cause = error if isinstance(error, DapError) else type(error).__name__
                load_error = load_error or f"Version {version} will not load: {cause}"
                if self._engine is None:  # the base failed to load, and every version shares it
                    break
        self._set_version_error(load_error)
        self._attempted_version, self._generation = latest_version, generation
        self._retry_at = time.monotonic() + RETRY_SECONDS if load_error else math.inf

    def _set_version_error(self, message: str | None, *, exc_info: bool = False) -> None:
        if message and message != self._version_error:
            logger.warning("%s", message, exc_info=exc_info)
        self._version_error = message

    def _load_version(self, version: int) -> Snapshot | None:
        """Load `version` and check it with one prediction. Return None if it has no tasks."""
        engine = self.get_engine(self.stack.base) if version else None
        if not (engine and self.stack.get_state(version).tasks):
            return None
        snapshot, config = Snapshot.from_stack(self.stack, version), self.stack.base.architecture
        if self.snapshot:  # its load has warmed up the backbone, which all versions share
            decide_from_queries(snapshot, np.zeros((1, config.query_width), np.float32))
        else:
            run_cascade(snapshot, engine, np.zeros((1, config.size, config.size, 3), np.uint8))
        return snapshot


def _poll_versions(reference: weakref.ref[VersionLoader]) -> None:
    """Poll the loader until it is garbage-collected."""
    while loader := reference():
        loader.poll()
        del loader
        time.sleep(POLL_SECONDS)
