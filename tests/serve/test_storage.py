import errno
import fcntl
import os
import sys

import pytest

from dap_serve.errors import ConflictError, InvalidInputError, UnavailableError
from dap_serve.storage.blob_cache import BlobCache
from dap_serve.storage.local import LocalStore
from dap_serve.storage.store import compute_digest
from dap_serve.utils.atomic_write import write_atomically

BLOBS = {compute_digest(data): data for data in (bytes([index]) * 1000 for index in range(4))}


@pytest.fixture
def without_hard_links(monkeypatch):
    def refuse_link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse_link)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache whose capacity is two of `BLOBS`."""
    monkeypatch.setenv("DAP_CACHE_GB", str(2500 / 2**30))
    blob_cache = BlobCache(BLOBS.__getitem__)
    blob_cache.directory = tmp_path / "cache"
    return blob_cache


def test_checkpoint_saves_without_hard_links(checkpoints, without_hard_links, tmp_path):
    checkpoints["low"].save(path := tmp_path / "task1.pt")
    with pytest.raises(ConflictError):
        checkpoints["mid"].save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [checkpoints["low"].data]


def test_local_store_requires_hard_links(without_hard_links, tmp_path):
    with pytest.raises(UnavailableError, match="hard links"):
        LocalStore(tmp_path).check_writable()


def test_durable_write_uses_full_fsync_on_macos(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda descriptor, _: synced_inodes.append(os.fstat(descriptor).st_ino)
    )
    write_atomically(tmp_path / "file", b"data", replace=False)
    assert synced_inodes == [(tmp_path / "file").stat().st_ino, tmp_path.stat().st_ino]


def test_blob_cache_evicts_least_recently_used(cache):
    first, second, third, fourth = BLOBS
    for digest in (first, second):
        os.utime(cache.get_path(digest), (0, 0))
    cache.get_path(first)
    cache.get_path(third)
    assert {path.name for path in cache.directory.iterdir()} == {first, third}
    cache.get_path(fourth)  # blobs in use may exceed the bound
    assert {path.name for path in cache.directory.iterdir()} == {first, third, fourth}


def test_blob_cache_refetches_corrupt_and_deleted_files(cache):
    digest, data = next(iter(BLOBS.items()))
    cache.get_path(digest).write_bytes(b"corrupt")
    assert cache.get_path(digest).read_bytes() == data
    cache.get_path(digest).unlink()
    assert cache.get_path(digest).read_bytes() == data


def test_unwritable_blob_cache_fails_only_for_paths(cache):
    digest, data = next(iter(BLOBS.items()))
    cache.directory.write_text("not a directory")
    assert cache.read(digest) == data
    with pytest.raises(UnavailableError, match="XDG_CACHE_HOME"):
        cache.get_path(digest)


@pytest.mark.parametrize("value", ["-1", "ten", "nan", "inf"])
def test_blob_cache_rejects_invalid_size(monkeypatch, value):
    monkeypatch.setenv("DAP_CACHE_GB", value)
    with pytest.raises(InvalidInputError, match="DAP_CACHE_GB"):
        BlobCache(BLOBS.__getitem__)
