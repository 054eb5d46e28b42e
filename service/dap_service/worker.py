"""The state of one worker process, and the classification path that all protocols share."""

import asyncio
import ctypes
import platform
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, Field

from dap_serve.errors import InvalidInputError, OverloadedError, UnavailableError
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.inference.classifier import DEFAULT_TOP, Classifier
from dap_serve.inference.loader import MAX_CACHED_VERSIONS, POLL_SECONDS
from dap_serve.inference.snapshot import Snapshot
from dap_serve.review.queue import Retention, ReviewQueue
from dap_serve.review.recorder import CapturePolicy, CaptureRecorder
from dap_serve.schemas.stack import WriteResult
from dap_serve.stack.stack import Stack

from .jobs.repository import JobRepository
from .jobs.runner import JobRunner
from .log_config import logger
from .metrics import Metrics
from .scheduler import EncodedImage, InferenceRequest, Result, Scheduler
from .settings import Settings

LOAD_TIMEOUT_SECONDS = 30  # how long a request waits for its `version` or `min_version` to load


class ClassifyOptions(BaseModel, frozen=True):
    top: Annotated[int, Field(ge=1, description="The number of scores in `top`.")] = DEFAULT_TOP
    task: Annotated[str | None, Field(description="Choose among this task's labels only.")] = None
    version: Annotated[int | None, Field(ge=1, description="Use exactly this version.")] = None
    min_version: Annotated[int, Field(ge=0, description="Use this version or a later one.")] = 0
    capture: Annotated[bool, Field(description="If false, keep none of the images for review.")] = True


class Worker:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.stack = Stack(settings.stack)
        self.classifier = Classifier(
            self.stack,
            precision=settings.precision,
            threads=settings.threads_per_worker,
            device=settings.device,
        )
        self.loader = self.classifier.loader
        self.scheduler = Scheduler(self.classifier, self.metrics, settings.threads_per_worker, settings.queue)
        self.add_lock = threading.RLock()  # an add holds a checkpoint, and matrices of tens of megabytes
        self.review_queue = ReviewQueue(self.stack.store)
        self.recorder = self._create_recorder() if settings.capture else None
        self.jobs = JobRepository(self.stack, self.add, self.review_queue)
        self.job_runner = JobRunner(self.jobs, settings.stack)
        self._requests_by_version: Counter[int] = Counter()  # of requests with `version`
        self._loading_request_count, self._stopped = 0, threading.Event()
        self._reported_version: int | None = None
        threading.Thread(target=self._watch_versions, daemon=True).start()
        if settings.token and not self.recorder:  # a recorder reads the queue itself
            threading.Thread(target=self._preload_review_queue, daemon=True).start()

    @property
    def is_ready(self) -> bool:
        """An empty stack is ready, since clients must reach the service to fill it."""
        return self.loader.snapshot is not None or self.loader.load_error is None

    def add(
        self,
        checkpoint: Checkpoint,
        *,
        replace: bool,
        drop_labels: bool = False,
        dry_run: bool = False,
        expect: int | None = None,
    ) -> WriteResult:
        with self.add_lock:
            engine = self.classifier.engine
            result = self.stack.add(
                checkpoint,
                replace=replace,
                drop_labels=drop_labels,
                dry_run=dry_run,
                expect=expect,
                engine=engine,
            )
        self.loader.get_current()  # a job that reports this version as done must find it in use
        return result

    async def classify(
        self, images: Sequence[EncodedImage], options: ClassifyOptions
    ) -> tuple[int, list[Result]]:
        """Return the one version that classified all `images`, and a prediction or an error for each."""
        recorder = self.recorder if options.capture else None
        request = InferenceRequest(images, options.top, options.task, recorder=recorder)
        version = options.version
        if version is not None:
            if version < options.min_version:
                raise InvalidInputError(f"version is {version}, below min_version {options.min_version}.")
            if len(self._requests_by_version.keys() | {version}) > MAX_CACHED_VERSIONS:
                raise OverloadedError(
                    f"Requests for {MAX_CACHED_VERSIONS} other versions are in progress. Try again soon."
                )
            self._requests_by_version[version] += 1
        try:
            if version or options.min_version or self.stack.store.is_remote:
                request.snapshot = await self.get_snapshot(version, options.min_version)
            results = await self.scheduler.run_request(request)
        finally:
            if version is not None:
                self._requests_by_version -= Counter([version])
        assert request.snapshot
        return request.snapshot.version, results

    async def get_snapshot(self, version: int | None = None, min_version: int = 0) -> Snapshot:
        """Return `version`, else the newest. Object storage is read only if no loaded version qualifies."""
        if version is not None:
            return self.loader.find_loaded(version) or await self._load(self.loader.get_version, version)
        if self.stack.store.is_remote and min_version <= self.loader.loaded_version:
            return self.loader.require_snapshot()
        return await self._load(self.loader.get_snapshot, min_version)

    def stop(self) -> None:
        self._stopped.set()
        self.job_runner.stop()
        if self.recorder:
            self.recorder.stop()

    def _create_recorder(self) -> CaptureRecorder:
        settings = self.settings
        return CaptureRecorder(
            self.review_queue,
            CapturePolicy(
                reasons=settings.capture,
                min_confidence=settings.capture_confidence,
                sample_rate=settings.capture_sample_rate,
                duplicate_cosine=settings.capture_duplicate_cosine,
            ),
            Retention(
                max_count=settings.capture_max_images,
                max_bytes=int(settings.capture_max_mb * 2**20),
                max_age_seconds=settings.capture_max_days * 86_400,
            ),
            self.loader.get_engine,
            lambda outcome: self.metrics.captures.labels(outcome).inc(),
        )

    def _preload_review_queue(self) -> None:
        """Read the records before the first listing, since each takes one request to object storage."""
        with suppress(UnavailableError):  # a listing tries again, and reports the error
            if capture_count := len(self.review_queue.read_state().captures):
                logger.info("Loaded the review queue", extra={"captures": capture_count})

    async def _load(self, load: Callable[[int], Snapshot], version: int) -> Snapshot:
        """Wait outside the scheduler's queue and threads, which a stalled store would otherwise fill."""
        if self._loading_request_count >= self.settings.queue:
            raise OverloadedError(
                f"{self.settings.queue} requests are waiting for the store. Try again soon."
            )
        self._loading_request_count += 1
        try:
            return await asyncio.wait_for(asyncio.to_thread(load, version), LOAD_TIMEOUT_SECONDS)
        except TimeoutError:
            raise UnavailableError(
                f"Version {version} did not load within {LOAD_TIMEOUT_SECONDS} s. Check the stack's store."
            ) from None
        finally:
            self._loading_request_count -= 1

    def _watch_versions(self) -> None:
        """Follow the stack while idle too, so that metrics are current and the next request loads nothing."""
        while not self._stopped.is_set():
            if not self.stack.store.is_remote:  # the loader polls object storage on its own thread
                self.loader.poll()
            try:
                self._report_version()
            except Exception:
                logger.exception("Reporting the loaded version failed.")
            self._stopped.wait(POLL_SECONDS)

    def _report_version(self) -> None:
        snapshot, load_error = self.loader.snapshot, self.loader.load_error
        version = snapshot.version if snapshot else 0
        self.metrics.version.set(version)
        self.metrics.load_error.set(load_error is not None)
        if version == self._reported_version:
            return
        self._reported_version = version
        if snapshot:
            provider = self.loader.get_engine(snapshot.base).provider
            logger.info("Serving", extra={"version": version, "provider": provider})
        elif not load_error:
            logger.info(
                "The stack has no tasks yet. Train one with `dap train DIRECTORY`, or on the page at /."
            )
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # otherwise it keeps about 150 MB that loading has freed
