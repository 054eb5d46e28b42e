"""The interface to a runtime that executes the backbone, and its factory."""

import os
import pkgutil
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from dap_serve.errors import InvalidInputError
from dap_serve.formats.architecture import Architecture
from dap_serve.formats.base import Precision, Tensors

# Device name: engine class, in order of preference. Each has the constructor and `is_available` of CpuEngine.
ENGINES = {
    "cuda": "dap_serve.engines.cuda:CudaEngine",
    "cpu": "dap_serve.engines.cpu:CpuEngine",
}

# (stage, rows) → those rows' queries, [len(rows), width]. In successive calls, `stage` must increase and
# the sorted `rows` must be a subset of the previous ones, so that an engine can skip finished images.
type QueryReader = Callable[[int, np.ndarray], np.ndarray]


class GraphSource(Protocol):
    @property
    def architecture(self) -> Architecture: ...

    def read_graphs(self, precision: Precision) -> Iterable[bytes]: ...


class Engine(Protocol):
    """Computes queries. Thread-safe. An image's queries do not depend on the rest of its batch."""

    provider: str
    precision: Precision
    exit_count: int  # stages 0 to exit_count - 1 give exit queries, and stage exit_count the full-depth query
    batch_size: int  # the number of images per call that is efficient
    max_concurrency: int  # the number of concurrent callers that saturates the hardware

    def encode(self, pixels: np.ndarray, generator: Tensors) -> QueryReader:
        """Start a pass over uint8 `pixels` [N, size, size, 3], with the prompts of `generator`."""


def create_engine(
    source: GraphSource,
    precision: Precision | None = None,
    threads: int | None = None,
    bulk: bool = False,
    device: str | None = None,
) -> Engine:
    """Create the engine for `device`, else $DAP_DEVICE, else the first available one in `ENGINES`.

    `precision` defaults to int8 on a CPU and fp16 on a GPU, and `threads` to the usable cores. The threads
    share each image's work for a low latency or, with `bulk`, take one image each for a high throughput.
    """
    device = device or os.environ.get("DAP_DEVICE")
    validate_device(device)
    classes = map(pkgutil.resolve_name, [ENGINES[device]] if device else ENGINES.values())
    engine_class = next(candidate for candidate in classes if device or candidate.is_available(precision))
    return engine_class(source, precision, threads, bulk)


def validate_device(device: str | None) -> None:
    if device and device not in ENGINES:
        raise InvalidInputError(f"device is {device!r}, but must be one of {', '.join(ENGINES)}.")


def compute_queries(engine: Engine, pixels: np.ndarray, generator: Tensors) -> np.ndarray:
    """Return the full-depth queries [N, D] of `pixels` [N, size, size, 3]."""
    return engine.encode(pixels, generator)(engine.exit_count, np.arange(len(pixels)))


def read_precomputed(stage_queries: list[np.ndarray]) -> QueryReader:
    """Return a reader for an engine that computes every stage of every image at once."""
    return lambda stage, rows: stage_queries[stage][rows]
