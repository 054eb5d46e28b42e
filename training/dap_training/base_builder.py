"""Creates a stack's base."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from dap_export.graphs.base_graphs import compile_graphs
from dap_serve.engines.engine import create_engine
from dap_serve.errors import ConflictError, InvalidInputError
from dap_serve.formats.architecture import DEFAULT_BACKBONE, Ablation, Architecture, PaperVariant, RecipeName
from dap_serve.formats.base import PRECISIONS, Base, Precision
from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.stack.stack import Stack
from dap_serve.utils.progress import Progress, ignore_progress
from dap_training.backbones.loading import load_backbone
from dap_training.cache import compute_fingerprint, open_resume_cache
from dap_training.data.dataset import read_dataset
from dap_training.data.encoder import Encoder
from dap_training.data.index import Source, read_index
from dap_training.recipes.recipe import create_recipe
from dap_training.recipes.trainer import Trainer, get_engine_device, seed_torch, select_device


class _SpooledGraphs:
    """Holds the graphs in `directory` until the base exists, since they are twice the size of the weights."""

    def __init__(
        self, architecture: Architecture, stages: Iterable[dict[Precision, bytes]], directory: Path
    ) -> None:
        self.architecture, self._directory = architecture, directory
        self._stages = range(len(architecture.exit_depths) + 1)
        for stage, graphs in enumerate(stages):
            for precision in PRECISIONS:
                (directory / f"{stage}.{precision}").write_bytes(graphs.pop(precision))

    def read_graphs(self, precision: Precision) -> Iterator[bytes]:
        return ((self._directory / f"{stage}.{precision}").read_bytes() for stage in self._stages)

    def read_stages(self) -> Iterator[dict[Precision, bytes]]:
        for graphs in zip(*map(self.read_graphs, PRECISIONS), strict=True):
            yield dict(zip(PRECISIONS, graphs, strict=True))


def init_base(
    stack: Stack,
    source: Source | None = None,
    *,
    backbone: str = DEFAULT_BACKBONE,
    size: int | None = None,
    mean: tuple[float, float, float] | None = None,
    std: tuple[float, float, float] | None = None,
    pixel_range: tuple[float, float] | None = None,
    recipe: RecipeName = "default",
    paper_variant: PaperVariant | None = None,
    prompts: int = 10,
    token_pruning: float = 0,
    ablation: Ablation | None = None,
    epochs: int | None = None,
    seed: int = 0,
    device: str | None = None,
    max_minutes: float | None = None,
    dataset_options: DatasetOptions | None = None,
    progress: Progress = ignore_progress,
    cache: Path | None = None,
) -> Base:
    """Give an empty `stack` its permanent base, with a generator trained on `source` if one is given.

    The other parameters are the flags of `dap init`. Without `source`, the same arguments give the same
    base id on every machine. Intermediate results stay in the directory `cache`, if one is given.
    """
    if stack.has_base:
        raise ConflictError(
            f"The stack already has the base {stack.base}, which is permanent. Use a new --stack."
        )
    training_recipe = create_recipe(recipe, epochs=epochs, paper_variant=paper_variant, ablation=ablation)
    if training_recipe.requires_base_images and source is None:
        raise InvalidInputError(
            f"The {recipe} recipe trains its base on the first task. Give that task's images."
        )
    index = None if source is None else read_index(source, dataset_options).select_training_data()
    torch_device = select_device(device)
    stack.store.check_writable()

    progress("Loading the backbone", 0, 1)
    overrides = {"mean": mean, "std": std, "pixel_range": pixel_range}
    fields = training_recipe.get_architecture_defaults() | {
        name: value for name, value in overrides.items() if value is not None
    }
    with seed_torch(seed):
        vit, weights = load_backbone(
            backbone,
            size,
            training_recipe.default_size,
            recipe=recipe,
            prompts=prompts,
            token_pruning=token_pruning,
            **fields,
        )
    config, generator = vit.config, vit.generator.get_tensors()
    if not index:
        return Base.create(stack.store, config, weights, generator, compile_graphs(vit, progress))
    with (
        open_resume_cache(cache, stack.location, index.name, "base") as resume_cache,
        tempfile.TemporaryDirectory() as directory,
    ):
        graphs = _SpooledGraphs(config, compile_graphs(vit, progress), Path(directory))
        engine = create_engine(graphs, bulk=True, device=get_engine_device(device))
        model_id = compute_fingerprint(config.model_dump_json(), *weights.values())
        encoder = Encoder(engine, config, model_id, resume_cache, progress)
        dataset, _ = read_dataset(index, encoder, None, seed)
        trainer = Trainer(torch_device, seed, resume_cache, progress, max_minutes)
        trained = training_recipe.train_base_generator(vit, dataset, encoder, trainer)
        del vit, engine, encoder  # storing the weights takes two more copies of them
        dataset_id = dataset.id if trained else None
        return Base.create(
            stack.store, config, weights, trained or generator, graphs.read_stages(), dataset_id
        )
