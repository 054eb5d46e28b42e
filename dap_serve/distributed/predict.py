"""Bulk prediction with Ray Data, into Parquet. Every node needs access to the stack, images and output."""

import itertools
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa
import ray
import ray.data  # sets its log level on import, which must precede the level that is set below
from pyarrow import fs

from dap_serve.distributed.cluster import connect_to_ray
from dap_serve.errors import ConflictError, CorruptDataError, InvalidInputError
from dap_serve.formats.base import Precision
from dap_serve.image_files import find_images, has_image_suffix, is_ignored_name
from dap_serve.inference.batches import map_batches
from dap_serve.inference.classifier import Classifier
from dap_serve.inference.snapshot import Snapshot
from dap_serve.schemas.predictions import Prediction, Score, serialize_row
from dap_serve.stack.stack import Stack
from dap_serve.storage.store import Store, make_absolute, open_store
from dap_serve.utils.text import escape_surrogates

_EXAMPLE_ROW = serialize_row("", Prediction("", 0.0, "", False, [Score("", 0.0)], False, False, 0), 0)
SCHEMA = pa.Table.from_pylist([_EXAMPLE_ROW | {"error": ""}]).schema
BLOCK_ROWS = 128  # a few seconds of work, which is repeated if its worker is killed
MAX_BLOCKS = 10_000
FILE_ROWS = 100_000


@dataclass(frozen=True)
class BulkResult:
    row_count: int
    error_count: int
    version: int


def predict_on_ray(
    stack: Stack,
    paths: list[str],
    output_location: str,
    address: str,
    *,
    top: int,
    task: str | None,
    precision: Precision | None,
    version: int | None = None,
) -> BulkResult:
    """Classify `paths` with `version`, by default the newest, and write Parquet files and then `_SUCCESS`.

    Args:
        paths: Image files, directories and s3:// prefixes.
        output_location: An empty or missing directory, or an s3:// prefix.
        address: The Ray cluster's address, or `local`.
    """
    version = (
        Classifier(stack, version=version or stack.version, precision=precision).get_snapshot(task).version
    )
    filesystem, output_directory = fs.FileSystem.from_uri(make_absolute(output_location))
    if filesystem.get_file_info(fs.FileSelector(output_directory, allow_not_found=True)):
        raise ConflictError(
            f"{output_location} is not empty, so old rows would mix with new ones. Choose another --out."
        )
    # As bytes, because file names need not be valid Unicode.
    names = [os.fsencode(name) for path in paths for name in _iter_images(path)]
    worker_arguments = (make_absolute(stack.location), version, precision, top, task, Path.cwd())
    with connect_to_ray(address), redirect_stdout(sys.stderr):  # Ray prints its progress
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        resources = ray.cluster_resources()
        gpu_count = int(resources.get("GPU", 0))
        block_count = min(math.ceil(len(names) / BLOCK_ROWS), MAX_BLOCKS)
        worker_count = min(gpu_count or int(resources.get("CPU", 1)), block_count)
        predictions = (
            ray.data.from_items(names, override_num_blocks=block_count)
            .map_batches(
                _Worker,
                fn_constructor_args=worker_arguments,
                batch_size=max(len(names) // block_count, 1),  # one block; Ray requires a size with num_gpus
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(
                    min_size=1, max_size=worker_count, initial_size=worker_count
                ),
                num_cpus=1,
                num_gpus=min(gpu_count, 1),
            )
            .materialize()  # releases the actors' CPUs for the write tasks
        )
        predictions.write_parquet(output_directory, filesystem=filesystem, min_rows_per_file=FILE_ROWS)
        batches = predictions.iter_batches(batch_format="pyarrow")
        error_count = sum(len(batch) - batch["error"].null_count for batch in batches)
        row_count = predictions.count()
    filesystem.open_output_stream(f"{output_directory}/_SUCCESS").close()
    return BulkResult(row_count, error_count, version)


def _iter_images(location: str) -> Iterator[str]:
    if "://" not in location:
        return map(str, find_images([Path(location)]))
    keys = map(PurePosixPath, open_store(location).iter_keys())  # type: ignore[attr-defined]
    image_keys = (
        key
        for key in keys
        if (has_image_suffix(key) or not key.suffix) and not any(map(is_ignored_name, key.parts))
    )
    if (first_key := next(image_keys, None)) is None:
        raise InvalidInputError(f"{location} contains no images.")
    return (f"{location.rstrip('/')}/{key}" for key in itertools.chain([first_key], image_keys))


class _Worker:
    """A Ray actor. `cwd` is the driver's working directory, where relative paths start."""

    def __init__(
        self, stack: str, version: int, precision: Precision | None, top: int, task: str | None, cwd: Path
    ) -> None:
        self.classifier = Classifier(stack, version=version, precision=precision, threads=1)
        self.snapshot: Snapshot = self.classifier.get_snapshot(task)
        self.top, self.cwd = top, cwd

    def __call__(self, batch: pa.Table) -> pa.Table:
        names = [os.fsdecode(name) for name in batch["item"].to_pylist()]
        classify = partial(self.classifier.classify_pixels, self.snapshot, top=self.top)
        results = map_batches(names, self._read_pixels, classify, self.classifier.engine)
        rows = [
            serialize_row(escape_surrogates(name), result, self.snapshot.version)
            for result, name in zip(results, names, strict=True)
        ]
        return pa.Table.from_pylist(rows, SCHEMA)

    def _read_pixels(self, name: str) -> np.ndarray:
        """An unreachable store fails the job instead of the row, because the image may be valid."""
        image: bytes | Path = self.cwd / name
        if name.startswith("s3://"):
            bucket, _, key = name.removeprefix("s3://").partition("/")
            try:
                image = _open_bucket(bucket).get(key)
            except CorruptDataError:
                raise InvalidInputError(f"{name} no longer exists.") from None
        return self.snapshot.read_pixels(image, name=escape_surrogates(name))


@cache
def _open_bucket(name: str) -> Store:
    return open_store(f"s3://{name}")
