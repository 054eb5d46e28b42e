"""Reads a file from `torch.save`, without torch and without executing anything in it."""

import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MAX_PICKLE_BYTES = 4 * 2**20
MAX_TUPLES = 1000  # a tensor takes four
_DTYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "LongStorage": "<i8"}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_OPCODES = _TUPLES | {
    *("PROTO", "STOP", "MARK", "GLOBAL", "REDUCE", "BINPERSID"),
    *("BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"),
    *("NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE"),
    *("EMPTY_TUPLE", "EMPTY_LIST", "APPEND", "APPENDS", "EMPTY_DICT", "SETITEM", "SETITEMS"),
}


class UnreadableFileError(ValueError):
    """The file is not plain tensors and metadata."""


@dataclass(frozen=True)
class StoredTensor:
    """The location and shape of a tensor in the file."""

    dtype: str
    member: str
    offset: int
    shape: tuple[int, ...]


class TorchFile:
    """`content` is the saved object, with a `StoredTensor` for each tensor; `read` returns its values."""

    def __init__(self, source: bytes | Path) -> None:
        self.source = source
        with self._open_archive() as archive:
            self._root = archive.namelist()[0].partition("/")[0]
            if archive.getinfo(f"{self._root}/data.pkl").file_size > MAX_PICKLE_BYTES:
                raise UnreadableFileError("its metadata is too large")
            data = archive.read(f"{self._root}/data.pkl")
            _validate_pickle(data)
            self.content: Any = _Unpickler(io.BytesIO(data)).load()

    def read(self, *tensors: StoredTensor) -> list[np.ndarray]:
        with self._open_archive() as archive:
            return [self._read_tensor(archive, tensor) for tensor in tensors]

    def _read_tensor(self, archive: zipfile.ZipFile, tensor: StoredTensor) -> np.ndarray:
        count, item_size = math.prod(tensor.shape), np.dtype(tensor.dtype).itemsize
        with archive.open(f"{self._root}/data/{tensor.member}") as member:
            data = member.read((tensor.offset + count) * item_size)
        return np.frombuffer(data, tensor.dtype, count, tensor.offset * item_size).reshape(tensor.shape)

    @contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        with io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                        raise UnreadableFileError("it is a compressed archive")
                    yield archive
            except UnreadableFileError:
                raise
            except Exception as error:  # zipfile and pickle raise many types on a damaged file
                raise UnreadableFileError("it is a truncated or damaged .pt file") from error


def _validate_pickle(data: bytes) -> None:
    """Reject pickles that would exhaust the unpickler: a huge memo, or tuples too deep or wide to hash."""
    tuple_count, stored_tuples, top_is_tuple = 0, set(), False
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode.name not in _OPCODES:
            raise UnreadableFileError("it holds more than plain tensors and metadata")
        if opcode.name.endswith("PUT"):
            if top_is_tuple:
                stored_tuples.add(argument)
        elif opcode.name != "PROTO":
            top_is_tuple = opcode.name in _TUPLES
            tuple_count += top_is_tuple
        if (
            tuple_count > MAX_TUPLES
            or (opcode.name.endswith("PUT") and int(argument or 0) > count)
            or (opcode.name.endswith("GET") and argument in stored_tuples)
        ):
            raise UnreadableFileError("its metadata is nested too deeply")


def _rebuild_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: object) -> StoredTensor:
    _, dtype, member, *_ = storage
    is_valid = dtype in _DTYPES.values() and type(member) is str and len(shape) <= 4
    if not (is_valid and all(type(n) is int and 0 <= n < 2**40 for n in (offset, *shape))):
        raise UnreadableFileError("it holds a malformed tensor")
    expected_strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if 0 not in shape and any(
        n > 1 and a != b for n, a, b in zip(shape, strides, expected_strides, strict=True)
    ):
        raise UnreadableFileError("it holds a tensor that is not contiguous")
    return StoredTensor(dtype, member, offset, tuple(shape))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _rebuild_tensor
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: {}  # noqa: PIE807  (no argument, so nothing is hashed)
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise UnreadableFileError(f"it names {f'{module}.{name}'[:80]!r}, which is not a plain tensor")

    def persistent_load(self, pid: Any) -> Any:
        return list(pid)  # unhashable, like everything else that a pickle can share
