"""Copying, verifying and garbage-collecting a stack. Each is safe while the stack is served and written."""

import logging
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from pydantic_core import from_json

from dap_serve.errors import ConflictError, CorruptDataError, DapError, InvalidInputError, UnavailableError
from dap_serve.formats.base import BASE_KEY, Base
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.manifest import Manifest, get_manifest_key
from dap_serve.formats.record import DIGEST_PATTERN
from dap_serve.inference.classifier import Classifier
from dap_serve.stack.router_cache import get_cache_keys
from dap_serve.stack.stack import CACHED_VERSION_COUNT, Stack
from dap_serve.stack.validation import validate_checkpoint
from dap_serve.storage.store import Store, compute_digest, get_blob_key
from dap_serve.utils.atomic_write import is_staging_name
from dap_serve.utils.progress import Progress, ignore_progress, track_progress

GRACE_HOURS = 24.0
MIN_STAGING_GRACE_HOURS = 0.25  # a younger staging file may belong to a write in progress
JOB_RETENTION_HOURS = 30 * 24

logger = logging.getLogger(__name__)


def copy_stack(source: Stack, target: Stack, progress: Progress = ignore_progress) -> int:
    """Copy `source` with its history to `target`, and return the version that `target` is then at.

    `target` is empty or shares its history with `source`. Its missing and corrupt files are restored, even
    if it is ahead of `source`. A corrupt file in `source` is logged and skipped, unless the current version
    needs it.
    """
    base, source_version = source.base, source.version
    target_base_id, target_version = _find_base_id(target), target.version
    if target_base_id not in (None, base.id):
        raise ConflictError(
            f"{target.location} has the base {target_base_id[:8]}, not {base}. Use a new target."
        )
    diverged_error = ConflictError(f"{target.location} has versions of its own. Use a new target.")
    if not _share_history(source, target, min(source_version, target_version)):
        raise diverged_error
    target.store.check_writable()

    is_target_ahead = target_version > source_version
    digests, required_digests = _list_stored_blobs(source.store), set(base.list_blob_digests())
    if is_target_ahead:  # only repair it: its gc may have deleted the other blobs on purpose
        referenced_digests = set[str]()
        with suppress(UnavailableError):
            referenced_digests = _list_checkpoints(target, [target_version])
        digests &= _list_stored_blobs(target.store) | referenced_digests
    else:
        required_digests |= _list_checkpoints(source, [source_version])
    digests |= required_digests
    write_count = sum(
        _copy_blob(source.store, target.store, digest, is_required=digest in required_digests)
        for digest in track_progress(sorted(digests), progress, "Copying", len(digests))
    )
    if target_base_id and target.has_base and compute_digest(target.store.get(BASE_KEY)) != base.id:
        write_count += target.store.put(BASE_KEY, source.store.get(BASE_KEY), replace=True)
        logger.info("Repaired %s.", BASE_KEY)
    for key in (*base.list_record_keys(), *map(get_manifest_key, range(1, source_version + 1))):
        write_count += _copy_record(source.store, target.store, key)
    for digest in required_digests:
        target.store.restore_blob(digest, partial(source.store.get_blob, digest))
    if not _share_history(source, target, source_version) or (is_target_ahead and not write_count):
        raise diverged_error
    if not is_target_ahead and (state := target.get_state(source_version)).tasks:
        target.router_cache.get(state)  # stores it, so that replicas need not build it
    return max(source_version, target_version)


def verify_stack(stack: Stack, progress: Progress = ignore_progress) -> Iterator[str]:
    """Read every manifest and blob and load the current version. Yield a message for each error."""
    base, current_version, checkpoint_digests = stack.base, stack.version, set[str]()
    stored_digests = _list_stored_blobs(stack.store)
    for version in range(1, current_version + 1):
        try:
            digests = _list_checkpoints(stack, [version])
        except DapError as error:
            yield str(error)
        else:  # gc may have deleted the checkpoints of older versions
            checkpoint_digests |= digests if version == current_version else digests & stored_digests
    all_digests = sorted(set(base.list_blob_digests()) | checkpoint_digests)
    for digest in track_progress(all_digests, progress, "Verifying", len(all_digests)):
        try:
            data = stack.store.get_blob(digest)
            if digest in checkpoint_digests:
                validate_checkpoint(Checkpoint(data, f"The stack's {get_blob_key(digest)}"), base)
        except DapError as error:
            yield str(error)
    if load_error := Classifier(stack).load_error:
        yield load_error


def collect_garbage(
    stack: Stack, keep: int | None = None, grace_hours: float = GRACE_HOURS, *, dry_run: bool = False
) -> list[str]:
    """Delete the files that no kept version needs, and return their keys.

    Args:
        keep: How many of the newest versions stay available for a rollback. By default, all.
        grace_hours: A file that was written more recently than this is not deleted.
        dry_run: Only return the keys.
    """
    if (keep is not None and keep < 1) or not grace_hours >= 0:
        raise InvalidInputError(f"keep is {keep} and grace is {grace_hours}, but the minimums are 1 and 0.")
    start_time, store, version = time.time(), stack.store, stack.version
    needed_keys = _list_needed_keys(stack, range(max(version - (keep or version), 0) + 1, version + 1))
    retention_hours = {
        "blobs": grace_hours,
        "folds": grace_hours,
        "jobs": max(JOB_RETENTION_HOURS, grace_hours),
    }
    staging_hours = max(MIN_STAGING_GRACE_HOURS, grace_hours)

    def is_needed(key: str) -> bool:
        """Also read the versions and the compiled graphs that were stored since the last call."""
        nonlocal version
        new_versions = range(version + 1, stack.version + 1)
        digests = _list_checkpoints(stack, new_versions).union(stack.base.list_blob_digests())
        needed_keys.update(map(get_blob_key, digests))
        version += len(new_versions)
        return key in needed_keys

    deleted_keys = []
    for directory in ("", "versions", "compiled", *retention_hours):
        for name in sorted(store.list_names(directory)):
            key = f"{directory}/{name}".lstrip("/")
            hours = staging_hours if is_staging_name(name) else retention_hours.get(directory)
            if hours is None or key in needed_keys:
                continue
            # Read last, because a writer touches each blob that it is about to reference.
            if is_needed(key) or (store.get_modified_time(key) or start_time) >= start_time - 3600 * hours:
                continue
            if not dry_run:
                # See `Store.restore_blob`: a writer may reference the blob after the check above.
                backup = store.get(key) if re.fullmatch(get_blob_key(DIGEST_PATTERN), key) else None
                store.delete(key)
                if backup is not None and is_needed(key):
                    store.put(key, backup, replace=True)
                    continue
            deleted_keys.append(key)
    return deleted_keys


def _list_needed_keys(stack: Stack, kept_versions: range) -> set[str]:
    base = stack.base
    try:
        if kept_versions:  # while it does not load, workers serve an older version, which must survive
            Classifier(stack, version=kept_versions[-1], device="cpu")
    except DapError as error:
        raise UnavailableError(
            f"Nothing was deleted, because version {kept_versions[-1]} does not load. {error} "
            "Repair it or roll back first."
        ) from None
    try:
        digests = set(base.list_blob_digests()) | _list_checkpoints(stack, kept_versions)
    except UnavailableError as error:
        error.add_note("Nothing was deleted. --keep N skips the older versions.")
        raise
    cached_states = map(stack.get_state, kept_versions[-CACHED_VERSION_COUNT:])
    return {*map(get_blob_key, digests), *(key for state in cached_states for key in get_cache_keys(state))}


def _find_base_id(stack: Stack) -> str | None:
    """Return the id of the stack's base, or None if it has no intact manifest and no intact base.json.

    A manifest takes precedence, because a damaged base.json can still be valid, and then has another id.
    """
    for key in map(get_manifest_key, reversed(stack.list_version_numbers())):
        with suppress(CorruptDataError):
            return Manifest.from_stored(stack.store.get(key), key).base
    return Base.open(stack.store).id if _read_record(stack.store, BASE_KEY) else None


def _share_history(source: Stack, target: Stack, max_version: int) -> bool:
    """Compare the newest manifest up to `max_version` that is intact in both stacks."""
    for version in range(max_version, 0, -1):
        source_data, target_data = (
            _read_record(stack.store, get_manifest_key(version)) for stack in (source, target)
        )
        if source_data and target_data:
            return source_data == target_data
    return True


def _copy_blob(source: Store, target: Store, digest: str, *, is_required: bool) -> bool:
    """Copy a blob unless `target` has it intact. Return whether it was written."""
    if is_present := target.exists(get_blob_key(digest)):
        with suppress(CorruptDataError):
            target.get_blob(digest)
            return False
    try:
        data = source.get_blob(digest)
    except CorruptDataError:
        if is_required:
            raise
        logger.warning("Skipped %s, which is damaged in the source.", get_blob_key(digest))
        return False
    target.put_blob(data)
    if is_present:
        logger.info("Repaired %s.", get_blob_key(digest))
    return True


def _copy_record(source: Store, target: Store, key: str) -> bool:
    """Copy a JSON record unless `target` has it intact. Return whether it was written."""
    is_present = target.exists(key)  # before the read, so that a concurrent commit is never overwritten
    if is_present and _read_record(target, key):
        return False
    if (data := _read_record(source, key)) is None:
        logger.warning("Skipped %s, which is missing or damaged in the source.", key)
        return False
    if is_present:
        logger.info("Repaired %s.", key)
    elif not target.put(key, data, replace=False) and target.get(key) != data:
        raise ConflictError(f"The target's {key} was written during the copy. Use a new target.")
    return not is_present or target.put(key, data, replace=True)


def _read_record(store: Store, key: str) -> bytes | None:
    """Return the content of `key`, or None if it is missing or is not JSON."""
    with suppress(CorruptDataError, ValueError):
        from_json(data := store.get(key))
        return data
    return None


def _list_stored_blobs(store: Store) -> set[str]:
    return {name for name in store.list_names("blobs") if re.fullmatch(DIGEST_PATTERN, name)}


def _list_checkpoints(stack: Stack, versions: Iterable[int]) -> set[str]:
    return {task.checkpoint for version in versions for task in stack.get_state(version).tasks.values()}
