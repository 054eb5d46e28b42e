"""Fits a head in closed form, and scores it on the validation images."""

from dataclasses import dataclass

import numpy as np

from dap_serve.decision.calibration import fit_head_weights, fit_logit_scale, fit_rare_label_margins
from dap_serve.decision.rule import Prototypes, apply_head, compute_similarities, needs_zoom_pass
from dap_serve.decision.statistics import ClassStatistics, fit_prototypes
from dap_serve.formats.checkpoint import Head

ADAPTED_PASS_COST = 0.05  # the mean loss that an adapted pass must save to be worth its time


@dataclass(frozen=True)
class HeadFit:
    """The probabilities [V, L] are of the validation images, from a head fitted without them."""

    statistics: ClassStatistics  # of all images
    head: Head  # fitted to all images
    first_pass_probabilities: np.ndarray
    served_probabilities: np.ndarray  # after the zoom pass, where that applies


def fit_head(queries: np.ndarray, labels: np.ndarray, is_validation: np.ndarray) -> HeadFit:
    """Fit to `queries` [n, views, D]: the logits are the scaled whitened cosines to each label's mean.

    The mean norm of a whitened query replaces each query's own norm, which keeps the head linear.
    """
    statistics, view_count = ClassStatistics.from_queries(queries, labels), queries.shape[1]
    validation, validation_labels = queries[is_validation], labels[is_validation]
    held_out = fit_prototypes(statistics.subtract(validation, validation_labels), view_count)
    norm = compute_similarities((validation if len(validation) else queries)[:, 0], held_out).norms.mean()
    unit_head = _create_head(held_out, 1 / norm)
    cosines = validation[:, 0] @ unit_head.weight.T + unit_head.bias
    is_correct = validation_labels[:, None] == np.arange(len(statistics.counts))
    scale = fit_logit_scale(cosines, is_correct)
    margins = fit_rare_label_margins(
        cosines, is_correct, statistics.counts / view_count, np.zeros_like(validation_labels)
    )
    held_out_head, head = (
        _create_head(prototypes, scale / norm, scale * margins)
        for prototypes in (held_out, fit_prototypes(statistics, view_count))
    )
    first_pass, zoomed = (
        apply_head(validation[:, 0], held_out_head),
        apply_head(validation.mean(1), held_out_head),
    )
    served = np.where(needs_zoom_pass(first_pass.max(1, keepdims=True)), zoomed, first_pass)
    return HeadFit(statistics, head, first_pass, served)


def compute_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the cross-entropy [V] of `probabilities` [V, L]."""
    return -np.log(probabilities[np.arange(len(labels)), labels])


def is_significantly_lower(losses: np.ndarray, baseline_losses: np.ndarray, standard_errors: float) -> bool:
    """Return whether the mean of the paired differences exceeds `standard_errors` standard errors."""
    gains = baseline_losses - losses
    return len(gains) > 1 and bool(gains.mean() > standard_errors * gains.std(ddof=1) / len(gains) ** 0.5)


def fit_generator_weight(first: np.ndarray, adapted: np.ndarray, labels: np.ndarray) -> float:
    """Return the weight of the `adapted` probabilities [V, L] in their mixture with `first`.

    The two passes err on different images, so their mixture can have a lower loss than either.
    """
    rows = np.arange(len(labels))
    return float(fit_head_weights(adapted[rows, labels], first[rows, labels], np.zeros_like(labels), 1)[0])


def fit_generator_threshold(first: np.ndarray, adapted: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the confidence of `first` up to which the `adapted` probabilities gain most, if they do."""
    confidences = first.max(1)
    order = np.argsort(confidences)
    gains = np.cumsum(
        (compute_losses(first, labels) - compute_losses(adapted, labels))[order] - ADAPTED_PASS_COST
    )
    return float(confidences[order[gains.argmax()]]) if gains.max() > 0 else None


def _create_head(prototypes: Prototypes, scale: float, log_priors: np.ndarray | float = 0) -> Head:
    weight = (scale * prototypes.directions @ prototypes.whitener.T).astype(np.float32)
    return Head(weight, log_priors - weight @ prototypes.centre)
