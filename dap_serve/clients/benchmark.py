"""Measures the latency and the throughput of classification, from file to label."""

import itertools
import math
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image
from pydantic import BaseModel

from dap_serve.errors import InvalidInputError
from dap_serve.formats.base import Precision
from dap_serve.inference.classifier import Classifier
from dap_serve.schemas.predictions import Prediction
from dap_serve.stack.stack import Stack
from dap_serve.utils.concurrency import get_cpu_count

DEFAULT_SECONDS = 10
SYNTHETIC_IMAGE_COUNT = 16
SYNTHETIC_IMAGE_SIZE = (640, 480)

type PredictionStream = Callable[[Iterable[Path]], Iterator[Prediction | InvalidInputError]]


class BenchmarkResult(BaseModel, frozen=True):
    version: int
    provider: str
    precision: str
    threads: int | None  # None for a service, which does not report them
    latency_ms: dict[str, float]  # p50, p95 and p99, of one image at a time
    latency_samples: int
    images_per_second: float  # with `concurrency` batches or requests in flight
    concurrency: int
    images: int  # the distinct files that were classified; the shares are of these
    early_exit_share: float
    second_pass_share: float
    skipped: list[str]  # the error of each unreadable file


def benchmark_stack(
    stack: Stack, paths: Iterable[Path], seconds: float, precision: Precision | None
) -> BenchmarkResult:
    """Measure `stack` in this process, on the image files `paths` in a shuffled order.

    Latency and throughput each take half of `seconds`, and each uses the engine mode that suits it.
    """
    run = BenchmarkRun(paths, seconds)
    classifier = Classifier(stack, precision=precision)
    run.measure_latency(classifier.stream)
    version = classifier.get_snapshot().version
    classifier = Classifier(stack, version=version, precision=precision, bulk=True)
    engine = classifier.engine
    run.measure_throughput(classifier.stream)
    return run.create_result(
        version, engine.provider, engine.precision, get_cpu_count(), engine.max_concurrency
    )


@contextmanager
def create_synthetic_images() -> Iterator[list[Path]]:
    """Yield the paths of temporary JPEG files with smooth random content."""
    contents = np.random.default_rng(0).integers(0, 256, (SYNTHETIC_IMAGE_COUNT, 24, 32, 3), np.uint8)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.jpg") for index in range(SYNTHETIC_IMAGE_COUNT)]
        for path, pixels in zip(paths, contents, strict=True):
            Image.fromarray(pixels).resize(SYNTHETIC_IMAGE_SIZE).save(path)
        yield paths


class BenchmarkRun:
    """Measures latency and then throughput. An unreadable file is recorded, and counts toward no figure."""

    def __init__(self, paths: Iterable[Path], seconds: float) -> None:
        if not 0 < seconds < math.inf:
            raise InvalidInputError(f"seconds is {seconds}, but must be a positive number.")
        self.paths, self.phase_seconds = list(dict.fromkeys(paths)), seconds / 2
        if not self.paths:
            raise InvalidInputError("paths is empty, but must name at least one image.")
        random.Random(0).shuffle(self.paths)  # a directory is sorted by label, and a run may not finish it
        self.predictions: dict[Path, Prediction] = {}
        self.errors: dict[Path, InvalidInputError] = {}
        self.latencies: list[float] = []
        self.images_per_second = 0.0

    def measure_latency(self, stream: PredictionStream) -> None:
        # The warm-up, which also finds the first readable file.
        if not any(self._record_result(path, *stream([path])) for path in self.paths):
            raise self.errors[self.paths[0]]
        for path in self._iter_paths():
            start_time = time.perf_counter()
            (result,) = stream([path])
            seconds = time.perf_counter() - start_time
            if self._record_result(path, result):
                self.latencies.append(seconds)

    def measure_throughput(self, stream: PredictionStream) -> None:
        start_time = time.perf_counter()
        paths, result_paths = itertools.tee(self._iter_paths())
        count = sum(map(self._record_result, result_paths, stream(paths), strict=True))
        self.images_per_second = count / (time.perf_counter() - start_time)

    def create_result(
        self, version: int, provider: str, precision: str, threads: int | None, concurrency: int
    ) -> BenchmarkResult:
        predictions = self.predictions.values()
        return BenchmarkResult(
            version=version,
            provider=provider,
            precision=precision,
            threads=threads,
            latency_ms={f"p{rank}": 1000 * np.percentile(self.latencies, rank) for rank in (50, 95, 99)},
            latency_samples=len(self.latencies),
            images_per_second=self.images_per_second,
            concurrency=concurrency,
            images=len(predictions),
            early_exit_share=fmean(prediction.early_exit for prediction in predictions),
            second_pass_share=fmean(prediction.second_pass for prediction in predictions),
            skipped=list(map(str, self.errors.values())),
        )

    def _iter_paths(self) -> Iterator[Path]:
        """Cycle through the files that have not failed for `phase_seconds`. Yield at least one."""
        deadline = time.perf_counter() + self.phase_seconds
        for path in itertools.cycle(self.paths):
            if len(self.errors) == len(self.paths):  # the readable files were deleted during the run
                raise self.errors[path]
            if path not in self.errors:
                yield path
                if time.perf_counter() > deadline:
                    return

    def _record_result(self, path: Path, result: Prediction | InvalidInputError) -> bool:
        """Return whether `result` is a prediction."""
        if isinstance(result, InvalidInputError):
            self.errors[path] = result
            return False
        self.predictions[path] = result
        return True
