"""Serializes a trained task as a checkpoint."""

import io

import numpy as np
import torch

from dap_serve.decision.statistics import ClassStatistics, pack_triangle
from dap_serve.formats.base import Base
from dap_serve.formats.checkpoint import Checkpoint, CheckpointInfo
from dap_serve.formats.stored_names import CHECKPOINT_GENERATOR_PREFIX, CHECKPOINT_TENSORS
from dap_training.data.dataset import Dataset
from dap_training.recipes.recipe import RecipeResult

MAX_CALIBRATION_IMAGES = 256


def select_calibration_rows(dataset: Dataset) -> np.ndarray:
    return dataset.interleave_labels(dataset.is_validation)[:MAX_CALIBRATION_IMAGES]


def create_checkpoint(
    name: str, base: Base, dataset: Dataset, result: RecipeResult, exit_queries: np.ndarray
) -> Checkpoint:
    """`exit_queries` is [n, exits, width]."""
    _, exit_count, exit_width = exit_queries.shape
    is_correct = result.served_probabilities.argmax(1) == dataset.labels[dataset.is_validation]
    info = CheckpointInfo(
        format=CheckpointInfo.FORMAT,
        name=name,
        labels=dataset.label_names,
        base=base.id,
        backbone=str(base.architecture),
        image_count=len(dataset.examples),
        view_count=result.queries.shape[1],
        validation_image_count=len(is_correct),
        accuracy=float(is_correct.mean()) if len(is_correct) else None,
        generator_threshold=result.adapted_pass.threshold if result.adapted_pass else None,
        generator_weight=result.adapted_pass.weight if result.adapted_pass else 1,
        exit_count=exit_count,
        base_info=base.info,
    )
    rows = select_calibration_rows(dataset)
    validation_rows = dataset.is_validation.cumsum()[rows] - 1
    exits = [ClassStatistics.from_queries(queries, dataset.labels) for queries in exit_queries.swapaxes(0, 1)]
    tensors = {
        "counts": result.statistics.counts,
        "means": result.statistics.means,
        "scatter": pack_triangle(result.statistics.scatter),
        "head_weight": result.head.weight,
        "head_bias": result.head.bias,
        "calibration_queries": result.queries[rows].astype(np.float16),
        "calibration_labels": dataset.labels[rows],
        "calibration_likelihoods": result.first_pass_probabilities[validation_rows, dataset.labels[rows]],
        "calibration_predictions": result.served_probabilities[validation_rows].argmax(1),
        "calibration_confidences": result.served_probabilities[validation_rows].max(1),
        "calibration_exit_queries": exit_queries[rows].astype(np.float16),
        "exit_means": np.array([statistics.means for statistics in exits], np.float32).reshape(
            exit_count, len(info.labels), exit_width
        ),
        "exit_scatters": np.array(
            [pack_triangle(statistics.scatter) for statistics in exits], np.float32
        ).reshape(exit_count, exit_width * (exit_width + 1) // 2),
    }
    generator = {}
    if adapted_pass := result.adapted_pass:
        tensors |= {
            "adapted_head_weight": adapted_pass.head.weight,
            "adapted_head_bias": adapted_pass.head.bias,
        }
        generator = {
            CHECKPOINT_GENERATOR_PREFIX + name: values for name, values in adapted_pass.generator.items()
        }
    stored = {CHECKPOINT_TENSORS[name]: values for name, values in tensors.items()} | generator
    content = info.model_dump(mode="json") | {
        "tensors": {name: torch.tensor(values).contiguous() for name, values in stored.items()}
    }
    torch.save(content, buffer := io.BytesIO())
    return Checkpoint(buffer.getvalue())
