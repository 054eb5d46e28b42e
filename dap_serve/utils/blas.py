"""Limits NumPy's BLAS to one thread during inference."""

import threading
from functools import cached_property
from typing import Any

from threadpoolctl import ThreadpoolController


class _SingleThreadedBlas:
    """A reentrant, thread-safe context manager for OpenBLAS's process-wide limit.

    Idle OpenBLAS threads spin for milliseconds after each product, on the cores that the backbone needs.
    `threadpool_limits` does not suit, since one thread can set the limit and another restore it.
    """

    def __init__(self) -> None:
        self._lock, self._user_count, self._original_counts = threading.Lock(), 0, list[int]()

    @cached_property
    def _libraries(self) -> list[Any]:
        return ThreadpoolController().select(internal_api="openblas").lib_controllers

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._original_counts = [library.get_num_threads() for library in self._libraries]
                self._set_thread_counts([1] * len(self._libraries))
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._set_thread_counts(self._original_counts)

    def _set_thread_counts(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries, counts, strict=True):
            # The setter ignores every thread but the controlling one, which is the first to call it.
            library.clear_controlling_thread(force=True)
            library.set_num_threads(count)
            library.clear_controlling_thread()


single_threaded_blas = _SingleThreadedBlas()
