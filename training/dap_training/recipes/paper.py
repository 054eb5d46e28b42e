"""The published recipe: one learned key per task, and prompts conditioned on a task embedding."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dap_export.graphs.base_graphs import load_vit
from dap_serve.decision.rule import apply_head
from dap_serve.decision.statistics import ClassStatistics
from dap_serve.formats.architecture import Ablation, PaperVariant
from dap_serve.formats.base import Base, Tensors
from dap_serve.formats.checkpoint import Head
from dap_serve.formats.stored_names import GENERATOR_TENSORS
from dap_serve.model.generator import PaperGenerator
from dap_serve.model.vit import Vit
from dap_training.cache import compute_fingerprint
from dap_training.data.dataset import Dataset
from dap_training.data.encoder import Encoder
from dap_training.recipes.recipe import AdaptedPass, RecipeResult
from dap_training.recipes.trainer import Schedule, Trainer, seed_torch

BATCH_SIZE = 128
MICRO_BATCH_SIZE = 16
LEARNING_RATE = 0.01
MATCHING_LOSS_WEIGHT = 0.1
INITIAL_HEAD_BIAS = -4.6
FROZEN_PARAMETERS = ("mlp", "mlp_bias")  # after the base's training


@dataclass(frozen=True)
class PaperRecipe:
    default_size: ClassVar[int] = 224
    options: ClassVar[tuple[str, ...]] = ("epochs", "paper_variant", "ablation")
    requires_base_images: ClassVar[bool] = True
    epochs: int = 5
    paper_variant: PaperVariant = "per-image"
    ablation: Ablation | None = None

    def get_architecture_defaults(self) -> dict[str, Any]:
        """The paper's inputs are in [0, 1], whatever the backbone was trained on."""
        return {
            "paper_variant": self.paper_variant,
            "ablation": self.ablation,
            "mean": (0, 0, 0),
            "std": (1, 1, 1),
        }

    def train_base_generator(self, vit: Vit, dataset: Dataset, encoder: Encoder, trainer: Trainer) -> Tensors:
        initial = vit.generator.get_tensors()
        queries = encoder.encode_examples(dataset.examples, initial, "Computing queries")
        generator, *_ = self._train(vit, dataset, queries, encoder, trainer, trains_mlp=True)
        return generator | {(name := GENERATOR_TENSORS["prompts_enabled"]): initial[name]}

    def train_task(
        self, base: Base, dataset: Dataset, queries: np.ndarray, encoder: Encoder, trainer: Trainer
    ) -> RecipeResult:
        generator, head, key = self._train(
            load_vit(base), dataset, queries, encoder, trainer, trains_mlp=False
        )
        counts = np.bincount(dataset.labels)
        statistics = ClassStatistics(
            counts, np.tile(key, (len(counts), 1)), np.zeros((len(key),) * 2, np.float32)
        )
        validation = dataset.select_examples(np.flatnonzero(dataset.is_validation))
        probabilities = apply_head(encoder.encode_examples(validation, generator, "Validating"), head)
        return RecipeResult(
            queries[:, None],
            statistics,
            head=Head(np.zeros_like(head.weight), np.zeros_like(head.bias)),  # the first pass only matches
            first_pass_probabilities=np.full_like(probabilities, 1 / len(counts)),
            served_probabilities=probabilities,
            generator_note="It follows the paper, with two passes for every image.",
            adapted_pass=AdaptedPass(generator, head, threshold=1, weight=1),
        )

    def _train(
        self,
        vit: Vit,
        dataset: Dataset,
        queries: np.ndarray,
        encoder: Encoder,
        trainer: Trainer,
        *,
        trains_mlp: bool,
    ) -> tuple[Tensors, Head, np.ndarray]:
        """Return the generator, head and key [d] that minimize cross-entropy - 0.1 · cos(query, key)."""
        rows, config, device = np.flatnonzero(~dataset.is_validation), vit.config, trainer.device
        step_count = self.epochs * math.ceil(len(rows) / BATCH_SIZE)
        schedule = Schedule(
            rows, BATCH_SIZE, MICRO_BATCH_SIZE, step_count, step_count, lambda *_: LEARNING_RATE
        )
        tensors = vit.generator.get_tensors().values()
        run_id = compute_fingerprint(
            dataset.id, queries[0], config.model_dump_json(), str(trains_mlp), *tensors
        )
        vit, load_images = trainer.copy_to_device(vit), trainer.create_image_loader(dataset, encoder)
        generator = vit.generator
        assert isinstance(generator, PaperGenerator)
        with seed_torch(trainer.seed, int(dataset.id[:8], 16)):
            head = nn.Linear(config.width, len(dataset.label_names))
            nn.init.normal_(head.weight, std=(2 / len(dataset.label_names)) ** 0.5)
            # All tasks' logits compete, and the heads on a format-1 base started at zero.
            nn.init.constant_(head.bias, INITIAL_HEAD_BIAS if config.paper_variant else 0)
            key = nn.Parameter((0.01 * torch.rand(config.width)).to(device))
            if hasattr(generator, "embedding"):
                generator.embedding.data.copy_(torch.randn(generator.embedding.shape))
        head.to(device)
        generator.prompts_enabled.fill_(1)
        for name, parameter in generator.named_parameters():
            if name in FROZEN_PARAMETERS:
                parameter.requires_grad_(trains_mlp)
        trained = [parameter for parameter in generator.parameters() if parameter.requires_grad]
        labels, plain_queries = (
            torch.tensor(dataset.labels, device=device),
            torch.tensor(queries, device=device),
        )

        def compute_loss(rows: list[int]) -> Tensor:
            with trainer.autocast():
                prompted_queries = vit(load_images(rows))[-1]
            similarity = F.cosine_similarity(plain_queries[rows], key[None]).sum()
            return (
                F.cross_entropy(head(prompted_queries), labels[rows], reduction="sum")
                - MATCHING_LOSS_WEIGHT * similarity
            )

        optimizer = torch.optim.Adam([*trained, *head.parameters(), key], betas=(0.9, 0.9), amsgrad=True)
        trainer.run(
            "Training the shared MLP" if trains_mlp else "Training prompts",
            run_id,
            optimizer,
            schedule,
            compute_loss,
        )
        weight, bias, key_values = (tensor.detach().cpu().numpy() for tensor in (head.weight, head.bias, key))
        return generator.get_tensors(), Head(weight, bias), key_values
