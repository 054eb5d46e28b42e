import math
import threading
from contextlib import suppress

import numpy as np
import pytest

from dap_serve.inference import decoding
from dap_serve.utils.concurrency import map_ordered


@pytest.mark.parametrize(("threshold", "is_concurrent"), [(0, True), (math.inf, False)])
def test_thread_decoder_serializes_only_fast_decodes(threshold, is_concurrent, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_GIL_BOUND_SECONDS", threshold)
    decoder, barrier = decoding.ThreadDecoder(), threading.Barrier(2, timeout=30 if is_concurrent else 0.2)
    decoder.decode_batch(np.zeros, [1])  # the first batch determines the mode

    def decode_at_barrier(value):
        with suppress(threading.BrokenBarrierError):
            barrier.wait()
        return np.array([value])

    results = map_ordered(lambda value: decoder.decode_batch(decode_at_barrier, [value]), [1, 2], threads=2)
    assert [pixels.item() for pixels, _ in results] == [1, 2]
    assert barrier.broken != is_concurrent
