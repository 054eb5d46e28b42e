"""Decodes a batch of images, on the calling thread or in a worker process."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from dap_serve.errors import InvalidInputError
from dap_serve.utils.concurrency import get_cpu_count

WORKER_IDLE_SECONDS = 60
MAX_GIL_BOUND_SECONDS = 0.00035  # per image; a decode this short is mostly Python, which holds the GIL

type DecodingErrors = list[InvalidInputError | None]  # one item per source


def decode_batch[Source](
    decode: Callable[[Source], np.ndarray], sources: Sequence[Source]
) -> tuple[np.ndarray, DecodingErrors]:
    """Return the stacked pixels [N, size, size, 3] of the readable `sources`, and each source's error."""
    errors: DecodingErrors = []
    images = []
    for source in sources:
        try:
            images.append(decode(source))
            errors.append(None)
        except InvalidInputError as error:
            errors.append(error.with_traceback(None))  # its frames would keep the batch in memory
    return np.array(images, np.uint8), errors


class ThreadDecoder:
    """`decode_batch` for several threads, which a lock serializes while the images are small.

    Concurrent decoding of small images is no faster, and contends for the GIL. With the lock, one thread
    decodes while the others run the backbone.
    """

    def __init__(self) -> None:
        self._lock, self._is_gil_bound = threading.Lock(), False

    def decode_batch[Source](
        self, decode: Callable[[Source], np.ndarray], sources: Sequence[Source]
    ) -> tuple[np.ndarray, DecodingErrors]:
        with self._lock if self._is_gil_bound else nullcontext():
            start_time = time.thread_time()
            result = decode_batch(decode, sources)
            self._is_gil_bound = time.thread_time() - start_time < MAX_GIL_BOUND_SECONDS * len(sources)
        return result


def decode_batch_in_process[Source](
    decode: Callable[[Source], np.ndarray], sources: Sequence[Source]
) -> tuple[np.ndarray, DecodingErrors]:
    """`decode_batch` for a picklable `decode`, without the GIL, which limits threads to a few cores."""
    if not all(isinstance(source, str | bytes | os.PathLike) for source in sources):
        return decode_batch(decode, sources)
    # Unlike multiprocessing, loky does not import the caller's main module again.
    from joblib.externals.loky import get_reusable_executor

    executor = get_reusable_executor(
        get_cpu_count(), timeout=WORKER_IDLE_SECONDS, env={"OPENBLAS_NUM_THREADS": "1"}
    )
    # A pipe would deliver the pixels in small chunks, each of which needs the GIL.
    with tempfile.NamedTemporaryFile(delete_on_close=False) as file:
        file.close()
        errors = executor.submit(_decode_to_file, decode, sources, os.getcwd(), file.name).result()  # noqa: PTH109
        return np.load(file.name), errors


def _decode_to_file(decode: Callable, sources: Sequence, working_directory: str, path: str) -> DecodingErrors:
    os.chdir(working_directory)  # the caller may have changed it since this worker started
    pixels, errors = decode_batch(decode, sources)
    with open(path, "r+b") as file:  # noqa: PTH123  (without truncation, which makes ext4 flush on close)
        np.save(file, pixels)
    return errors
