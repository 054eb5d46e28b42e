"""Zip and tar archives as file trees. Nothing is extracted, so no member's name becomes a local path."""

import io
import lzma
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from compression import zstd
from pathlib import Path
from typing import IO

from dap_serve.errors import InvalidInputError, TooLargeError
from dap_training.data.trees import (
    FileTree,
    RangeReader,
    RangeTree,
    check_expansion,
    describe_skipped,
    normalize_member_path,
)

MAX_MEMBER_COUNT = 200_000
TAR_SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
COPY_CHUNK_BYTES = 2**20
ZIP_ENCRYPTED_FLAG, ZIP_UTF8_FLAG = 0x1, 0x800
DECOMPRESSION_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def open_archive(path: Path, exclude: Sequence[str] = ()) -> FileTree | None:
    """Return the tree of a zip or a tar, which need not have a suffix, or None for any other file."""
    if path.name.lower().endswith(TAR_SUFFIXES) or _is_tar(path):
        return _open_tar(path, exclude)
    if path.suffix.lower() == ".zip" or zipfile.is_zipfile(path):
        return ZipTree(path, exclude)
    return None


def _check_member_count(path: Path, member_count: int) -> None:
    if member_count > MAX_MEMBER_COUNT:
        raise TooLargeError(
            f"{path.name} exceeds the limit of {MAX_MEMBER_COUNT:,} files. Unpack it, and pass the directory."
        )


class ZipTree(FileTree):
    def __init__(self, path: Path, exclude: Sequence[str] = ()) -> None:
        super().__init__(path.name, exclude)
        try:
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise InvalidInputError(
                f"{path.name} is not a complete zip file ({error}). Create or copy it again."
            ) from None
        entries = [entry for entry in self._archive.infolist() if not entry.filename.endswith(("/", "\\"))]
        _check_member_count(path, len(entries))
        check_expansion(path.name, sum(entry.file_size for entry in entries), path.stat().st_size)
        self._entries = {name: e for e in entries if (name := normalize_member_path(self._decode_name(e)))}
        for entry in self._entries.values():
            if entry.flag_bits & ZIP_ENCRYPTED_FLAG:
                raise InvalidInputError(f"{path.name} is protected by a password. Unpack it first.")
            # zipfile bounds the output of each read for these two methods only.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidInputError(
                    f"{path.name} is not compressed with deflate. Unpack it, or zip it again."
                )

    def _decode_name(self, entry: zipfile.ZipInfo) -> str:
        # zipfile replaces `filename`, but not `orig_filename`, with the Unicode Path field (0x7075).
        name = entry.filename
        if entry.flag_bits & ZIP_UTF8_FLAG or name.replace("\\", "/") != entry.orig_filename.replace(
            "\\", "/"
        ):
            return name
        try:  # macOS and Info-ZIP write UTF-8 names without the flag
            return name.encode("cp437").decode()
        except UnicodeError:
            directory = name.replace("\\", "/").rpartition("/")[0]
            if directory.isascii() or name.encode() in entry.extra:
                return name
        raise InvalidInputError(
            f"{self.name} does not declare the encoding of its names, so the directory {directory!r} may be "
            "misread. Unpack it on the system that created it, and pass the directory."
        )

    def _list_paths(self) -> Iterable[str]:
        return self._entries

    def get_size(self, path: str) -> int:
        return self._entries[path].file_size

    def open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self.read_content(path))

    def _open_header(self, path: str) -> IO[bytes]:
        return self._archive.open(self._entries[path])

    def read_content(self, path: str) -> bytes:
        self._check_member_size(path)
        try:
            with self._archive.open(self._entries[path]) as member:
                return member.read(self.get_size(path))
        except Exception as error:  # zipfile and zlib raise many types for a corrupt member
            raise InvalidInputError(f"{path} is corrupt in {self.name} ({error}).") from None


def _is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except DECOMPRESSION_ERRORS:
        return True  # a truncated compressed stream, which _open_tar reports


def _open_tar(path: Path, exclude: Sequence[str]) -> FileTree:
    ranges: dict[str, tuple[int, int]] = {}
    unsupported_paths = []
    try:
        reader = _decompress_tar(path)
        with tarfile.open(fileobj=reader.file, mode="r:", encoding="utf-8") as archive:
            for member_count, member in enumerate(archive, 1):
                _check_member_count(path, member_count)
                if member.isdir() or not (name := normalize_member_path(member.name)):
                    continue
                if member.isreg() and not member.issparse():
                    ranges[name] = member.offset_data, member.size
                elif member.islnk() and (target := normalize_member_path(member.linkname)) in ranges:
                    ranges[name] = ranges[target]
                else:
                    unsupported_paths.append(name)
            # tarfile stops silently at a truncated or corrupt header.
            if reader.read(archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("the end-of-archive block is missing")
    except DECOMPRESSION_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InvalidInputError(
            f"{path.name} cannot be read as a complete tar file ({cause}). Create or copy it again."
        ) from None
    tree = RangeTree(path.name, reader, ranges, exclude)
    tree.skipped += describe_skipped(unsupported_paths, "is a link or a special file")
    return tree


def _decompress_tar(path: Path) -> RangeReader:
    """Decompress once to a temporary file, since every backward seek would restart the decompressor."""
    with tarfile.open(path) as archive:
        if isinstance(archive.fileobj, io.BufferedReader):
            return RangeReader(path.open("rb"))
        reader, stored_bytes = RangeReader(tempfile.TemporaryFile()), path.stat().st_size  # noqa: SIM115
        archive.fileobj.seek(0)
        while chunk := archive.fileobj.read(COPY_CHUNK_BYTES):
            reader.file.write(chunk)
            check_expansion(path.name, reader.file.tell(), stored_bytes)
    reader.file.seek(0)
    return reader
