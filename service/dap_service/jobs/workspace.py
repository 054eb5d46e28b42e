"""Temporary directories of the jobs on this machine."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dap_serve.errors import OverloadedError, UnavailableError

MAX_WORKSPACES = 16  # jobs that are uploading, queued or running, over all workers of one stack


class JobWorkspace:
    """The directory of one job under `root`. The worker holds a file lock on it until `delete`.

    Raises OverloadedError if `root` already has MAX_WORKSPACES locked directories.
    """

    def __init__(self, root: Path) -> None:
        with translate_disk_errors(), _lock_root(root):
            if _delete_stale_directories(root) >= MAX_WORKSPACES:
                raise OverloadedError(f"The service has its limit of {MAX_WORKSPACES} jobs. Try again later.")
            self.directory = Path(tempfile.mkdtemp(prefix="job-", dir=root))
            self._lock = FileLock(self.directory / "lock", thread_local=False)
            self._lock.acquire()

    def delete(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        self._lock.release()


def delete_stale_workspaces(root: Path) -> None:
    """Delete the directories of workers that crashed."""
    if root.is_dir():
        with _lock_root(root):
            _delete_stale_directories(root)


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Raise UnavailableError for an OSError in a workspace, such as a full disk."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"The service cannot write the job to its cache directory: {error.strerror}. "
            "Free disk space there, or set XDG_CACHE_HOME to another directory."
        ) from None


def _lock_root(root: Path) -> FileLock:
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    return FileLock(root / "root.lock")


def _delete_stale_directories(root: Path) -> int:
    """Delete the unlocked directories, and return the number of locked ones."""
    locked_count = 0
    for directory in root.glob("job-*"):
        try:
            with FileLock(directory / "lock", timeout=0):
                shutil.rmtree(directory, ignore_errors=True)
        except Timeout:
            locked_count += 1
        except FileNotFoundError:  # its worker deleted it meanwhile
            continue
    return locked_count
