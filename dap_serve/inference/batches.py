"""The batch pipeline: threads that each decode a batch of images and then process it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import numpy as np

from dap_serve.engines.engine import Engine
from dap_serve.errors import InvalidInputError
from dap_serve.inference.decoding import ThreadDecoder, decode_batch_in_process
from dap_serve.utils.concurrency import map_ordered

MIN_PROCESS_IMAGE_COUNT = 2000  # fewer images do not repay the start of worker processes


def map_batches[Source, Result](
    sources: Iterable[Source],
    decode: Callable[[Source], np.ndarray],
    process: Callable[[np.ndarray], Sequence[Result]],
    engine: Engine,
    *,
    use_processes: bool = False,
) -> Iterator[Result | InvalidInputError]:
    """Yield each source's result or its decoding error, in order, with batches that suit `engine`.

    `decode` returns uint8 [size, size, 3], and `process` returns one result for each image of a batch.
    With `use_processes`, a long sequence is decoded in worker processes, and `decode` must be picklable.
    """
    batch_size, thread_count, decoder = engine.batch_size, engine.max_concurrency, ThreadDecoder()
    known_count = len(sources) if isinstance(sources, Sized) else 0
    if known_count:  # a short list is spread over the threads, and one image needs none
        batch_size = min(batch_size, math.ceil(known_count / thread_count))
        thread_count = min(thread_count, known_count)

    def process_batch(item: tuple[int, Sequence[Source]]) -> list[Result | InvalidInputError]:
        position, batch = item
        in_process = use_processes and max(position * batch_size, known_count) >= MIN_PROCESS_IMAGE_COUNT
        pixels, errors = (decode_batch_in_process if in_process else decoder.decode_batch)(decode, batch)
        results = iter(process(pixels) if len(pixels) else ())
        return [next(results) if error is None else error for error in errors]

    batches = enumerate(itertools.batched(sources, batch_size, strict=False))
    results = (
        map_ordered(process_batch, batches, thread_count) if thread_count > 1 else map(process_batch, batches)
    )
    return itertools.chain.from_iterable(results)
