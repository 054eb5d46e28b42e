"""The intermediate results of a training run, from which an interrupted run resumes."""

import hashlib
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from dap_serve.errors import DapError


def compute_fingerprint(*parts: str | np.ndarray) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part.tobytes())
    return hasher.hexdigest()


class ResumeCache:
    """A thread-safe key-value store. Each key is a fingerprint of all inputs, so no value can be stale."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._lock = threading.Lock()
        self._database = sqlite3.connect(directory / "results.db", timeout=60, check_same_thread=False)
        self._database.executescript(
            "pragma page_size = 16384; pragma journal_mode = wal; pragma synchronous = normal;"
            "create table if not exists results (key text primary key, value blob)"
        )

    def get(self, key: str) -> bytes | None:
        with self._lock:
            row = self._database.execute("select value from results where key = ?", (key,)).fetchone()
        return row and row[0]

    def update(self, values: dict[str, bytes]) -> None:
        with self._lock, self._database:
            self._database.executemany("replace into results values (?, ?)", values.items())

    def close(self) -> None:
        self._database.close()


@contextmanager
def create_run_directory(*run_id: str) -> Iterator[Path]:
    """Yield a directory in the user's cache, which is deleted only if the block succeeds."""
    yield (directory := user_cache_path("dap-serve") / "runs" / compute_fingerprint(*run_id)[:16])
    shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def open_resume_cache(directory: Path | None, *run_id: str) -> Iterator[ResumeCache]:
    """Open the cache in `directory`, which is kept, or else in the run directory of `run_id`."""
    with nullcontext(directory) if directory else create_run_directory(*run_id) as location:
        try:
            with closing(ResumeCache(location)) as cache:
                yield cache
        except sqlite3.Error as error:
            raise DapError(
                f"Training cannot save its progress in {location}: {error}. Free space, or delete it."
            ) from None
