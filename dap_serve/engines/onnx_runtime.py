"""ONNX Runtime sessions, with the defaults that this product needs changed."""

import os
from typing import Any

from dap_serve.utils.imports import require_extra

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def import_onnxruntime() -> Any:
    """Import onnxruntime with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import time
    with require_extra("cpu"):
        import onnxruntime
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_session(
    graph: bytes,
    threads: int,
    provider: str = CPU_PROVIDER,
    *,
    use_arena: bool = True,
    **provider_options: str,
) -> Any:
    """Return an InferenceSession for the serialized `graph`, with `threads` intra-op threads."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = use_arena
    options.log_severity_level = 3
    # Idle threads spin between nodes, but not between runs, when decoding needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The fallback would print to stdout and move to the CPU permanently after one failure.
    session = onnxruntime.InferenceSession(graph, options, [(provider, provider_options)], enable_fallback=0)
    session._model_bytes = None  # a second copy of the weights, which only the fallback needs
    return session
