"""Timing helpers. Compared candidates alternate, because the speed of a shared machine drifts."""

import itertools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

DAP_EXECUTABLE = Path(sys.executable).with_name("dap")
SETTLE_SECONDS = 0.03  # for the threads of the previous candidate to stop spinning


def measure_seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def run_in_turns[Input](
    candidates: dict[str, Callable[[Input], Any]], inputs: Sequence[Input], turn_size: int = 10
) -> dict[str, list[tuple[float, Any]]]:
    """Return each candidate's (milliseconds, output) for each input. They alternate every `turn_size` inputs.

    A turn starts with an untimed call, which replaces the previous candidate's data in the CPU's caches.
    """
    calls: dict[str, list[tuple[float, Any]]] = {name: [] for name in candidates}
    for turn in itertools.batched(inputs, turn_size, strict=False):
        for name, candidate in candidates.items():
            time.sleep(SETTLE_SECONDS)
            candidate(inputs[0])
            for item in turn:
                start_time = time.perf_counter()
                output = candidate(item)
                calls[name].append((1000 * (time.perf_counter() - start_time), output))
    return calls


def measure_mean_milliseconds[Input](
    candidates: dict[str, Callable[[Input], Any]], inputs: Sequence[Input], turn_size: int = 10
) -> dict[str, float]:
    calls = run_in_turns(candidates, inputs, turn_size)
    return {name: fmean(milliseconds for milliseconds, _ in calls[name]) for name in candidates}
