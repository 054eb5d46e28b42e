"""The process's memory budget for decoding: one pool per size class, so classes never queue together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

type SizeClass = Literal["small", "medium", "large"]

MIB = 2**20
MAX_PIXELS = 128_000_000
MAX_IMAGE_BYTES = 1280 * MIB


class MemoryPool:
    """A first-in, first-out semaphore that counts bytes."""

    def __init__(self, capacity_bytes: int, min_reservation_bytes: int, max_reservation_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.min_reservation_bytes = min_reservation_bytes
        self.max_reservation_bytes = max_reservation_bytes
        self._free_bytes = capacity_bytes
        self._queue_lock = threading.Lock()  # held while waiting, so that smaller requests cannot overtake
        self._released = threading.Condition(threading.Lock())

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[int]:
        """Block until `byte_count` bytes are free, and yield the number of bytes reserved."""
        byte_count = max(byte_count, self.min_reservation_bytes)
        with self._queue_lock, self._released:
            while self._free_bytes < byte_count:
                self._released.wait()
            self._free_bytes -= byte_count
        try:
            yield byte_count
        finally:
            with self._released:
                self._free_bytes += byte_count
                self._released.notify()


POOLS: dict[SizeClass, MemoryPool] = {
    "small": MemoryPool(128 * MIB, min_reservation_bytes=6 * MIB, max_reservation_bytes=16 * MIB),
    "medium": MemoryPool(384 * MIB, min_reservation_bytes=16 * MIB, max_reservation_bytes=192 * MIB),
    "large": MemoryPool(MAX_IMAGE_BYTES, MAX_IMAGE_BYTES, MAX_IMAGE_BYTES),  # one image at a time
}


def select_size_class(byte_count: int) -> SizeClass:
    """Return the smallest class whose pool accepts a reservation of `byte_count`, or else the largest."""
    for size_class, pool in POOLS.items():
        if byte_count <= pool.max_reservation_bytes:
            return size_class
    return "large"
