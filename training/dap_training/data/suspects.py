"""Finds probably mislabelled images, by leave-one-out linear discriminant analysis of their queries.

A head memorizes its training images, so each image is judged by class statistics that exclude it.
"""

import numpy as np

from dap_serve.decision.statistics import ClassStatistics
from dap_serve.engines.engine import create_engine
from dap_serve.formats.base import Base
from dap_serve.schemas.datasets import DatasetInspection, Suspect
from dap_serve.utils.progress import Progress, ignore_progress
from dap_serve.utils.text import escape_surrogates
from dap_training.data.dataset import Dataset, read_dataset
from dap_training.data.encoder import Encoder
from dap_training.data.index import DatasetIndex

REGULARIZATION = 4  # added to the scatter's diagonal, in multiples of its mean
MIN_DISTANCE_RATIO = 1.12  # of the squared distances to the image's own label and to the nearest other one
SMALL_LABEL_MARGIN = 1.2  # a label of n images needs a ratio of 1 + this / n too, since its mean is noisy
MIN_LABEL_IMAGES = 3  # without the image, a smaller label has at most one left
CHUNK_SIZE = 1024  # queries per matrix product, to bound memory
MIN_DISTANCE = 1e-12


def inspect_labels(
    index: DatasetIndex, base: Base, progress: Progress = ignore_progress
) -> DatasetInspection:
    """Encode the images of every split with `base`, and return the summary of `index` with its suspects."""
    encoder = Encoder(create_engine(base, bulk=True), base.architecture, base.id, {}, progress)
    dataset, features = read_dataset(index, encoder, base.generator, seed=0)
    return DatasetInspection(
        **index.summarize().model_dump(exclude={"skipped"}),
        skipped=list(map(escape_surrogates, dataset.skipped)),
        suspects=find_suspects(dataset, encoder.split_features(features)[1]),
    )


def find_suspects(dataset: Dataset, queries: np.ndarray) -> list[Suspect]:
    """Return the probably mislabelled images, the most probable first. `queries` is [n, D]."""
    ratios, nearest_labels = compute_distance_ratios(queries, dataset.labels)
    min_ratios = np.maximum(MIN_DISTANCE_RATIO, 1 + SMALL_LABEL_MARGIN / np.bincount(dataset.labels))
    rows = np.flatnonzero(ratios >= min_ratios[dataset.labels])
    return [
        Suspect(
            path=escape_surrogates(dataset.examples[row].name),
            label=dataset.examples[row].label,
            predicted=dataset.label_names[nearest_labels[row]],
        )
        for row in rows[np.argsort(-ratios[rows], kind="stable")]
    ]


def compute_distance_ratios(queries: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's distance to its own label over that to the nearest other label, and that label.

    A distance is the squared Mahalanobis distance to the mean of a label's n other queries, divided by
    1 + 1/n, its expected growth from the mean's sampling noise. Removing a query with the whitened residual r
    turns the whitened scatter into I - c r rᵀ, with c = n / (n - 1) for its label's count n. The inverse is
    I + c r rᵀ / (1 - c |r|²) (Sherman-Morrison), so one factorization serves all queries.

    `queries` is [N, D] and `labels` [N]. The ratio is 0 where a label has too few images to tell.
    """
    from scipy.linalg import cholesky, lapack  # slow to import

    statistics = ClassStatistics.from_queries(queries, labels)
    counts, scatter = statistics.counts, statistics.scatter
    ratios, nearest_labels = np.zeros(len(labels)), labels.copy()
    if len(counts) < 2 or not scatter.any():
        return ratios, nearest_labels
    scatter[np.diag_indices(len(scatter))] += REGULARIZATION * scatter.diagonal().mean()
    whitener = lapack.strtri(cholesky(scatter, check_finite=False), overwrite_c=True)[0]
    means = (statistics.means - statistics.means.mean(0)) @ whitener  # [L, D], centred for precision
    judged_rows = np.flatnonzero(counts[labels] >= MIN_LABEL_IMAGES)
    for start in range(0, len(judged_rows), CHUNK_SIZE):
        rows = judged_rows[start : start + CHUNK_SIZE]
        own_labels = labels[rows]
        residuals = (queries[rows] - statistics.means[own_labels]) @ whitener
        points = residuals + means[own_labels]
        scales = (counts[own_labels] / (counts[own_labels] - 1))[:, None]
        leverages = scales * np.square(residuals).sum(1, keepdims=True)
        distances = np.square(points).sum(1, keepdims=True) - 2 * points @ means.T + np.square(means).sum(1)
        projections = (residuals * points).sum(1, keepdims=True) - residuals @ means.T  # [rows, L]
        distances = (distances + scales * projections**2 / (1 - leverages)) / (1 + 1 / counts)
        distances[np.arange(len(rows)), own_labels] = np.inf
        ratios[rows] = (leverages / (1 - leverages))[:, 0] / distances.min(1).clip(MIN_DISTANCE)
        nearest_labels[rows] = distances.argmin(1)
    return ratios, nearest_labels
