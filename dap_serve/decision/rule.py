"""The decision rule: from N queries to task matches and label probabilities.

Serving, calibration, evaluation and training all call these functions. `dap_serve.model.decision` is the
copy that an exported file traces. D is the query width; `LabelIndex` defines T, C and E.
"""

from dataclasses import dataclass

import numpy as np

from dap_serve.decision.label_index import LabelIndex
from dap_serve.formats.checkpoint import Head

ZOOM_CONFIDENCE_THRESHOLD = 0.6  # an image below this confidence takes the zoom pass
DISTANCE_WEIGHT = 0.5  # of the log distance to the prototype's direction, in the in-distribution score
MIN_DISTANCE = 0.05
MIN_LOGIT = -60  # relative to the maximum; avoids subnormal floats, which are slow


@dataclass(frozen=True)
class Prototypes:
    """A whitening transform, z = (query - centre) @ whitener, and one direction for each entry."""

    centre: np.ndarray  # [D]
    whitener: np.ndarray  # [D, D]
    directions: np.ndarray  # [E, D]


@dataclass(frozen=True)
class Similarities:
    cosines: np.ndarray  # [N, E]
    norms: np.ndarray  # [N], of the whitened queries


@dataclass(frozen=True)
class TaskMatch:
    entry_probabilities: np.ndarray  # [N, E]
    tasks: np.ndarray  # [N], the task whose entries have the largest total probability
    best_cosines: np.ndarray  # [N], among that task's entries
    in_distribution_scores: np.ndarray  # [N]


@dataclass(frozen=True)
class LabelScores:
    probabilities: np.ndarray  # [N, C]
    entries: np.ndarray  # [N], the entry that contributes most to the most probable label

    @property
    def confidences(self) -> np.ndarray:
        return self.probabilities.max(1)


def compute_similarities(queries: np.ndarray, prototypes: Prototypes) -> Similarities:
    """Return the cosines between whitened `queries` [N, D] and each entry's direction."""
    whitened = (queries - prototypes.centre) @ prototypes.whitener
    norms = np.linalg.norm(whitened, axis=1).clip(1e-12)
    return Similarities(whitened / norms[:, None] @ prototypes.directions.T, norms)


def match_tasks(
    similarities: Similarities, logit_scale: float, log_priors: np.ndarray, index: LabelIndex
) -> TaskMatch:
    """P(entry) = softmax(logit_scale · cosines + log_priors), with `log_priors` [E].

    The in-distribution score is c - DISTANCE_WEIGHT · log(|z| √(1 - c²)), for the best cosine c.
    """
    probabilities = softmax(logit_scale * similarities.cosines + log_priors)
    tasks = index.sum_by_task(probabilities).argmax(1)
    best = similarities.cosines.max(1, where=index.entry_tasks == tasks[:, None], initial=-1)
    distances = similarities.norms * np.sqrt((1 - best**2).clip(0))
    return TaskMatch(
        probabilities, tasks, best, best - DISTANCE_WEIGHT * np.log(distances.clip(MIN_DISTANCE))
    )


def apply_head(queries: np.ndarray, head: Head) -> np.ndarray:
    """[N, D] → probabilities [N, L]."""
    return softmax(queries @ head.weight.T + head.bias)


def mix_head(
    entry_probabilities: np.ndarray, head_probabilities: np.ndarray, head_weight: float
) -> np.ndarray:
    """Redistribute the fraction `head_weight` of each row's total as the head does. All arrays are [N, L]."""
    totals = entry_probabilities.sum(1, keepdims=True)
    return head_weight * totals * head_probabilities + (1 - head_weight) * entry_probabilities


def score_labels(entry_probabilities: np.ndarray, index: LabelIndex) -> LabelScores:
    """P(label) = Σ P(entry) over the label's entries, from `entry_probabilities` [N, E]."""
    probabilities = index.sum_by_label(entry_probabilities).clip(max=1)
    is_best_label = index.entry_labels == probabilities.argmax(1)[:, None]
    return LabelScores(probabilities, np.where(is_best_label, entry_probabilities, -1).argmax(1))


def can_exit(
    match: TaskMatch, scores: LabelScores, min_confidence: float, min_cosines: np.ndarray
) -> np.ndarray:
    """Return a mask [N]. The cosine condition, with `min_cosines` [T], keeps unknown images from exiting."""
    return (scores.confidences >= min_confidence) & (match.best_cosines >= min_cosines[match.tasks])


def needs_zoom_pass(confidences: np.ndarray) -> np.ndarray:
    return confidences < ZOOM_CONFIDENCE_THRESHOLD


def needs_adapted_pass(head_confidences: np.ndarray, generator_threshold: np.ndarray | float) -> np.ndarray:
    return head_confidences <= generator_threshold


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis. SciPy has one, but is slow to import."""
    exponentials = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), MIN_LOGIT))
    return exponentials / exponentials.sum(-1, keepdims=True)
