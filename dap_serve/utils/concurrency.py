"""CPU count and an ordered thread map."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import joblib


def get_cpu_count() -> int:
    """Return the CPU count under the affinity mask and the cgroup quota, which ONNX Runtime ignores."""
    return joblib.cpu_count()


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Apply `function` on a thread pool and yield the results in order, buffering 2 × `threads` items."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=2 * threads)
