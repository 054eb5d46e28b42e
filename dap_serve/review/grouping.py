"""Clusters queries into groups that probably share a label."""

from collections.abc import Iterator

import numpy as np

from dap_serve.decision.statistics import l2_normalize

# Merging stops at a Ward cost of MERGE_COST_RATIO times the median cosine distance to an image's
# NEIGHBOUR_RANK-th neighbour, which adapts to how dense a domain is. MAX_MERGE_COST applies to a few
# unrelated images, whose neighbours are distant.
MERGE_COST_RATIO, NEIGHBOUR_RANK, MAX_MERGE_COST = 2.25, 3, 0.8
MAX_PARTITION_SIZE = 1000  # Ward's method takes quadratic time, so a larger set is bisected first
POWER_ITERATION_COUNT = 4


def cluster_queries(queries: np.ndarray) -> list[np.ndarray]:
    """Partition the rows of `queries` [N, D]. Large, tight clusters and typical rows are first.

    Only the [CLS] half of a query is used, which separates fine-grained classes better.
    """
    features = l2_normalize(queries[:, : queries.shape[1] // 2])
    clusters = []
    for partition in _bisect(features, np.arange(len(features))):
        assignments = _run_ward(features[partition])
        for cluster_index in np.unique(assignments):
            rows = partition[assignments == cluster_index]
            clusters.append(rows[np.argsort(-features[rows] @ features[rows].mean(0), kind="stable")])
    return sorted(clusters, key=lambda rows: (-_score_cluster(features[rows]), rows.min()))


def _score_cluster(features: np.ndarray) -> float:
    """log(size) × the mean pairwise cosine. The largest clusters are often loose mixtures of classes."""
    size, total = len(features), features.sum(0)
    return np.log(size) * (total @ total - size) / max(size * (size - 1), 1)


def _run_ward(features: np.ndarray) -> np.ndarray:
    """Return a cluster index [N] for unit-length `features` [N, d]."""
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to import, and not needed for serving
    from scipy.spatial.distance import squareform

    if len(features) == 1:
        return np.zeros(1)
    distances = (1 - features @ features.T).clip(0)  # half the squared Euclidean distance
    rank = min(NEIGHBOUR_RANK, len(features) - 1)
    neighbour_distance = np.median(np.partition(distances, rank)[:, rank])
    max_cost = min(MERGE_COST_RATIO * neighbour_distance, MAX_MERGE_COST)
    tree = linkage(np.sqrt(squareform(distances, checks=False)), "ward")
    return fcluster(tree, np.sqrt(max_cost), "distance")


def _bisect(features: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield partitions of `rows`, halving along the first principal component until they are small enough."""
    if len(rows) <= MAX_PARTITION_SIZE:
        yield rows
        return
    centred = features[rows]
    centred -= centred.mean(0)
    projections = centred @ centred[0]
    for _ in range(POWER_ITERATION_COUNT):
        projections = centred @ l2_normalize(projections[None] @ centred)[0]
    for half in np.array_split(rows[np.argsort(projections, kind="stable")], 2):
        yield from _bisect(features, half)
