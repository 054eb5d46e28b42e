"""Fits the decision rule's scale, weights and thresholds to P held-out calibration queries."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import bdtr, logsumexp, ndtri, softmax

from dap_serve.decision.rule import LabelScores, TaskMatch, can_exit

# Priors for a stack with few calibration queries. The scores are typical of tasks with 2 to 8 images a label.
PRIOR_LOGIT_SCALE = 30.0
PRIOR_SCORE_MEAN, PRIOR_SCORE_DEVIATION = 0.3, 0.15
PRIOR_QUERY_COUNT = 8
HEAD_WEIGHT_GRID_SIZE = 41
UNKNOWN_RATE_CONFIDENCE = 0.99  # the probability that the pooled quantile is below the true one
MEAN_STANDARD_ERRORS = 1  # subtracted from each task's mean score, which few queries estimate poorly
MIN_LOWERED_THRESHOLD = 0.05  # that margin stops here, since images of other domains score up to about this

# The margin falls as 1 / images: from all of it at the first count, to none at the second or at the largest.
RARE_IMAGE_COUNTS = (3, 30)
RARE_LABEL_MARGINS = np.linspace(0.15, 0.015, 10)  # the candidates, as cosines
MAX_RARE_LABEL_COST = 0.01  # the accuracy that the margin may cost, in the stack and in each task
MIN_COST_QUERY_COUNT = 100  # a task with fewer calibration queries counts as having this many
COST_LOGIT_SCALE = 60  # makes the correct label's probability a smooth count of the correct predictions

EXIT_CONFIDENCES = (0.95, 0.98, 0.99, 0.995, 0.998, 0.999)  # the candidate thresholds
EXIT_COSINE_QUANTILE = 0.2  # of a task's calibration queries; an image with a lower cosine cannot exit
FULL_DEPTH_COST = 0.02  # of running every layer on one image, where a changed label costs 1
EXIT_UNCERTAINTY_COST = 0.25  # times 1 - confidence, since few queries can show no changed label by chance
MIN_EXIT_QUERY_COUNT = 10  # per task, and per exit


def fit_logit_scale(
    cosines: np.ndarray, is_correct: np.ndarray, log_priors: np.ndarray | float = 0.0
) -> float:
    """Return the s that maximizes the likelihood of the correct entries under softmax(s · cosines + priors).

    `cosines` and the mask `is_correct` are [P, E].
    """

    def compute_loss(log_ratio: float) -> float:
        logits = PRIOR_LOGIT_SCALE * float(np.exp(log_ratio)) * cosines + log_priors
        losses = logsumexp(logits, axis=1) - logsumexp(np.where(is_correct, logits, -np.inf), axis=1)
        return float(losses.sum()) + log_ratio**2  # without the prior, zero errors would give s = ∞

    if not len(cosines):
        return PRIOR_LOGIT_SCALE
    optimum = minimize_scalar(compute_loss, bounds=(-3, 2), options={"xatol": 0.02})
    return PRIOR_LOGIT_SCALE * float(np.exp(optimum.x))


def fit_rare_label_margins(
    cosines: np.ndarray, is_correct: np.ndarray, image_counts: np.ndarray, tasks: np.ndarray
) -> np.ndarray:
    """Return [E], what to add to each entry's cosine: the largest margin within MAX_RARE_LABEL_COST.

    The covariance says little about a label of few images, so its images have low cosines to its mean.
    `cosines` and the mask `is_correct` are [P, E], `image_counts` is [E], and the true `tasks` are [P].
    """
    low, high = RARE_IMAGE_COUNTS
    weights = ((1 / image_counts - 1 / min(high, image_counts.max())) / (1 / low - 1 / high)).clip(0, 1)
    if not weights.any():
        return weights.astype(np.float32)
    probabilities = softmax(COST_LOGIT_SCALE * cosines, axis=1)
    correct = np.where(is_correct, probabilities, 0)
    task_sizes = np.bincount(tasks).clip(MIN_COST_QUERY_COUNT)
    for margin in RARE_LABEL_MARGINS:
        factors = np.exp(COST_LOGIT_SCALE * margin * weights, dtype=np.float32)
        losses = (correct.sum(1) - correct @ factors / (probabilities @ factors)).clip(0)
        # Half an error is added, since few queries cannot show that a margin is harmless.
        costs = np.r_[
            (np.bincount(tasks, losses) + 0.5) / task_sizes, (losses.sum() + 0.5) / (len(tasks) + 1)
        ]
        if costs.max() <= MAX_RARE_LABEL_COST:
            return (margin * weights).astype(np.float32)
    return np.zeros(len(weights), np.float32)


def fit_head_weights(
    head_likelihoods: np.ndarray, prototype_likelihoods: np.ndarray, tasks: np.ndarray, task_count: int
) -> np.ndarray:
    """Return [T], each task's posterior mean of w under Π (w · head + (1 - w) · prototypes).

    The likelihoods [P] are of each query's label within its task. Prototypes use the covariance of all
    tasks, which is better than a head's own among similar tasks and worse among dissimilar ones.
    """
    weights = np.linspace(0, 1, HEAD_WEIGHT_GRID_SIZE)
    mixed = np.outer(head_likelihoods, weights) + np.outer(prototype_likelihoods, 1 - weights)
    log_evidence = np.zeros((task_count, HEAD_WEIGHT_GRID_SIZE))
    np.add.at(log_evidence, tasks, np.log(mixed.clip(1e-30)))
    return (softmax(log_evidence, axis=1) @ weights).astype(np.float32)


def fit_unknown_thresholds(scores: np.ndarray, tasks: np.ndarray, task_count: int, rate: float) -> np.ndarray:
    """Return [T], an in-distribution score that at most the fraction `rate` of each task's images is below.

    Tasks differ in mean and deviation but have too few queries for a quantile, so the standardized `scores`
    [P] are pooled. A task's mean is never raised towards the other tasks': a small task scores lower.
    """
    if rate == 0:
        return np.full(task_count, -np.inf, np.float32)
    prior = _estimate_moments(scores, PRIOR_SCORE_MEAN, PRIOR_SCORE_DEVIATION)
    counts = np.bincount(tasks, minlength=task_count)
    means, deviations = np.array([_estimate_moments(scores[tasks == t], *prior) for t in range(task_count)]).T
    standardized = np.sort((scores - means[tasks]) / deviations[tasks])
    # The k-th lowest score is below the true quantile unless at most k - 1 scores are.
    is_safe = bdtr(np.arange(len(scores)), len(scores), rate) <= 1 - UNKNOWN_RATE_CONFIDENCE
    quantile = standardized[is_safe][-1] if is_safe.any() else standardized.min(initial=ndtri(rate / 5))
    own_means = np.where(counts, np.bincount(tasks, scores, task_count) / counts.clip(1), PRIOR_SCORE_MEAN)
    lowered_means = np.minimum(means, own_means) - MEAN_STANDARD_ERRORS * deviations / np.sqrt(counts.clip(1))
    lowered_thresholds = (lowered_means + quantile * deviations).clip(MIN_LOWERED_THRESHOLD)
    return np.minimum(means + quantile * deviations, lowered_thresholds).astype(np.float32)


def compute_exit_costs(scores: LabelScores, agrees: np.ndarray, depth_fraction: float) -> np.ndarray:
    """Return [P], the cost of each query if it exits after `depth_fraction` of the layers.

    The unit is one changed label. The mask `agrees` [P] is of queries whose label equals the full-depth one.
    """
    return FULL_DEPTH_COST * depth_fraction + ~agrees + EXIT_UNCERTAINTY_COST * (1 - scores.confidences)


def fit_exit_thresholds(
    match: TaskMatch, scores: LabelScores, savings: np.ndarray, task_count: int
) -> tuple[float, np.ndarray] | None:
    """Return the minimum confidence and minimum cosines [T] that save most, or None if none saves anything.

    `savings` [P] is each query's cost if it continues past this exit, minus its cost if it exits here.
    """
    min_cosines = np.full(task_count, np.inf, np.float32)
    for task in np.flatnonzero(np.bincount(match.tasks) >= MIN_EXIT_QUERY_COUNT):
        min_cosines[task] = np.quantile(match.best_cosines[match.tasks == task], EXIT_COSINE_QUANTILE)
    exits = np.stack([can_exit(match, scores, confidence, min_cosines) for confidence in EXIT_CONFIDENCES])
    totals = np.where(exits.sum(1) >= MIN_EXIT_QUERY_COUNT, exits @ savings, 0)
    return (EXIT_CONFIDENCES[totals.argmax()], min_cosines) if totals.max() > 0 else None


def _estimate_moments(values: np.ndarray, prior_mean: float, prior_deviation: float) -> tuple[float, float]:
    """Return the mean and standard deviation of `values`, shrunk towards the prior."""
    weight = len(values) + PRIOR_QUERY_COUNT
    mean = (values.sum() + PRIOR_QUERY_COUNT * prior_mean) / weight
    return mean, np.sqrt((np.square(values - mean).sum() + PRIOR_QUERY_COUNT * prior_deviation**2) / weight)
