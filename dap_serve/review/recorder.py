"""Selects predictions for the review queue, and writes them on a background thread."""

import io
import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from dap_serve.decision.statistics import l2_normalize
from dap_serve.engines.engine import Engine, compute_queries
from dap_serve.errors import DapError
from dap_serve.formats.base import Base
from dap_serve.formats.review import Capture, CapturedPrediction, CaptureReason, decode_queries, encode_query
from dap_serve.review.queue import QueueState, Retention, ReviewQueue
from dap_serve.schemas.predictions import Prediction
from dap_serve.storage.store import compute_digest
from dap_serve.utils.blas import single_threaded_blas

MAX_PENDING_BYTES = 64 * 2**20  # of pixels; further captures are dropped
FLUSH_INTERVAL_SECONDS = 0.1
# Synchronizing lists every capture, so its interval grows with their count, for a constant load.
LOCAL_SYNC_SECONDS_PER_CAPTURE, REMOTE_SYNC_SECONDS_PER_CAPTURE, MIN_SYNC_CAPTURE_COUNT = 1e-3, 2e-3, 100
IDLE_SYNC_SECONDS = 60
RETRY_SECONDS = 2
SWEEP_INTERVAL_SECONDS = 3600
STOP_TIMEOUT_SECONDS = 5
SKETCH_WIDTH = 128  # a random projection this wide keeps a small cosine distance within about 20%
JPEG_QUALITY = 95

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CapturePolicy:
    reasons: Collection[CaptureReason]
    min_confidence: float  # a prediction below it is `unsure`
    sample_rate: float
    duplicate_cosine: float  # of two queries, from which the later image is a near-duplicate

    def select_reasons(self, prediction: Prediction) -> list[CaptureReason]:
        """Return why `prediction` is captured. The sample is drawn independently of the prediction.

        An early exit is never `unsure`, since computing its query would cost a second pass.
        """
        matches: dict[CaptureReason, bool] = {
            "unknown": prediction.unknown,
            "unsure": prediction.confidence < self.min_confidence and not prediction.early_exit,
            "sample": random.random() < self.sample_rate,
        }
        return [reason for reason, is_match in matches.items() if is_match and reason in self.reasons]


@dataclass(frozen=True)
class _PendingCapture:
    prediction: Prediction
    reasons: list[CaptureReason]
    base: Base
    pixels: np.ndarray
    query: np.ndarray | None


class CaptureRecorder:
    """Feeds `queue` and enforces `retention`. `submit` never blocks, and never raises a store's error.

    Args:
        get_engine: Computes the query of a sampled image that exited early.
        count_outcome: Called for each selected image with `stored`, `duplicate`, `overflow` or `error`.
    """

    def __init__(
        self,
        queue: ReviewQueue,
        policy: CapturePolicy,
        retention: Retention,
        get_engine: Callable[[Base], Engine],
        count_outcome: Callable[[str], None],
    ) -> None:
        self._queue, self._policy, self._retention = queue, policy, retention
        self._get_engine, self._count_outcome = get_engine, count_outcome
        self._pending: deque[_PendingCapture] = deque()
        self._index, self._has_new_captures = _DuplicateIndex(), False
        self._last_sync_time = self._last_sweep_time = -float("inf")
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(
        self, prediction: Prediction, base: Base, pixels: np.ndarray, query: np.ndarray | None
    ) -> None:
        """Offer a prediction, with its uint8 `pixels` [size, size, 3] and its full-depth `query`, if any."""
        if not (reasons := self._policy.select_reasons(prediction)):
            return
        if len(self._pending) * pixels.nbytes >= MAX_PENDING_BYTES:
            self._count_outcome("overflow")
        else:
            query = None if query is None else query.copy()  # a view would retain its whole batch
            self._pending.append(_PendingCapture(prediction, reasons, base, pixels, query))

    def stop(self) -> None:
        """Write the pending captures, waiting for at most STOP_TIMEOUT_SECONDS."""
        self._stopped.set()
        self._thread.join(STOP_TIMEOUT_SECONDS)

    def _run(self) -> None:
        is_stopping = is_failing = False
        while not is_stopping:
            is_stopping = self._stopped.wait(RETRY_SECONDS if is_failing else FLUSH_INTERVAL_SECONDS)
            try:
                self._flush()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("Capture failed: %s", error, exc_info=not isinstance(error, DapError))
                is_failing = True

    def _flush(self) -> None:
        self._synchronize_if_due()
        while self._pending:
            outcome = "error"
            try:
                with single_threaded_blas:
                    outcome = self._write(self._pending.popleft())
            finally:
                self._count_outcome(outcome)
            self._synchronize_if_due()

    def _write(self, pending: _PendingCapture) -> str:
        query, base = pending.query, pending.base
        if query is None:
            query = compute_queries(self._get_engine(base), pending.pixels[None], base.generator)[0]
        original = self._index.find_nearest(query, self._policy.duplicate_cosine)
        if original and "sample" not in pending.reasons:  # omitting a repeated draw would bias the sample
            return "duplicate"
        if original and not self._queue.has_image(original.image):  # it was deleted since the last sync
            original = None
        image = b"" if original else encode_jpeg(pending.pixels)
        capture = Capture(
            format=Capture.FORMAT,
            id=pending.prediction.id,
            image=original.image if original else compute_digest(image),
            image_bytes=original.image_bytes if original else len(image),
            reasons=pending.reasons,
            prediction=CapturedPrediction.from_prediction(pending.prediction),
            query=encode_query(query),
        )
        self._queue.add(capture, image)
        self._has_new_captures = True
        if not original:
            self._index.add([capture])
        return "duplicate" if original else "stored"

    def _synchronize_if_due(self) -> None:
        """Read the other workers' changes, and enforce the limits."""
        now, is_remote = time.monotonic(), self._queue.store.is_remote
        seconds_per_capture = REMOTE_SYNC_SECONDS_PER_CAPTURE if is_remote else LOCAL_SYNC_SECONDS_PER_CAPTURE
        interval = seconds_per_capture * max(len(self._index.captures), MIN_SYNC_CAPTURE_COUNT)
        is_active = self._pending or self._has_new_captures
        if now < self._last_sync_time + (interval if is_active else IDLE_SYNC_SECONDS):
            return
        with single_threaded_blas:
            self._index.update(self._queue.evict(self._retention))
        self._last_sync_time, self._has_new_captures = time.monotonic(), False
        if now > self._last_sweep_time + SWEEP_INTERVAL_SECONDS:
            self._last_sweep_time = now
            self._queue.delete_orphans()


class _DuplicateIndex:
    """A random projection of each image's query, so that a search reads 512 bytes per image."""

    def __init__(self) -> None:
        self.captures: list[Capture] = []
        self._sketches = np.empty((0, SKETCH_WIDTH), np.float32)  # its first len(captures) rows are in use

    def find_nearest(self, query: np.ndarray, min_cosine: float) -> Capture | None:
        if not self.captures:
            return None
        cosines = self._sketches[: len(self.captures)] @ _compute_sketches(query[None])[0]
        return self.captures[cosines.argmax()] if cosines.max() >= min_cosine else None

    def add(self, captures: Sequence[Capture]) -> None:
        start, end = len(self.captures), len(self.captures) + len(captures)
        if end > len(self._sketches):
            self._sketches = np.resize(self._sketches, (2 * end, SKETCH_WIDTH))
        self._sketches[start:end] = _compute_sketches(decode_queries(captures))
        self.captures += captures

    def update(self, state: QueueState) -> None:
        """Hold exactly the images of `state`."""
        images = state.images.keys()
        rows = [row for row, capture in enumerate(self.captures) if capture.image in images]
        if len(rows) < len(self.captures):
            self.captures, self._sketches = [self.captures[row] for row in rows], self._sketches[rows]
        if new_images := images - {capture.image for capture in self.captures}:
            self.add([state.images[image] for image in new_images])


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encode the model's input, which has no metadata, nearly losslessly."""
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def _compute_sketches(queries: np.ndarray) -> np.ndarray:
    return l2_normalize(queries @ _create_projection(queries.shape[1]))


@cache
def _create_projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, SKETCH_WIDTH), np.float32)
