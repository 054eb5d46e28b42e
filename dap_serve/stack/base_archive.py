"""A base as one tar file, for transfer between a service and a trainer."""

import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from dap_serve.engines.engine import compute_queries, create_engine
from dap_serve.errors import ConflictError, DapError, InvalidInputError
from dap_serve.formats.base import BASE_KEY, Base, BaseInfo
from dap_serve.stack.stack import Stack
from dap_serve.storage.local import LocalStore
from dap_serve.storage.store import compute_digest, get_blob_key

MAX_BYTES = 6 * 2**30
MAX_MEMBER_COUNT = 100
MAX_RECORD_BYTES = CHUNK_BYTES = 2**20


def archive_base(base: Base) -> Iterator[bytes]:
    """Stream a tar file of the base's records and blobs. Members are named by their keys in the stack."""
    for key in base.list_record_keys():
        record = base.store.get(key)
        yield from _create_member(key, len(record), iter([record]))
    for digest in base.list_blob_digests():
        path = base.store.get_blob_path(digest)
        with path.open("rb") as file:
            yield from _create_member(
                get_blob_key(digest), path.stat().st_size, iter(partial(file.read, CHUNK_BYTES), b"")
            )
    yield bytes(2 * tarfile.BLOCKSIZE)


def install_base(stack: Stack, file: IO[bytes]) -> bool:
    """Give `stack` the archived base, after a test query. Return False if it has that base already."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            base = _extract_base(file, LocalStore(Path(directory)))
            if not stack.has_base:
                _smoke_test_base(base)
        except Exception as error:  # tarfile, NumPy and ONNX Runtime raise many types on a damaged file
            cause = error if isinstance(error, DapError) else "It is damaged."
            raise InvalidInputError(f"The body is not a base archive from GET /v1/base. {cause}") from None
        if not stack.has_base:
            for digest in base.list_blob_digests():
                stack.store.put_blob(base.store.get_blob(digest))
            for key in base.list_record_keys():  # base.json is the last
                is_created = stack.store.put(key, base.store.get(key), replace=False)
            if is_created:
                return True
    if stack.base.id != base.id:
        raise ConflictError(f"The stack has the base {stack.base}, which is permanent. Use a new stack.")
    return False


def _create_member(name: str, size: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    member = tarfile.TarInfo(name)
    member.size = size
    yield member.tobuf()
    yield from chunks
    yield bytes(-size % tarfile.BLOCKSIZE)


def _extract_base(file: IO[bytes], store: LocalStore) -> Base:
    """Store each blob under its own digest, so that no member name becomes a path."""
    records = {}
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for count, member in enumerate(archive):
            content = (
                archive.extractfile(member) if member.type == tarfile.REGTYPE and not member.sparse else None
            )
            if content is None or count >= MAX_MEMBER_COUNT:
                raise InvalidInputError(f"It must hold at most {MAX_MEMBER_COUNT} regular files.")
            if member.name.endswith(".json"):
                records[member.name] = content.read(MAX_RECORD_BYTES)
            else:
                data = content.read()
                store.put(get_blob_key(compute_digest(data)), data, replace=True, durable=False)
    base = Base(compute_digest(records[BASE_KEY]), BaseInfo.from_stored(records[BASE_KEY], BASE_KEY), store)
    for key in records.keys() & {BASE_KEY, base.compiled_key}:
        store.put(key, records[key], replace=True, durable=False)
    return base


def _smoke_test_base(base: Base) -> None:
    for key in map(get_blob_key, base.list_blob_digests()):
        if not base.store.exists(key):
            raise InvalidInputError(f"Its {key} is missing or damaged.")
    architecture = base.architecture
    pixels = np.zeros((1, architecture.size, architecture.size, 3), np.uint8)
    shape = compute_queries(create_engine(base, device="cpu"), pixels, base.generator).shape
    if shape != (1, architecture.query_width):
        raise InvalidInputError(
            f"Its query has shape {shape}; base.json requires (1, {architecture.query_width})."
        )
