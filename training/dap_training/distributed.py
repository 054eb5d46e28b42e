"""Trains several tasks concurrently on Ray. Every node must be able to read the stack and the images."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from dap_serve.distributed.cluster import connect_to_ray
from dap_serve.engines.engine import create_engine
from dap_serve.stack.stack import Stack
from dap_serve.storage.store import make_absolute
from dap_training.data.index import read_index
from dap_training.result import TrainingResult

logger = logging.getLogger(__name__)


def train_on_ray(
    sources: list[Path], names: list[str], stack: Stack, address: str, **options: Any
) -> Iterator[TrainingResult]:
    """Yield the results in the order of `sources`, so that the version log is that of a sequential run."""
    with connect_to_ray(address):
        gpu_count = min(ray.cluster_resources().get("GPU", 0), 1) if options.get("device") != "cpu" else 0
        remote = ray.remote(num_cpus=1, num_gpus=gpu_count, scheduling_strategy="SPREAD")(_train_on_node)
        location = make_absolute(stack.location)
        futures = [
            remote.remote(source.absolute(), name, location, options)
            for source, name in zip(sources, names, strict=True)
        ]
        logger.info("Training %d tasks on Ray.", len(futures))
        for future in futures:
            yield ray.get(future)


def _train_on_node(source: Path, name: str, location: str, options: dict[str, Any]) -> TrainingResult:
    from dap_training.recipes.trainer import get_engine_device  # only the nodes need torch
    from dap_training.task import run_training

    base = Stack(location).base
    engine = create_engine(base, threads=1, bulk=True, device=get_engine_device(options.get("device")))
    index = read_index(source, options.pop("dataset_options"))
    return run_training(index, base, name=name, engine=engine, **options)
