"""The backbone on ONNX Runtime's CPU provider, one stage at a time."""

import math
import threading
from typing import Any

import numpy as np

from dap_serve.engines.engine import GraphSource, QueryReader
from dap_serve.engines.onnx_runtime import CPU_PROVIDER, create_session
from dap_serve.engines.staged_pass import StagedPass
from dap_serve.formats.base import Precision, Tensors
from dap_serve.utils.concurrency import get_cpu_count

THREADS_PER_RUN = 4  # concurrent runs oversubscribe the cores, since each caller is one more thread
BATCH_SIZE = 64


class CpuEngine:
    provider = CPU_PROVIDER

    @staticmethod
    def is_available(precision: Precision | None) -> bool:
        return True

    def __init__(
        self, source: GraphSource, precision: Precision | None, threads: int | None, bulk: bool
    ) -> None:
        self.precision: Precision = precision or "int8"
        bulk = bulk or source.architecture.is_memory_bound  # so little work cannot be shared among threads
        self.max_concurrency = threads = threads or get_cpu_count()
        # Each stage's arena would keep its own peak, 60 MB in all for ViT-B, and is no faster than malloc.
        self._sessions = [
            create_session(graph, 1 if bulk else threads, use_arena=False)
            for graph in source.read_graphs(self.precision)
        ]
        self._run_slots = threading.Semaphore(threads if bulk else math.ceil(threads / THREADS_PER_RUN))
        self._has_batch_axis = self._sessions[0].get_inputs()[0].shape[0] != 1
        self.exit_count = len(self._sessions) - 1
        self.batch_size = BATCH_SIZE if source.architecture.is_memory_bound else 1

    def encode(self, pixels: np.ndarray, generator: Tensors) -> QueryReader:
        return StagedPass(
            pixels,
            lambda stage, state: self._run(self._sessions[stage], state, generator),
            lambda state, rows: [values[rows] for values in state.values()],
            self._run_slots,
        )

    def _run(self, session: Any, state: Tensors, generator: Tensors) -> list[np.ndarray]:
        row_count = len(next(iter(state.values())))
        if self._has_batch_axis or row_count == 1:
            return session.run(None, state | generator)
        rows = ({name: values[row : row + 1] for name, values in state.items()} for row in range(row_count))
        outputs = [session.run(None, row | generator) for row in rows]
        return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]
