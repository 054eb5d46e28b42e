"""The backbone on ONNX Runtime's CUDA provider."""

import os
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from dap_serve.engines.cuda_graphs import BUCKET_SIZES, CapturedPass
from dap_serve.engines.engine import GraphSource, QueryReader, read_precomputed
from dap_serve.engines.onnx_runtime import CUDA_PROVIDER, create_session, import_onnxruntime
from dap_serve.engines.staged_pass import StagedPass
from dap_serve.errors import DapError, InvalidInputError, UnavailableError
from dap_serve.formats.base import Precision, Tensors
from dap_serve.formats.stored_names import GRAPH_QUERY
from dap_serve.utils.concurrency import get_cpu_count
from dap_serve.utils.imports import require_extra

BATCH_SIZE = 128
MAX_CONCURRENT_RUNS = 4  # each has its own CUDA stream and activations
EXTRA_CALLER_COUNT = 8  # they wait for the device while the others decode
SELECT_ROWS_GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
select_rows (float[N, T, d] tokens, float[N, d] pooled, int64[M] rows)
    => (float[M, T, d] next_tokens, float[M, d] next_pooled) {
    next_tokens = Gather(tokens, rows)
    next_pooled = Gather(pooled, rows)
}"""


class CudaEngine:
    """A small batch runs every stage as CUDA graphs, for latency. A large one skips its early exits' layers.

    Callers decode and match on their own threads, and the tokens stay on the device between stages.
    """

    provider, device = CUDA_PROVIDER, "cuda"

    @staticmethod
    def is_available(precision: Precision | None) -> bool:
        """Whether a GPU is present and was asked for. If it is then unusable, the constructor raises."""
        if precision == "int8" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return False
        if CUDA_PROVIDER not in import_onnxruntime().get_available_providers():  # the `cpu` extra
            return False
        import pynvml

        with suppress(pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError_LibRmVersionMismatch:
                return True
            return pynvml.nvmlDeviceGetCount() > 0
        return False

    def __init__(
        self, source: GraphSource, precision: Precision | None, threads: int | None, bulk: bool
    ) -> None:
        if precision == "int8":
            raise InvalidInputError("precision is 'int8', but a GPU requires fp16 or fp32.")
        self.precision: Precision = precision or "fp16"
        self.batch_size = BATCH_SIZE
        self.max_concurrency = (threads or get_cpu_count()) + EXTRA_CALLER_COUNT
        self._run_slots = threading.Semaphore(MAX_CONCURRENT_RUNS)
        with require_extra("gpu"):
            from onnx.parser import parse_model
        try:
            import_onnxruntime().preload_dlls()
            self._sessions, captured_sessions = [], []
            for graph in source.read_graphs(self.precision):
                self._sessions.append(self._create_session(graph))
                # Graph capture fails if a node would run on the CPU.
                captured_sessions.append(self._create_session(graph, enable_cuda_graph="1"))
            self._selector = self._create_session(parse_model(SELECT_ROWS_GRAPH).SerializeToString())
            self._captured_pass = CapturedPass(captured_sessions, self.device)
        except DapError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise UnavailableError(
                f"The GPU cannot be used: {str(error).strip()[-500:]} It needs dap-serve[gpu] and a "
                "driver for CUDA 13. To use the CPU, set DAP_DEVICE=cpu."
            ) from None
        self.exit_count = len(self._sessions) - 1

    def _create_session(self, graph: bytes, **options: Any) -> Any:
        session = create_session(graph, 1, self.provider, use_tf32="0", **options)  # TF32 keeps only 10 bits
        if self.provider not in session.get_providers():
            raise RuntimeError(f"{self.provider} did not load.")
        return session

    def encode(self, pixels: np.ndarray, generator: Tensors) -> QueryReader:
        if len(pixels) <= BUCKET_SIZES[-1]:
            return read_precomputed(self._captured_pass.run(pixels, generator))
        return StagedPass(
            pixels,
            lambda stage, state: self._run(self._sessions[stage], state | generator),
            lambda state, rows: self._run(self._selector, state | {"rows": rows}),
            self._run_slots,
        )

    def _run(self, session: Any, inputs: dict[str, Any]) -> list[Any]:
        """`inputs` are arrays or device values. The query is returned as an array, and the rest stay."""
        binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
        for name, values in inputs.items():
            if isinstance(values, np.ndarray):
                binding.bind_cpu_input(name, np.ascontiguousarray(values))
            else:
                binding.bind_ortvalue_input(name, values)
        for name in names:
            binding.bind_output(name, "cpu" if name == GRAPH_QUERY else self.device)
        session.run_with_iobinding(binding)
        outputs = zip(names, binding.get_outputs(), strict=True)
        return [values.numpy().copy() if name == GRAPH_QUERY else values for name, values in outputs]
