"""Atomic and durable file writes."""

import errno
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

STAGING_SUFFIX = ".partial"
# What link(2) sets on FAT, exFAT, some SMB shares and FUSE mounts.
HARD_LINK_ERRNOS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)


def create_staging_name() -> str:
    return f".{uuid.uuid4().hex}{STAGING_SUFFIX}"


def is_staging_name(name: str) -> bool:
    return name.startswith(".") and name.endswith(STAGING_SUFFIX)


def write_atomically(
    path: Path, data: bytes, *, replace: bool, durable: bool = True, require_hard_link: bool = False
) -> bool:
    """Write `data` to `path` so that no reader sees part of it. Create missing parent directories.

    Args:
        replace: Whether to overwrite an existing file. If not, return False when `path` exists.
        durable: Flush to the storage device, so that the file survives a power failure.
        require_hard_link: Without hard links, a create-only write reserves `path` as an empty file first.
            Set this where no reader may see that file; the write then raises OSError.
    """
    _create_directory(path.parent)
    staging_path = path.with_name(create_staging_name())
    try:
        with staging_path.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                _sync_descriptor(file.fileno())
        if replace:
            staging_path.replace(path)
        else:
            _publish_exclusively(staging_path, path, require_hard_link)
    except FileExistsError:
        return False
    finally:
        staging_path.unlink(missing_ok=True)
    if durable:
        _sync_directory(path.parent)
    return True


def _publish_exclusively(staging_path: Path, path: Path, require_hard_link: bool) -> None:
    try:
        os.link(staging_path, path)
    except OSError as error:
        if error.errno not in HARD_LINK_ERRNOS:
            raise
        if require_hard_link:
            raise OSError(error.errno, "the file system does not support hard links") from None
        path.touch(exist_ok=False)
        staging_path.replace(path)


def _create_directory(directory: Path) -> None:
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync_directory(directory.parent)


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's volatile cache
        import fcntl

        with suppress(OSError):  # network file systems do not implement it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
