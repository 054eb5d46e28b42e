"""Class statistics, which add up across tasks, and the prototypes that they define."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from dap_serve.decision.rule import Prototypes

FIXED_POINT_SCALE = 2**32  # a scatter's elements are below twice its query count, so 10⁹ queries fit in int64
CHUNK_SIZE = 8192  # queries per matrix product, to bound memory
# Covariance shrinkage is SHRINKAGE_QUERY_COUNT / (SHRINKAGE_QUERY_COUNT + queries), within SHRINKAGE_RANGE.
SHRINKAGE_QUERY_COUNT, SHRINKAGE_RANGE = 800, (0.02, 0.6)
PRIOR_IMAGE_COUNT = 4
PRIOR_VARIANCE = 0.4  # a typical squared distance from a query to its label's mean
# The fraction of a mean's sampling noise that is corrected. Where tasks are dissimilar, the pooled noise is
# too large for some of them, and a full correction lets a label of 3 images take its neighbours' images.
NOISE_CORRECTION = 0.5
MAX_NOISE_RATIO = 2.5  # of one image's noise power to its label's signal power


@dataclass(frozen=True)
class ClassStatistics:
    """The count and mean of each label's queries, and Σ (q - mean)(q - mean)ᵀ over all labels."""

    counts: np.ndarray  # [L]
    means: np.ndarray  # [L, D]
    scatter: np.ndarray  # [D, D]

    @classmethod
    def from_queries(cls, queries: np.ndarray, labels: np.ndarray) -> Self:
        """`queries` is [n, views, D] or [n, D], and `labels` is [n]."""
        queries, labels = flatten_views(queries, labels)
        counts = np.bincount(labels)
        means = (_sum_by_label(queries, labels, len(counts)) / counts[:, None]).astype(np.float32)
        scatter = np.zeros((means.shape[1],) * 2, np.float32)
        for start in range(0, len(labels), CHUNK_SIZE):
            residuals = queries[start : start + CHUNK_SIZE] - means[labels[start : start + CHUNK_SIZE]]
            scatter += residuals.T @ residuals
        return cls(counts, means, scatter)

    def subtract(self, queries: np.ndarray, labels: np.ndarray) -> ClassStatistics:
        """Return the statistics without these queries. Every label must keep a count of at least 1."""
        queries, labels = flatten_views(queries, labels)
        counts = self.counts - np.bincount(labels, minlength=len(self.counts))
        residuals = queries - self.means[labels]
        shifts = (-_sum_by_label(residuals, labels, len(counts)) / counts[:, None]).astype(np.float32)
        changed = np.unique(labels)
        removed = np.vstack([residuals, np.sqrt(counts[changed, None], dtype=np.float32) * shifts[changed]])
        return ClassStatistics(counts, self.means + shifts, self.scatter - removed.T @ removed)


def fit_whitener(statistics: ClassStatistics) -> tuple[np.ndarray, float]:
    """Return M [D, D] with Mᵀ C M = I for the shrunk covariance C, and the mean of |(q - its mean) M|²."""
    from scipy.linalg import cholesky, lapack  # slow to import, and not needed for serving

    scatter, width, query_count = statistics.scatter, len(statistics.scatter), statistics.counts.sum()
    variances = scatter.diagonal() + PRIOR_IMAGE_COUNT * PRIOR_VARIANCE / width
    # Each half of the query has its own shrinkage target: [CLS] has twice the variance of the patch tokens.
    targets = variances.reshape(2, -1).mean(1).repeat(width // 2)
    shrinkage = np.clip(SHRINKAGE_QUERY_COUNT / (SHRINKAGE_QUERY_COUNT + query_count), *SHRINKAGE_RANGE)
    covariance = scatter * np.float32(1 - shrinkage)
    regularizer = (1 - shrinkage) * (variances - scatter.diagonal()) + shrinkage * targets
    covariance[np.diag_indices(width)] += regularizer
    covariance /= variances.mean()
    whitener = lapack.strtri(cholesky(covariance, check_finite=False), overwrite_c=True)[0]
    # Mᵀ C M = I gives the trace of Mᵀ scatter M without a matrix product.
    trace = (width * variances.mean() - regularizer @ np.square(whitener).sum(1)) / (1 - shrinkage)
    return np.ascontiguousarray(whitener), max(float(trace), 0) / max(query_count - len(statistics.counts), 1)


def fit_prototypes(
    statistics: ClassStatistics, view_counts: np.ndarray | int = 1, rows: np.ndarray | slice = slice(None)
) -> Prototypes:
    """Return the whitened directions of the labels in `rows`. All labels define the whitening.

    The mean m of n images is too long by noise / n in |m|², which lowers every cosine to it. So a direction
    has length 1 for the least noisy mean, and is slightly longer for the others.
    """
    whitener, noise = fit_whitener(statistics)
    centre = statistics.means.sum(0) / np.float32(len(statistics.means) + 1)  # differs from a single mean
    means, image_counts = (
        (statistics.means[rows] - centre) @ whitener,
        (statistics.counts / view_counts)[rows],
    )
    excess = NOISE_CORRECTION * noise / image_counts / np.square(means).sum(1).clip(1e-12)
    lengths = np.maximum(1 - excess, 1 / (1 + MAX_NOISE_RATIO / image_counts)) ** -0.5
    return Prototypes(
        centre, whitener, l2_normalize(means) * (lengths / lengths.min()).astype(np.float32)[:, None]
    )


def l2_normalize(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


def flatten_views(queries: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[n, views, D] or [n, D], and [n] → one row and one label for each view."""
    return queries.reshape(-1, queries.shape[-1]), labels.repeat(math.prod(queries.shape[1:-1]))


def pack_triangle(scatter: np.ndarray) -> np.ndarray:
    """Return the lower triangle of a symmetric matrix, row by row."""
    return scatter[np.tri(len(scatter), dtype=bool)]


def unpack_triangle(triangle: np.ndarray) -> np.ndarray:
    width = int((2 * len(triangle)) ** 0.5)
    scatter, lower = np.empty((width, width), np.float32), np.tri(width, dtype=bool)
    scatter[lower] = scatter.T[lower] = triangle
    return scatter


def to_fixed_point(values: np.ndarray) -> np.ndarray:
    """Integer sums are exact, so they depend neither on the order of tasks nor on removed tasks."""
    return np.rint(values * np.float32(FIXED_POINT_SCALE)).astype(np.int64)


def _sum_by_label(rows: np.ndarray, labels: np.ndarray, label_count: int) -> np.ndarray:
    sums = np.zeros((label_count, rows.shape[1]))
    for label in np.unique(labels):
        sums[label] = rows[labels == label].sum(0, dtype=np.float64)
    return sums
