"""Schedules the images of concurrent requests onto inference threads, in batches."""

import asyncio
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Protocol

import numpy as np

from dap_serve.errors import InvalidInputError, OverloadedError, TooLargeError
from dap_serve.images import SizeClass, get_size_class, try_read_small_image
from dap_serve.inference.cascade import run_cascade
from dap_serve.inference.classifier import Classifier, create_predictions
from dap_serve.inference.snapshot import Snapshot
from dap_serve.review.recorder import CaptureRecorder
from dap_serve.schemas.predictions import Prediction

from .metrics import Metrics

BATCH_DECODE_SECONDS = 0.03  # images that are slow to decode form smaller batches, on more threads
LARGE_FILE_BYTES = 16 * 2**20  # larger files are read into memory one at a time
DECODE_THREAD_COUNTS: dict[SizeClass, int] = {"medium": 4, "large": 1}
MAX_SCORE_COUNT = 250_000  # images × top in one response, which is built in memory

Result = Prediction | InvalidInputError


class EncodedImage(Protocol):
    size: int
    filename: str | None

    def read_image(self) -> bytes: ...


@dataclass(eq=False)
class InferenceRequest:
    """Images that one version classifies. Without a `snapshot`, the first batch sets the newest one."""

    images: Sequence[EncodedImage]
    top: int
    task: str | None = None
    snapshot: Snapshot | None = None
    recorder: CaptureRecorder | None = None  # None if the images must not be captured
    results: dict[int, Result] = field(default_factory=dict)  # by image index
    deferred: dict[int, SizeClass] = field(default_factory=dict)  # images too large to decode in a batch


@dataclass(eq=False)
class _Submission:
    """Images of a request that await a batch: an index, and the pixels if they are decoded already."""

    request: InferenceRequest
    waiting: deque[tuple[int, np.ndarray | None]]
    remaining_count: int
    done: asyncio.Future[None]


@dataclass
class _BatchItem:
    submission: _Submission
    index: int
    pixels: np.ndarray | None
    error: Exception | None = None  # fails the whole request, unlike an invalid image


class Scheduler:
    """Use it from the event loop only.

    A free thread immediately takes a batch of whatever is waiting, round-robin over the requests, so no
    timer delays a lone request and a long request does not starve a short one. Large images are decoded
    on separate threads, and their requests may fill only half of the queue.
    """

    def __init__(self, classifier: Classifier, metrics: Metrics, thread_count: int, queue_size: int) -> None:
        self._classifier, self._metrics, self._queue_size = classifier, metrics, queue_size
        self._executor, self._idle_thread_count = ThreadPoolExecutor(thread_count), thread_count
        self._decode_executors = {
            size_class: ThreadPoolExecutor(min(count, thread_count))
            for size_class, count in DECODE_THREAD_COUNTS.items()
        }
        self._snapshot_lock = threading.Lock()
        self._submissions: deque[_Submission] = deque()
        self._request_count = self._deferred_request_count = 0
        self._batch_size = 1  # follows the engine and the latest decoding time

    def check_queue_capacity(self) -> None:
        if self._request_count >= self._queue_size:
            raise OverloadedError(
                f"The queue is at its limit of {self._queue_size} requests. Try again soon."
            )

    async def run_request(self, request: InferenceRequest) -> list[Result]:
        """Return one result for each image. Cancelling the call drops the images that still wait."""
        self.check_queue_capacity()
        indices = range(len(request.images))
        self._request_count += 1
        try:
            await self._submit(request, [(index, None) for index in indices])
            if request.deferred:
                await self._run_deferred_images(request)
        finally:
            self._request_count -= 1
        return [request.results[index] for index in indices]

    async def _run_deferred_images(self, request: InferenceRequest) -> None:
        if self._deferred_request_count >= (limit := math.ceil(self._queue_size / 2)):
            raise OverloadedError(
                f"The limit of {limit} requests with large images is reached. Try again soon."
            )
        run, executors = asyncio.get_running_loop().run_in_executor, self._decode_executors
        self._deferred_request_count += 1
        try:
            for chunk in batched(request.deferred, DECODE_THREAD_COUNTS["medium"], strict=False):
                decoded = await asyncio.gather(
                    *(run(executors[request.deferred[index]], _decode, request, index) for index in chunk)
                )
                if items := [item for item in zip(chunk, decoded, strict=True) if item[1] is not None]:
                    await self._submit(request, items)
        finally:
            self._deferred_request_count -= 1

    async def _submit(self, request: InferenceRequest, items: list[tuple[int, np.ndarray | None]]) -> None:
        loop = asyncio.get_running_loop()
        submission = _Submission(request, deque(items), len(items), loop.create_future())
        self._submissions.append(submission)
        if self._idle_thread_count:
            loop.call_soon(self._dispatch_batches)  # after the other requests of this loop iteration
        await submission.done

    def _dispatch_batches(self) -> None:
        while self._idle_thread_count and (batch := self._take_batch()):
            self._idle_thread_count -= 1
            future = asyncio.get_running_loop().run_in_executor(self._executor, self._run_batch, batch)
            future.add_done_callback(partial(self._finish_batch, batch))

    def _take_batch(self) -> list[_BatchItem]:
        batch: list[_BatchItem] = []
        while self._submissions and len(batch) < self._batch_size:
            submission = self._submissions.popleft()
            if not submission.done.done():  # neither cancelled nor failed
                batch.append(_BatchItem(submission, *submission.waiting.popleft()))
                if submission.waiting:
                    self._submissions.append(submission)
        return batch

    def _finish_batch(self, batch: list[_BatchItem], future: asyncio.Future[None]) -> None:
        self._idle_thread_count += 1
        self._dispatch_batches()
        batch_error = future.exception()
        for item in batch:
            submission = item.submission
            submission.remaining_count -= 1
            if submission.done.done():
                continue
            if error := item.error or batch_error:
                submission.done.set_exception(error)
            elif not submission.remaining_count:
                submission.done.set_result(None)

    # The methods below run on the executors' threads.

    def _run_batch(self, batch: list[_BatchItem]) -> None:
        with self._snapshot_lock:  # two batches can hold images of one request
            self._assign_snapshots(batch)
        groups = defaultdict(list)
        for item in batch:
            request = item.submission.request
            if request.snapshot:
                groups[id(request.snapshot), request.task, request.top].append(item)
        for items in groups.values():
            try:
                self._classify_group(items)
            except Exception as error:
                for item in items:
                    item.error = error

    def _assign_snapshots(self, batch: list[_BatchItem]) -> None:
        """Check the stack's version once for the batch, after all of its requests have arrived."""
        items = [item for item in batch if item.submission.request.snapshot is None]
        try:
            snapshot = self._classifier.loader.get_snapshot() if items else None
        except Exception as error:
            for item in items:
                item.error = error
        else:
            for item in items:
                item.submission.request.snapshot = snapshot

    def _classify_group(self, items: list[_BatchItem]) -> None:
        """Classify the valid small or decoded images among `items`."""
        first = items[0].submission.request
        assert first.snapshot
        snapshot = first.snapshot if first.task is None else first.snapshot.select_task(first.task)
        top = min(first.top, len(snapshot.label_index.label_names))
        decoded, start_time = [], time.thread_time()
        for item in items:
            request = item.submission.request
            try:  # per item: the file of a cancelled request may be closed
                _check_score_count(len(request.images), top)
                pixels = _decode(request, item.index) if item.pixels is None else item.pixels
            except Exception as error:
                item.error = error
            else:
                if pixels is not None:
                    decoded.append((item, pixels))
        if not decoded:
            return
        seconds_per_image = max(time.thread_time() - start_time, 1e-6) / len(decoded)
        engine = self._classifier.loader.get_engine(snapshot.base)
        self._batch_size = min(math.ceil(BATCH_DECODE_SECONDS / seconds_per_image), engine.batch_size)
        decisions = run_cascade(snapshot, engine, np.stack([pixels for _, pixels in decoded]))
        predictions = create_predictions(snapshot, decisions, top)
        for row, (item, pixels) in enumerate(decoded):
            item.submission.request.results[item.index] = predictions[row]
            if recorder := item.submission.request.recorder:
                recorder.submit(predictions[row], snapshot.base, pixels, decisions.queries.get(row))
        self._metrics.record_predictions(predictions)


def _decode(request: InferenceRequest, index: int) -> np.ndarray | None:
    """Return the pixels, uint8 [size, size, 3], or None after storing an invalid image's error.

    The first call for an image that is not small only adds it to `request.deferred`, and returns None.
    """
    assert request.snapshot
    image, config = request.images[index], request.snapshot.base.architecture
    may_defer = index not in request.deferred
    if may_defer and image.size > LARGE_FILE_BYTES:
        request.deferred[index] = "large"
        return None
    try:
        data = image.read_image()
        if may_defer and (pixels := try_read_small_image(data, config.size, config.pixel_range)) is not None:
            return pixels
        if may_defer and (size_class := get_size_class(data, config.size)) != "small":
            request.deferred[index] = size_class
            return None
        return request.snapshot.read_pixels(data, name=image.filename)
    except InvalidInputError as error:
        request.results[index] = type(error)(str(error))  # a copy, since its traceback references `data`
        return None


def _check_score_count(image_count: int, top: int) -> None:
    if image_count * top > MAX_SCORE_COUNT:
        raise TooLargeError(
            f"top={top} for {image_count} images exceeds the limit of {MAX_SCORE_COUNT:,} scores in a "
            "response. Lower top, or send fewer images."
        )
