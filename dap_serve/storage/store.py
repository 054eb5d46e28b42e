"""The key-value interface of a stack's storage.

Error messages name the key but never the store's location, because the service returns them to clients.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from dap_serve.errors import CorruptDataError, InvalidInputError, UnavailableError
from dap_serve.utils.atomic_write import create_staging_name
from dap_serve.utils.imports import require_extra


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def get_blob_key(digest: str) -> str:
    return f"blobs/{digest}"


class Store(ABC):
    """Files by key, such as `versions/00000001.json`. A blob is a file whose name is its SHA-256 digest.

    Every method raises UnavailableError if the store fails.
    """

    is_remote: bool  # if so, looking up the version is too slow to do on every request

    @abstractmethod
    def get_modified_time(self, key: str) -> float | None:
        """Return the Unix time of the last write to `key`, or None if it does not exist."""

    @abstractmethod
    def list_names(self, directory: str, start_after: str = "") -> list[str]:
        """Return the names of the files directly in `directory` that sort after `start_after`, unordered."""

    @abstractmethod
    def get(self, key: str) -> bytes:
        """Return the content of `key`. Raise CorruptDataError if it does not exist."""

    @abstractmethod
    def put(self, key: str, data: bytes, *, replace: bool, durable: bool = True) -> bool:
        """Write atomically. Return False if `key` exists and `replace` is False."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete `key` if it exists."""

    @abstractmethod
    def get_blob_path(self, digest: str) -> Path:
        """Return a local file with the blob's content, for partial reads."""

    def exists(self, key: str) -> bool:
        return self.get_modified_time(key) is not None

    def touch(self, key: str) -> bool:
        """Set the modification time of `key` to now. Return False if it does not exist."""
        return self.exists(key) and self.put(key, self.get(key), replace=True)

    def check_writable(self) -> None:
        """Raise UnavailableError unless create-only writes work, on which concurrent writers depend."""
        key = create_staging_name()
        self.put(key, b"first", replace=False)
        try:
            if self.put(key, b"second", replace=False) or self.get(key) != b"first":
                raise UnavailableError(
                    "This store overwrites on a create-only write, so writers could lose tasks. "
                    "Use one that honours If-None-Match."
                )
        finally:
            self.delete(key)

    def put_blob(self, data: bytes) -> str:
        """Store `data`, overwriting a possibly corrupt copy, and return its digest."""
        digest = compute_digest(data)
        self.put(get_blob_key(digest), data, replace=True)
        return digest

    def restore_blob(self, digest: str, read_data: Callable[[], bytes]) -> None:
        """Store a blob again if it is missing. A writer calls this after the record that references it.

        gc deletes a blob and then reads the records; a writer stores its record and then checks its blobs.
        Whichever finishes last sees the other's action and restores the blob.
        """
        if not self.exists(get_blob_key(digest)):
            self.put_blob(read_data())

    def get_blob(self, digest: str) -> bytes:
        """Read a blob from the store itself. Raise CorruptDataError if it does not match `digest`."""
        data = self.get(get_blob_key(digest))
        if compute_digest(data) != digest:
            raise CorruptDataError(
                f"The stack's {get_blob_key(digest)} is damaged. Restore it: dap stack copy BACKUP STACK"
            )
        return data

    def get_cached_blob(self, digest: str) -> bytes:
        """Like `get_blob`, but a remote store may read its local cache."""
        return self.get_blob(digest)


def open_store(location: str) -> Store:
    """Return the store at `location`, a directory or an s3:// URL."""
    if location.startswith("s3://"):
        with require_extra("s3"):
            from dap_serve.storage.s3 import S3Store
        return S3Store(location)
    if "://" in location:
        raise InvalidInputError(
            f"The stack {location} is neither a directory nor an s3:// URL. For a service, use --server."
        )
    from dap_serve.storage.local import LocalStore  # it imports this module

    return LocalStore(Path(make_absolute(location)))


def make_absolute(location: str) -> str:
    """Return `location` in a form that does not depend on the working directory."""
    return location if "://" in location else str(Path(location).expanduser().absolute())
