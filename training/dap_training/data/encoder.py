"""Computes and caches queries with the serving engine, so that training sees what serving will see."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dap_serve.engines.engine import Engine, QueryReader, read_precomputed
from dap_serve.errors import InvalidInputError
from dap_serve.formats.architecture import Architecture
from dap_serve.formats.base import COMPILER_VERSION, Tensors
from dap_serve.inference.batches import map_batches
from dap_serve.utils.blas import single_threaded_blas
from dap_serve.utils.progress import Progress, log_estimated_time, track_progress
from dap_training.cache import ResumeCache, compute_fingerprint
from dap_training.data.index import Example

TIMED_BATCH_COUNT = 4  # per thread, to estimate a stage's duration


class Encoder:
    """An `Engine` that caches every stage's query. `model_id` identifies the backbone's weights.

    A feature vector is an image's exit queries followed by its full-depth query.
    """

    def __init__(
        self,
        engine: Engine,
        config: Architecture,
        model_id: str,
        cache: ResumeCache | dict[str, bytes],
        progress: Progress,
    ) -> None:
        self.engine, self.config, self.cache, self.progress = engine, config, cache, progress
        self.provider, self.precision, self.exit_count = engine.provider, engine.precision, engine.exit_count
        self.batch_size, self.max_concurrency = engine.batch_size, engine.max_concurrency
        self._model_id = f"{model_id} {engine.precision} {engine.exit_count} {COMPILER_VERSION}"
        self._generator_ids: dict[int, tuple[str, Tensors]] = {}  # the reference prevents reuse of an id()

    def encode(self, pixels: np.ndarray, generator: Tensors) -> QueryReader:
        exit_queries, queries = self.split_features(self.compute_features(pixels, generator))
        return read_precomputed([*exit_queries.swapaxes(0, 1), queries])

    def compute_features(self, pixels: np.ndarray, generator: Tensors) -> np.ndarray:
        """uint8 [N, size, size, 3] → [N, exits · width + D]."""
        if id(generator) not in self._generator_ids:
            tensors = (generator[name] for name in sorted(generator))
            self._generator_ids[id(generator)] = compute_fingerprint(self._model_id, *tensors), generator
        keys = [compute_fingerprint(self._generator_ids[id(generator)][0], image) for image in pixels]
        values = {key: self.cache.get(key) or b"" for key in keys}
        if missing := [row for row, key in enumerate(keys) if not values[key]]:
            read_queries, rows = self.engine.encode(pixels[missing], generator), np.arange(len(missing))
            features = np.hstack([read_queries(stage, rows) for stage in range(self.exit_count + 1)])
            computed = {keys[row]: vector.tobytes() for row, vector in zip(missing, features, strict=True)}
            self.cache.update(computed)
            values |= computed
        return np.stack([np.frombuffer(values[key], np.float32) for key in keys])

    def split_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the exit queries [N, exits, width] and the full-depth queries [N, D]."""
        exit_queries, queries = np.split(features, [self.exit_count * self.config.width], axis=1)
        return exit_queries.reshape(len(features), self.exit_count, self.config.width), queries

    def read_pixels(self, example: Example) -> np.ndarray:
        return example.read_pixels(self.config.size, self.config.pixel_range)

    def map_images[Result](
        self, examples: Sequence[Example], stage: str, process: Callable[[np.ndarray], Sequence[Result]]
    ) -> Iterator[Result | InvalidInputError]:
        """Yield each example's result of `process`, which takes a batch of pixels, or its decoding error."""

        results = map_batches(examples, self.read_pixels, process, self)
        start_time, timed_count = time.monotonic(), TIMED_BATCH_COUNT * self.max_concurrency * self.batch_size
        with single_threaded_blas:
            for count, result in enumerate(track_progress(results, self.progress, stage, len(examples)), 1):
                if count == timed_count:
                    log_estimated_time(stage, (time.monotonic() - start_time) * len(examples) / count)
                yield result

    def encode_examples(
        self,
        examples: Sequence[Example],
        generator: Tensors,
        stage: str,
        create_views: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Return the full-depth queries [n, D] of previously readable images, or of views of their pixels."""

        def process(pixels: np.ndarray) -> list[np.ndarray]:
            features = self.compute_features(create_views(pixels) if create_views else pixels, generator)
            return list(self.split_features(features)[1])

        queries = np.empty((len(examples), self.config.query_width), np.float32)
        for row, result in enumerate(self.map_images(examples, stage, process)):
            if isinstance(result, InvalidInputError):
                raise InvalidInputError(
                    f"A file changed during training: {result} Run the command again to resume."
                )
            queries[row] = result
        return queries
