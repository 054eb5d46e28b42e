"""The stack: a base and a log of versions. Each version is a create-only write, so writers need no lock."""

import os
import re
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from os import PathLike
from pathlib import Path

from dap_serve.decision.cost import estimate_cost
from dap_serve.decision.label_index import LabelIndex, Task
from dap_serve.engines.engine import Engine, create_engine
from dap_serve.errors import (
    ConflictError,
    CorruptDataError,
    DapError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from dap_serve.formats.base import BASE_KEY, Base
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.manifest import MAX_UNKNOWN_RATE, Manifest, StackState, TaskReference, get_manifest_key
from dap_serve.formats.record import require_name
from dap_serve.schemas.stack import WriteResult
from dap_serve.stack.label_changes import Replacement, compose_label_changes, plan_replacement
from dap_serve.stack.router_cache import RouterCache
from dap_serve.stack.validation import smoke_test_checkpoint, validate_checkpoint
from dap_serve.storage.store import compute_digest, get_blob_key, open_store

CACHED_VERSION_COUNT = 4  # versions whose routers stay cached; a worker further behind skips to the newest
LIST_INTERVAL_SECONDS = 10  # between listings of `versions/`, which find the versions after a missing one


@dataclass(frozen=True)
class _Change:
    """The result of editing a state: the new state, and what the commit needs besides it."""

    state: StackState
    description: str
    dropped_labels: list[str] = field(default_factory=list)
    # Readers of the blobs that only the new state references, by digest. They do not depend on the store.
    new_blobs: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)


class Stack:
    """The versioned set of tasks at `location`: a directory or an s3:// URL, else $DAP_STACK, else ./stack.

    Any number of processes may read and write concurrently. Every write method takes `expect`, and raises
    ConflictError unless the stack is at that version.
    """

    def __init__(self, location: str | PathLike[str] | None = None) -> None:
        self.location = os.fspath(location or os.environ.get("DAP_STACK") or "stack")
        self.store = open_store(self.location)
        self.last_written_version = 0  # by this object
        self.generation = 0  # incremented whenever the stack's files turn out to have been replaced
        self._latest: tuple[int, float | None] | None = None  # the last version seen, and its mtime
        self._next_list_time = 0.0
        self._checkpoints: weakref.WeakValueDictionary[str, Checkpoint] = weakref.WeakValueDictionary()
        self._last_label_index: LabelIndex | None = None  # keeps its checkpoints open for the next write

    @property
    def has_base(self) -> bool:
        """Whether the stack has been initialized."""
        return self.store.exists(BASE_KEY)

    @cached_property
    def base(self) -> Base:
        """The backbone and base generator that all tasks share."""
        if not self.has_base:
            error = ConflictError(
                "The stack has no base yet. Run `dap train DIRECTORY` or `dap init` on it first."
            )
            error.add_note(f"The stack is {self.location}; --stack or $DAP_STACK selects another.")
            raise error
        try:
            return Base.open(self.store)
        except CorruptDataError as error:
            raise CorruptDataError(f"{error} Restore it: dap stack copy BACKUP STACK") from None

    @cached_property
    def router_cache(self) -> RouterCache:
        return RouterCache(self.base, self.get_label_index)

    @property
    def version(self) -> int:
        """The current version, read from the store on each access. It is 0 before the first task."""
        return self._find_latest_version(list_store=time.monotonic() > self._next_list_time)

    def list_version_numbers(self, after: int = 0) -> list[int]:
        """Return the versions above `after` that have a manifest file, in ascending order."""
        names = self.store.list_names("versions", Path(get_manifest_key(after)).name if after else "")
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"([0-9]{8})\.json", name)))

    def get_manifest(self, version: int) -> Manifest:
        is_known = self._latest and 1 <= version <= self._latest[0]
        if not is_known and not 1 <= version <= self.version:
            raise NotFoundError(f"There is no version {version}. The stack is at version {self.version}.")
        key = get_manifest_key(version)
        manifest = Manifest.from_stored(self.store.get(key), key)
        if (manifest.version, manifest.base) != (version, self.base.id):
            raise CorruptDataError(f"The stack's {key} belongs to another version or base. Restore it.")
        return manifest

    def get_state(self, version: int | None = None) -> StackState:
        """Return the tasks and settings of `version`, by default the current one."""
        version = self.version if version is None else version
        return self.get_manifest(version).state if version else StackState()

    def iter_manifests(self, before: int | None = None) -> Iterator[Manifest]:
        """Yield the readable manifests of the versions below `before`, newest first."""
        for version in range(self.version if before is None else min(self.version, before - 1), 0, -1):
            with suppress(UnavailableError):
                yield self.get_manifest(version)

    def load_task(self, name: str, reference: TaskReference) -> Task:
        digest = reference.checkpoint
        try:
            # Even for an open checkpoint, which reads its file lazily: this restores an S3 cache entry.
            path = self.store.get_blob_path(digest)
            checkpoint = self._checkpoints.get(digest)
            if checkpoint is None or not path.exists():
                checkpoint = self._checkpoints[digest] = Checkpoint(path, f"The stored task {name!r}")
        except OSError, InvalidInputError, CorruptDataError:
            raise CorruptDataError(
                f"The checkpoint of the task {name!r} is missing or damaged. Add its file again."
            ) from None
        return Task(checkpoint, digest, reference.relabelled)

    def get_label_index(self, state: StackState, candidate: Task | None = None) -> LabelIndex:
        """Load the tasks of `state`. The checkpoint of `candidate` is used from memory, stored or not."""
        return LabelIndex(
            Task(candidate.checkpoint, candidate.id, reference.relabelled)
            if candidate and candidate.id == reference.checkpoint
            else self.load_task(name, reference)
            for name, reference in state.tasks.items()
        )

    def add(
        self,
        checkpoint: Checkpoint | str | PathLike[str],
        *,
        replace: bool = False,
        drop_labels: bool = False,
        dry_run: bool = False,
        expect: int | None = None,
        engine: Engine | None = None,
    ) -> WriteResult:
        """Add a task and estimate its cost to the other tasks. Adding the same checkpoint again is a no-op.

        Args:
            checkpoint: A checkpoint, or the path of its file.
            replace: Replace the task of the same name. Its renames and retirements are kept.
            drop_labels: Allow a replacement that lacks some of the old task's labels.
            dry_run: Validate and estimate the cost, but write nothing.
            engine: An engine of this base for a task generator's smoke test, which saves loading one.
        """
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint.load(checkpoint)
        _ = self.version  # discards the cached base if the stack was recreated
        validate_checkpoint(checkpoint, self.base)
        if checkpoint.generator:  # otherwise none of its weights enters the backbone
            smoke_test_checkpoint(checkpoint, self.base, engine or create_engine(self.base, device="cpu"))
        data = checkpoint.data
        task = Task(checkpoint, compute_digest(data))

        def edit(state: StackState) -> _Change:
            old_reference, replacement = state.tasks.get(task.name), Replacement({}, [])
            if old_reference and old_reference.checkpoint == task.id:
                replacement = Replacement(old_reference.relabelled, [])
            elif old_reference:
                if not replace:
                    raise create_name_conflict_error(task.name)
                replacement = self.plan_replacement(old_reference, checkpoint, drop_labels=drop_labels)
            if not dry_run:  # even if it exists: this repairs a corrupt copy and restarts gc's grace period
                self.store.put_blob(data)
            reference = TaskReference(checkpoint=task.id, relabelled=replacement.label_changes)
            return _Change(
                state.with_tasks(state.tasks | {task.name: reference}),
                f"{'replace' if old_reference and replace else 'add'} {task.name}",
                replacement.dropped_labels,
                {task.id: lambda: data},
            )

        return self._write(edit, expect, dry_run=dry_run, new_task=task)

    def plan_replacement(
        self, old_reference: TaskReference, checkpoint: Checkpoint, *, drop_labels: bool
    ) -> Replacement:
        name, current_labels = checkpoint.info.name, []
        with suppress(CorruptDataError) if drop_labels else nullcontext():  # a lost task can be replaced
            current_labels = self.load_task(name, old_reference).labels
        return plan_replacement(
            name, current_labels, old_reference.relabelled, checkpoint.info.labels, drop_labels=drop_labels
        )

    def remove(self, name: str, *, expect: int | None = None) -> WriteResult:
        """Remove the task `name`. Its checkpoint stays stored, so a rollback restores it."""
        name = require_name(name)

        def edit(state: StackState) -> _Change:
            state.get_task(name)
            tasks = {other: reference for other, reference in state.tasks.items() if other != name}
            return _Change(state.with_tasks(tasks), f"remove {name}")

        return self._write(edit, expect)

    def rollback(self, version: int, *, expect: int | None = None) -> WriteResult:
        """Write a new version with the state of `version`. This works even if the current one is corrupt."""
        target_state, _ = self.get_state(version), self.base

        def edit(state: StackState) -> _Change:
            current_digests, new_blobs = {task.checkpoint for task in state.tasks.values()}, {}
            for name, reference in target_state.tasks.items():
                if (digest := reference.checkpoint) not in current_digests:
                    if not self.store.touch(get_blob_key(digest)):  # restarts gc's grace period
                        raise ConflictError(
                            f"Version {version} cannot be restored: the task {name!r} is no longer stored."
                        )
                    data, copy_path = self.store.get_cached_blob(digest), Path(copy_directory, digest)
                    with suppress(OSError):  # a full temporary directory must not prevent a rollback
                        copy_path.write_bytes(data)
                        new_blobs[digest] = copy_path.read_bytes
            return _Change(target_state, f"roll back to version {version}", new_blobs=new_blobs)

        with tempfile.TemporaryDirectory(prefix="dap-rollback-") as copy_directory:
            return self._write(edit, expect, allow_corrupt_state=True)

    def rename_label(self, label: str, to: str, *, expect: int | None = None) -> WriteResult:
        """Rename `label` in every task. If the label `to` exists, the two are merged."""
        return self._change_label(require_name(label), require_name(to), expect)

    def retire_label(self, label: str, *, expect: int | None = None) -> WriteResult:
        """Stop predicting `label` in every task."""
        return self._change_label(require_name(label), None, expect)

    def set_unknown_rate(self, rate: float, *, expect: int | None = None) -> WriteResult:
        """Set the maximum fraction of in-distribution images that `unknown` flags. 0 disables it."""
        if not 0 <= rate <= MAX_UNKNOWN_RATE:
            raise InvalidInputError(f"The unknown rate is {rate}, but must be from 0 to {MAX_UNKNOWN_RATE}.")
        description = f"set the unknown rate to {rate}"
        return self._write(
            lambda state: _Change(StackState(tasks=state.tasks, unknown_rate=rate), description), expect
        )

    def _change_label(self, label: str, new_name: str | None, expect: int | None) -> WriteResult:
        def edit(state: StackState) -> _Change:
            affected_tasks = [task for task in self.get_label_index(state).tasks if label in task.labels]
            if not affected_tasks:
                raise NotFoundError(f"No task has the label {label!r}.")
            references = dict(state.tasks)
            for task in affected_tasks:
                if new_name is None and set(task.labels) == {label}:
                    raise ConflictError(
                        f"{label!r} is the last label of {task.name!r}. Remove the task instead."
                    )
                changes = compose_label_changes(task.checkpoint.info.labels, task.relabelled, label, new_name)
                references[task.name] = TaskReference(checkpoint=task.id, relabelled=changes)
            description = f"rename {label} to {new_name}" if new_name else f"retire {label}"
            return _Change(state.with_tasks(references), description)

        return self._write(edit, expect)

    def _find_latest_version(self, *, list_store: bool) -> int:
        """Probe for the versions after the last one seen. Only `list_store` finds those beyond a gap."""
        seen_version, seen_time = self._latest or (None, None)
        if seen_version is not None and self._get_version_time(seen_version) != seen_time:
            for attribute in ("base", "router_cache"):  # the stack was deleted, recreated or restored
                vars(self).pop(attribute, None)
            seen_version, self.last_written_version = None, 0
            self.generation += 1
        version = seen_version or 0
        if list_store or seen_version is None:
            version = max(self.list_version_numbers(after=version), default=version)
            self._next_list_time = time.monotonic() + LIST_INTERVAL_SECONDS
        while self.store.exists(get_manifest_key(version + 1)):
            version += 1
        if version != seen_version:
            self._latest = version, self._get_version_time(version)
        return version

    def _get_version_time(self, version: int) -> float | None:
        return self.store.get_modified_time(get_manifest_key(version) if version else BASE_KEY)

    def _write(
        self,
        edit: Callable[[StackState], _Change],
        expect: int | None,
        *,
        dry_run: bool = False,
        new_task: Task | None = None,
        allow_corrupt_state: bool = False,
    ) -> WriteResult:
        """Apply `edit` to the current state and commit the next version. Retry if another writer takes it."""
        while True:
            version, old_state = self._find_latest_version(list_store=True), None
            if expect is not None and expect != version:
                raise ConflictError(
                    f"The stack is at version {version}, not the expected {expect}. Review its changes first."
                )
            with suppress(UnavailableError) if allow_corrupt_state else nullcontext():
                old_state = self.get_state(version)
            change = edit(old_state or StackState())
            should_commit = change.state != old_state and not dry_run
            label_index, cost = self.get_label_index(change.state, new_task), None
            if change.state.tasks and (should_commit or new_task):
                router = self.router_cache.build(change.state, label_index, old_state, save=should_commit)
                cost = estimate_cost(label_index, router, new_task.name) if new_task else None
            if not should_commit or self._commit(version + 1, change):
                self._last_label_index = label_index
                return WriteResult(
                    version=version + should_commit,
                    changed=should_commit,
                    change=change.description,
                    cost=cost,
                    dropped_labels=change.dropped_labels,
                )

    def _commit(self, version: int, change: _Change) -> bool:
        """Write the manifest of `version`. Return False if another writer has written it."""
        key = get_manifest_key(version)
        data = Manifest(
            format=Manifest.FORMAT,
            version=version,
            base=self.base.id,
            created=datetime.now(UTC),
            change=change.description,
            state=change.state,
        ).to_stored()
        Manifest.from_stored(data, key)  # a manifest is permanent, so one that cannot be read is not written
        if not self.store.put(key, data, replace=False):
            return False
        self.last_written_version = version
        with suppress(DapError, OSError):  # the write is committed, so it must not be reported as failed
            for digest, read_blob in change.new_blobs.items():
                self.store.restore_blob(digest, read_blob)
            self._evict_old_router(version)
        return True

    def _evict_old_router(self, version: int) -> None:
        versions = range(max(version - CACHED_VERSION_COUNT, 0), self.version + 1)
        oldest_state, *recent_states = map(self.get_state, versions)
        if oldest_state not in recent_states:
            self.router_cache.evict(oldest_state)


def create_name_conflict_error(name: str) -> ConflictError:
    return ConflictError(
        f"The stack already has a task named {name!r}. Train under another --name, or replace it "
        "(--replace, or ?replace=true over HTTP)."
    )
