"""The default recipe: closed-form heads, with a zoom view and a task generator if they validate."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dap_serve.decision.rule import mix_head, needs_adapted_pass
from dap_serve.decision.zoom import create_zoom_views
from dap_serve.formats.base import Base, Tensors
from dap_serve.model.vit import Vit
from dap_training.data.dataset import Dataset
from dap_training.data.encoder import Encoder
from dap_training.recipes.generator import train_generator
from dap_training.recipes.head import (
    HeadFit,
    compute_losses,
    fit_generator_threshold,
    fit_generator_weight,
    fit_head,
    is_significantly_lower,
)
from dap_training.recipes.recipe import AdaptedPass, RecipeResult
from dap_training.recipes.trainer import Trainer

MIN_BASE_IMAGES = 100
BASE_SAMPLE_SIZE = 160  # images that test the zoom view and initialize the head, for the base generator
BASE_FULL_RATE_STEP_COUNT = 120
BASE_STEP_LIMITS = {"cpu": BASE_FULL_RATE_STEP_COUNT, "cuda": 4000}
TASK_STEP_LIMITS = {"cpu": 180, "cuda": 4000}
BASE_LEARNING_RATE, TASK_LEARNING_RATE = 0.003, 0.01
MIN_VALIDATION_IMAGES = 50  # to evaluate a task generator
MIN_VALIDATION_LOSS = 0.1  # below this, a task generator cannot gain enough to be worth training
MIN_ZOOM_HARM = 0.02  # the increase in validation loss at which the zoom view is omitted
MAX_ROTATION_LOSS_RATIO = 1.2  # of rotated to upright validation images, to train on rotated ones
VIEWS = (None, create_zoom_views)  # the `create_views` of each view; None is the unchanged image

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DefaultRecipe:
    default_size: ClassVar[int] = 160
    options: ClassVar[tuple[str, ...]] = ("quick",)
    requires_base_images: ClassVar[bool] = False
    quick: bool = False

    def get_architecture_defaults(self) -> dict[str, Any]:
        return {}

    def train_base_generator(
        self, vit: Vit, dataset: Dataset, encoder: Encoder, trainer: Trainer
    ) -> Tensors | None:
        label_count = len(dataset.label_names)
        if label_count < 2 or len(dataset.examples) < MIN_BASE_IMAGES:
            logger.info(
                "The base generator is not trained: that takes %d images of 2 labels.", MIN_BASE_IMAGES
            )
            return None
        training_rows = dataset.interleave_labels(~dataset.is_validation)[
            : max(BASE_SAMPLE_SIZE, 2 * label_count)
        ]
        rows = np.r_[training_rows, dataset.interleave_labels(dataset.is_validation)[: BASE_SAMPLE_SIZE // 4]]
        examples, generator = dataset.select_examples(rows), vit.generator.get_tensors()
        views = [
            encoder.encode_examples(examples, generator, "Sampling images", create_views)
            for create_views in VIEWS
        ]
        queries, _ = _select_views(np.stack(views, 1), dataset.labels[rows], dataset.is_validation[rows])
        sample = views[0][: len(training_rows)], dataset.labels[training_rows]
        stage = "Training the base generator"
        return train_generator(
            vit,
            dataset,
            encoder,
            trainer,
            sample,
            stage=stage,
            step_limits=BASE_STEP_LIMITS,
            compute_peak_learning_rate=_compute_base_peak_learning_rate,
            augments=queries.shape[1] > 1,
        )

    def train_task(
        self, base: Base, dataset: Dataset, queries: np.ndarray, encoder: Encoder, trainer: Trainer
    ) -> RecipeResult:
        if self.quick:
            queries, fit = queries[:, None], fit_head(queries[:, None], dataset.labels, dataset.is_validation)
        else:
            zoom_queries = encoder.encode_examples(
                dataset.examples, base.generator, "Reading zoom views", create_zoom_views
            )
            queries, fit = _select_views(
                np.stack([queries, zoom_queries], 1), dataset.labels, dataset.is_validation
            )
        validation_labels, probabilities = dataset.labels[dataset.is_validation], fit.served_probabilities
        losses, adapted_pass = compute_losses(probabilities, validation_labels), None
        reason = self._find_reason_to_skip_generator(base, dataset, losses)
        note = f"It uses the base generator: {reason or 'a task generator was no better'}."
        if not reason:
            generator, adapted = _train_task_generator(base, dataset, queries, encoder, trainer)
            weight = fit_generator_weight(probabilities, adapted.first_pass_probabilities, validation_labels)
            adapted_probabilities = mix_head(probabilities, adapted.first_pass_probabilities, weight)
            threshold = fit_generator_threshold(probabilities, adapted_probabilities, validation_labels)
            adapted_losses = compute_losses(adapted_probabilities, validation_labels)
            if threshold is not None and is_significantly_lower(adapted_losses, losses, 1):
                is_adapted = needs_adapted_pass(probabilities.max(1, keepdims=True), threshold)
                probabilities = np.where(is_adapted, adapted_probabilities, probabilities)
                adapted_pass = AdaptedPass(generator, adapted.head, threshold, weight)
                note = f"It has a task generator, for the {is_adapted.mean():.0%} least confident images."
        return RecipeResult(
            queries, fit.statistics, fit.head, fit.first_pass_probabilities, probabilities, note, adapted_pass
        )

    def _find_reason_to_skip_generator(self, base: Base, dataset: Dataset, losses: np.ndarray) -> str | None:
        if self.quick:
            return "--quick trains no generator"
        if base.info.dataset == dataset.id:
            return "that was trained on these images"
        if len(losses) < MIN_VALIDATION_IMAGES:
            return f"evaluating a task generator takes {MIN_VALIDATION_IMAGES} validation images"
        if losses.mean() < MIN_VALIDATION_LOSS:
            return "its validation loss is already low"
        return None


def _compute_base_peak_learning_rate(step_count: int) -> float:
    """Return the base generator's peak learning rate, such that its product with `step_count` is bounded.

    A base generator that fits the first task's labels closely is worse for the labels of all later tasks.
    """
    return BASE_LEARNING_RATE * min(BASE_FULL_RATE_STEP_COUNT / step_count, 1)


def _select_views(
    queries: np.ndarray, labels: np.ndarray, is_validation: np.ndarray
) -> tuple[np.ndarray, HeadFit]:
    """Return `queries` [n, 2, D] and their head, or the first view's if the zoom view is harmful.

    It is where labels differ at the edge of the image, or by left and right.
    """
    fits = [fit_head(queries[:, :view_count], labels, is_validation) for view_count in (1, 2)]
    one_view, two_views = (compute_losses(fit.served_probabilities, labels[is_validation]) for fit in fits)
    view_count = 1 if is_significantly_lower(one_view + MIN_ZOOM_HARM, two_views, 2) else 2
    return queries[:, :view_count], fits[view_count - 1]


def _is_rotation_invariant(base: Base, dataset: Dataset, queries: np.ndarray, encoder: Encoder) -> bool:
    """Return whether a head that is fitted to `queries` [n, 1, D] also suits images rotated by 90°.

    It does for images without an upright direction, such as those of a satellite or a microscope.
    """
    rows, rotated_queries = np.flatnonzero(dataset.is_validation), queries.copy()
    rotated_queries[rows, 0] = encoder.encode_examples(
        dataset.select_examples(rows), base.generator, "Reading rotated views", partial(np.rot90, axes=(1, 2))
    )
    fits = (fit_head(values, dataset.labels, dataset.is_validation) for values in (queries, rotated_queries))
    upright, rotated = (
        compute_losses(fit.first_pass_probabilities, dataset.labels[rows]).mean() for fit in fits
    )
    return bool(rotated < MAX_ROTATION_LOSS_RATIO * upright)


def _train_task_generator(
    base: Base, dataset: Dataset, queries: np.ndarray, encoder: Encoder, trainer: Trainer
) -> tuple[Tensors, HeadFit]:
    from dap_export.graphs.base_graphs import load_vit  # imports onnxscript, which takes seconds

    rows, view_count = np.flatnonzero(~dataset.is_validation), queries.shape[1]
    sample, stage = (queries[rows, 0], dataset.labels[rows]), "Training the task generator"
    generator = train_generator(
        load_vit(base),
        dataset,
        encoder,
        trainer,
        sample,
        stage=stage,
        step_limits=TASK_STEP_LIMITS,
        compute_peak_learning_rate=lambda step_count: TASK_LEARNING_RATE,
        augments=view_count > 1,
        rotates=_is_rotation_invariant(base, dataset, queries[:, :1], encoder),
    )
    views = [
        encoder.encode_examples(dataset.examples, generator, "Evaluating the task generator", create_views)
        for create_views in VIEWS[:view_count]
    ]
    return generator, fit_head(np.stack(views, 1), dataset.labels, dataset.is_validation)
