"""File trees: a directory, an archive or an upload, as relative POSIX paths and their content."""

import fnmatch
import io
import os
import posixpath
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO

from dap_serve.errors import TooLargeError
from dap_serve.image_files import is_ignored_name, is_image, walk_directory
from dap_serve.images.signatures import SIGNATURE_LENGTH
from dap_serve.utils.text import escape_surrogates

MAX_MEMBER_BYTES = 512 * 2**20
MAX_EXPANSION_RATIO = 50  # applies past the first gigabyte; encoded images hardly compress
MAX_LISTED_PATHS = 5
DATA_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xml", ".parquet"})


def get_suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def normalize_member_path(name: str) -> str | None:
    """Return an untrusted name as a path inside the tree, or None for a hidden or system file."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return "/".join(parts) if parts and not any(map(is_ignored_name, parts)) else None


def check_expansion(name: str, expanded_bytes: int, stored_bytes: int) -> None:
    """Refuse a decompression bomb."""
    if expanded_bytes > 2**30 + MAX_EXPANSION_RATIO * stored_bytes:
        raise TooLargeError(
            f"{name} unpacks to more than the limit of {MAX_EXPANSION_RATIO} times its size. "
            "Unpack it, and pass the directory."
        )


def describe_skipped(paths: Sequence[str], reason: str) -> list[str]:
    """Return one sentence for each path, or one in all for many. `reason` is a singular predicate."""
    if len(paths) <= MAX_LISTED_PATHS:
        return [escape_surrogates(f"{path} {reason}.") for path in paths]
    listed_paths = ", ".join(paths[:MAX_LISTED_PATHS])
    return [escape_surrogates(f"Each of {len(paths):,} files {reason}: {listed_paths}, …")]


class FileTree(ABC):
    """The files of one source. `exclude` holds globs for a path, a path prefix or a single name."""

    def __init__(self, name: str, exclude: Sequence[str] = ()) -> None:
        self.name = name
        self.skipped: list[str] = []
        self._exclude_patterns = [
            re.compile(f"{re.escape(pattern)}\\Z|{fnmatch.translate(pattern)}")
            for pattern in (pattern.replace("\\", "/").strip("/") for pattern in exclude)
        ]

    @abstractmethod
    def _list_paths(self) -> Iterable[str]: ...

    @abstractmethod
    def get_size(self, path: str) -> int: ...

    @abstractmethod
    def open(self, path: str) -> IO[bytes]:
        """Return a seekable binary file."""

    @abstractmethod
    def read_content(self, path: str) -> Path | bytes: ...

    @cached_property
    def paths(self) -> dict[str, None]:
        """The paths that are not excluded, as a sorted set."""
        all_paths = sorted(self._list_paths())
        paths = dict.fromkeys(path for path in all_paths if not self._is_excluded(path))
        self.skipped += describe_skipped([p for p in all_paths if p not in paths], "matches --exclude")
        return paths

    def find_file(self, path: str) -> str | None:
        """Return the normalized `path` if the tree has that file."""
        path = posixpath.normpath(path)
        return path if path in self.paths else None

    def is_image(self, path: str) -> bool:
        opener = partial(self._open_header, path)
        return get_suffix(path) not in DATA_SUFFIXES and is_image(PurePosixPath(path), opener)

    def _open_header(self, path: str) -> IO[bytes]:
        """Open at least the file's signature, without loading a large member."""
        return self.open(path)

    def _is_excluded(self, path: str) -> bool:
        if not self._exclude_patterns:
            return False
        parts = path.split("/")
        candidates = parts + ["/".join(parts[:length]) for length in range(2, len(parts) + 1)]
        return any(pattern.match(text) for pattern in self._exclude_patterns for text in candidates)

    def _check_member_size(self, path: str) -> None:
        if self.get_size(path) > MAX_MEMBER_BYTES:
            raise TooLargeError(f"{path} exceeds the limit of {MAX_MEMBER_BYTES >> 20} MB for one file.")


class DirectoryTree(FileTree):
    """A local directory, which is listed on first use."""

    def __init__(self, root: Path, exclude: Sequence[str] = ()) -> None:
        super().__init__(str(root), exclude)
        self.root = root.absolute()

    def _list_paths(self) -> Iterable[str]:
        prefix_length = len(str(self.root / "x")) - 1
        return (str(path)[prefix_length:].replace(os.sep, "/") for path in walk_directory(self.root))

    def get_size(self, path: str) -> int:
        return (self.root / path).stat().st_size

    def open(self, path: str) -> IO[bytes]:
        return (self.root / path).open("rb")

    def read_content(self, path: str) -> Path:
        return self.root / path


class LabelFileDirectory(DirectoryTree):
    """The directory of a label file that the user named. Only such a file may refer to paths outside it."""

    def find_file(self, path: str) -> str | None:
        full_path = os.path.join(self.root, path)  # noqa: PTH118 (pathlib is 3 times slower for each row)
        if not os.path.isfile(full_path):  # noqa: PTH113
            return None
        if ".." in path:
            full_path = os.path.realpath(full_path)  # `..` may follow a symbolic link
        path = os.path.normpath(full_path).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")
        return None if self._is_excluded(path) else path


class RangeReader:
    """Thread-safe reads of byte ranges. It owns `file`, and closes it when it is garbage-collected."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._lock = file, threading.Lock()
        weakref.finalize(self, file.close)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self.file.seek(offset)
            return self.file.read(size)


class RangeTree(FileTree):
    """Files that are (offset, size) ranges of one file: an uncompressed tar, or a stored form."""

    def __init__(
        self, name: str, reader: RangeReader, ranges: dict[str, tuple[int, int]], exclude: Sequence[str] = ()
    ) -> None:
        super().__init__(name, exclude)
        self._reader, self._ranges = reader, ranges

    def _list_paths(self) -> Iterable[str]:
        return self._ranges

    def get_size(self, path: str) -> int:
        return self._ranges[path][1]

    def open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self.read_content(path))

    def _open_header(self, path: str) -> IO[bytes]:
        offset, size = self._ranges[path]
        return io.BytesIO(self._reader.read(offset, min(size, SIGNATURE_LENGTH)))

    def read_content(self, path: str) -> bytes:
        self._check_member_size(path)
        return self._reader.read(*self._ranges[path])
