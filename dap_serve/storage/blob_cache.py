"""A bounded disk cache of a remote store's blobs, shared by all processes of a user."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from dap_serve.errors import InvalidInputError, UnavailableError
from dap_serve.storage.store import compute_digest
from dap_serve.utils.atomic_write import write_atomically

DEFAULT_CACHE_GB = 10
IN_USE_SECONDS = 600  # a blob accessed this recently is not evicted, since its reader may reopen the path


class BlobCache:
    """Evicts the least recently used blobs above $DAP_CACHE_GB. `fetch` downloads a blob by digest."""

    def __init__(self, fetch: Callable[[str], bytes]) -> None:
        self.directory = user_cache_path("dap-serve") / "blobs"
        self._fetch, self._max_bytes = fetch, _get_max_bytes()
        self._verified: dict[str, tuple[int, int]] = {}  # digest → size and mtime when it was last hashed

    def read(self, digest: str) -> bytes:
        """Return the blob's content, even if the cache cannot be written."""
        data = self._read_verified(digest)
        if data is None:
            data = self._fetch(digest)
            with suppress(OSError):
                self._write(digest, data)
        return data

    def get_path(self, digest: str) -> Path:
        """Return the path of an intact copy. A file is hashed again only if it has changed."""
        with suppress(OSError):
            if self._record_access(digest) == self._verified.get(digest):
                return self.directory / digest
        if self._read_verified(digest) is None:
            try:
                self._write(digest, self._fetch(digest))
            except OSError as error:
                raise UnavailableError(
                    f"The blob cache cannot be written: {error.strerror}. "
                    "Free disk space, or set XDG_CACHE_HOME to another directory."
                ) from None
        return self.directory / digest

    def _read_verified(self, digest: str) -> bytes | None:
        with suppress(OSError):
            signature, data = self._record_access(digest), (self.directory / digest).read_bytes()
            if compute_digest(data) == digest:
                self._verified[digest] = signature
                return data
        return None

    def _record_access(self, digest: str) -> tuple[int, int]:
        """Set the access time, which noatime mounts do not, and return the size and modification time."""
        status = (self.directory / digest).stat()
        with suppress(OSError):  # a read-only cache is still usable
            os.utime(self.directory / digest, ns=(time.time_ns(), status.st_mtime_ns))
        return status.st_size, status.st_mtime_ns

    def _write(self, digest: str, data: bytes) -> None:
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._evict(self._max_bytes - len(data))
        try:
            write_atomically(self.directory / digest, data, replace=True, durable=False)
        except OSError:  # the disk may be smaller than the bound
            self._evict(0)
            write_atomically(self.directory / digest, data, replace=True, durable=False)
        self._verified[digest] = self._record_access(digest)

    def _evict(self, target_bytes: int) -> None:
        statuses = {}
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # another process evicted it
                statuses[path] = path.stat()
        total_bytes = sum(status.st_size for status in statuses.values())
        for path, status in sorted(statuses.items(), key=lambda item: item[1].st_atime):
            if total_bytes <= target_bytes or status.st_atime > time.time() - IN_USE_SECONDS:
                break
            path.unlink(missing_ok=True)
            total_bytes -= status.st_size


def _get_max_bytes() -> int:
    text = os.environ.get("DAP_CACHE_GB") or str(DEFAULT_CACHE_GB)
    with suppress(ValueError, OverflowError):
        if (max_bytes := int(float(text) * 2**30)) >= 0:
            return max_bytes
    raise InvalidInputError(f"DAP_CACHE_GB is {text!r}, but must be a number of 0 or more.")
