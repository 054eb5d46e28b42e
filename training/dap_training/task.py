"""Trains one task, from a base and that task's images alone."""

import logging
from pathlib import Path

from dap_serve.engines.engine import Engine, create_engine
from dap_serve.formats.base import Base
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.record import require_name
from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.stack.stack import Stack
from dap_serve.utils.progress import Progress, ignore_progress
from dap_training.cache import open_resume_cache
from dap_training.checkpoint_writer import create_checkpoint, select_calibration_rows
from dap_training.data.dataset import read_dataset
from dap_training.data.encoder import Encoder
from dap_training.data.index import Source, read_index
from dap_training.data.suspects import find_suspects
from dap_training.recipes.recipe import create_recipe
from dap_training.recipes.trainer import Trainer, get_engine_device, select_device
from dap_training.result import TrainingResult

logger = logging.getLogger(__name__)


def train_task(
    source: Source,
    stack: Stack,
    *,
    name: str | None = None,
    quick: bool = False,
    seed: int = 0,
    device: str | None = None,
    max_minutes: float | None = None,
    dataset_options: DatasetOptions | None = None,
) -> Checkpoint:
    """Train a task on the labelled images of `source`, and return its checkpoint for `stack.add`.

    An empty `stack` first gets the default base, which is permanent. `name` defaults to the source's.
    `quick` trains no generator, and `max_minutes` sets the time for training one. `device` is a torch device.
    """
    index = read_index(source, dataset_options)
    name = require_name(index.name if name is None else name)
    if not stack.has_base:
        from dap_training.base_builder import init_base  # imports timm and onnxscript, which takes seconds

        init_base(stack, None if quick else index, seed=seed, device=device, max_minutes=max_minutes)
    result = run_training(
        index, stack.base, name=name, quick=quick, seed=seed, device=device, max_minutes=max_minutes
    )
    for reason in result.skipped:
        logger.warning("Skipped: %s", reason)
    return result.checkpoint


def run_training(
    source: Source,
    base: Base,
    *,
    name: str,
    quick: bool = False,
    epochs: int | None = None,
    seed: int = 0,
    device: str | None = None,
    max_minutes: float | None = None,
    progress: Progress = ignore_progress,
    cache: Path | None = None,
    engine: Engine | None = None,
) -> TrainingResult:
    """`train_task` on a given base. Intermediate results stay in the directory `cache`, if one is given."""
    recipe, name = create_recipe(base.architecture.recipe, quick=quick, epochs=epochs), require_name(name)
    index, torch_device = read_index(source).select_training_data(), select_device(device)
    with open_resume_cache(cache, base.id, name) as resume_cache:
        engine = engine or create_engine(base, bulk=True, device=get_engine_device(device))
        encoder = Encoder(engine, base.architecture, base.id, resume_cache, progress)
        dataset, features = read_dataset(index, encoder, base.generator, seed)
        exit_queries, queries = encoder.split_features(features)
        trainer = Trainer(torch_device, seed, resume_cache, progress, max_minutes)
        result = recipe.train_task(base, dataset, queries, encoder, trainer)
    return TrainingResult(
        checkpoint=create_checkpoint(name, base, dataset, result, exit_queries),
        calibration_image_names=[
            example.name for example in dataset.select_examples(select_calibration_rows(dataset))
        ],
        skipped=dataset.skipped,
        suspects=find_suspects(dataset, queries),
        generator_note=result.generator_note,
    )
