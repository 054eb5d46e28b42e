"""A pass over a small batch as CUDA graphs, which save the time to launch each kernel."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from dap_serve.engines.onnx_runtime import import_onnxruntime
from dap_serve.formats.base import Tensors
from dap_serve.formats.stored_names import GRAPH_IMAGE, GRAPH_STATE_INPUTS

BUCKET_SIZES = (1, 4, 16)  # a CUDA graph has fixed shapes, so a batch is padded to one of these


@dataclass(frozen=True)
class _Bucket:
    """The device buffers of one batch size."""

    image: Any
    queries: list[Any]  # per stage
    bindings: list[Any]  # per stage
    run_options: Any


class CapturedPass:
    """Runs every stage on bound buffers. The `sessions` have `enable_cuda_graph` set. Thread-safe."""

    def __init__(self, sessions: list[Any], device: str) -> None:
        self._sessions, self._device, self._onnxruntime = sessions, device, import_onnxruntime()
        self._device_thread = ThreadPoolExecutor(1)  # a CUDA graph belongs to the thread that captured it
        self._generator: Tensors = {}
        self._generator_buffers = {
            argument.name: self._allocate(argument.shape) for argument in sessions[0].get_inputs()[1:]
        }
        self._buckets = {
            size: self._device_thread.submit(self._create_bucket, size).result() for size in BUCKET_SIZES
        }

    def run(self, pixels: np.ndarray, generator: Tensors) -> list[np.ndarray]:
        """Return each stage's queries for at most BUCKET_SIZES[-1] images, with padding rows at the end."""
        padded = np.zeros(
            (next(size for size in BUCKET_SIZES if size >= len(pixels)), *pixels.shape[1:]), np.uint8
        )
        padded[: len(pixels)] = pixels
        return self._device_thread.submit(self._replay, padded, generator).result()

    def _replay(self, pixels: np.ndarray, generator: Tensors) -> list[np.ndarray]:
        if generator is not self._generator:
            for name, values in generator.items():
                self._generator_buffers[name].update_inplace(values)
            self._generator = generator
        bucket = self._buckets[len(pixels)]
        bucket.image.update_inplace(pixels)
        for session, binding in zip(self._sessions, bucket.bindings, strict=True):
            session.run_with_iobinding(binding, bucket.run_options)
        return [queries.numpy().copy() for queries in bucket.queries]  # on a CPU, `numpy` is a view

    def _create_bucket(self, batch_size: int) -> _Bucket:
        image = self._allocate((batch_size, *self._sessions[0].get_inputs()[0].shape[1:]), np.uint8)
        state, queries, bindings = {GRAPH_IMAGE: image}, [], []
        for session in self._sessions:
            binding, outputs = session.io_binding(), []
            for name, buffer in (state | self._generator_buffers).items():
                binding.bind_ortvalue_input(name, buffer)
            for output in session.get_outputs():
                outputs.append(self._allocate((batch_size, *output.shape[1:])))
                binding.bind_ortvalue_output(output.name, outputs[-1])
            state = dict(zip(GRAPH_STATE_INPUTS, outputs[1:], strict=False))
            queries.append(outputs[0])
            bindings.append(binding)
        run_options = self._onnxruntime.RunOptions()
        run_options.add_run_config_entry("gpu_graph_id", str(batch_size))
        for session, binding in zip(self._sessions, bindings, strict=True):
            session.run_with_iobinding(binding, run_options)  # captures the CUDA graph
        return _Bucket(image, queries, bindings, run_options)

    def _allocate(self, shape: tuple[int, ...], dtype: type = np.float32) -> Any:
        return self._onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype), self._device)
