"""A store in a local directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dap_serve.errors import CorruptDataError, UnavailableError
from dap_serve.storage.store import Store, get_blob_key
from dap_serve.utils.atomic_write import write_atomically


class LocalStore(Store):
    """Create-only writes need a file system with hard links."""

    is_remote = False

    def __init__(self, root: Path) -> None:
        self.root = root

    def get_modified_time(self, key: str) -> float | None:
        with _translate_errors(key, "read"), suppress(FileNotFoundError):
            return (self.root / key).stat().st_mtime
        return None

    def list_names(self, directory: str, start_after: str = "") -> list[str]:
        with _translate_errors(directory or "directory", "listed"), suppress(FileNotFoundError):
            entries = os.scandir(self.root / directory)
            return [entry.name for entry in entries if entry.name > start_after and not entry.is_dir()]
        return []

    def get(self, key: str) -> bytes:
        with _translate_errors(key, "read"):
            return (self.root / key).read_bytes()

    def put(self, key: str, data: bytes, *, replace: bool, durable: bool = True) -> bool:
        with _translate_errors(key, "written"):
            path = self.root / key
            return write_atomically(path, data, replace=replace, durable=durable, require_hard_link=True)

    def delete(self, key: str) -> None:
        with _translate_errors(key, "deleted"):
            (self.root / key).unlink(missing_ok=True)

    def touch(self, key: str) -> bool:
        with suppress(OSError):  # utime fails on another user's file, which can still be rewritten
            os.utime(self.root / key)
            return True
        return super().touch(key)

    def get_blob_path(self, digest: str) -> Path:
        return self.root / get_blob_key(digest)


@contextmanager
def _translate_errors(key: str, participle: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error_type = CorruptDataError if isinstance(error, FileNotFoundError) else UnavailableError
        raise error_type(f"The stack's {key} cannot be {participle}: {error.strerror}.") from None
