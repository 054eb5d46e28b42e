"""The review queue as pages of groups."""

from collections import defaultdict
from datetime import UTC, datetime
from itertools import batched

from dap_serve.formats.review import Capture, decode_queries
from dap_serve.inference.snapshot import Snapshot
from dap_serve.review.estimates import estimate_production_accuracy, predict_captures
from dap_serve.review.grouping import cluster_queries
from dap_serve.review.queue import QueueState, ReviewQueue
from dap_serve.review.training import find_review_tasks
from dap_serve.schemas.predictions import get_id_time
from dap_serve.schemas.review import ReviewGroup, ReviewItem, ReviewPage, ReviewQuery, Subset
from dap_serve.stack.stack import Stack

MAX_GROUP_SIZE = 100  # a larger cluster is split, so that one action labels only images that are on screen
SUGGESTION_VOTER_COUNT = 12  # a group's most typical images
MIN_SUGGESTION_SUPPORT = 0.8  # the mean confidence in a label, where an unknown image counts as 0


def list_review_page(
    stack: Stack, queue: ReviewQueue, snapshot: Snapshot | None, query: ReviewQuery
) -> ReviewPage:
    """Return one page of groups. `snapshot`, the current version if it has tasks, suggests the labels."""
    state = queue.read_state()
    sample_images = {capture.image for capture in state.sample}
    unlabelled = [capture for image, capture in state.images.items() if image not in state.labels]
    sample = [capture for capture in unlabelled if capture.image in sample_images]
    if query.subset == "labelled":
        clusters = _group_by_label(state)
    elif query.subset == "sample":
        clusters = _cluster_captures(sample)
    else:  # apart, or labelling the uncertain images would label only the hard part of the sample
        uncertain = [capture for capture in unlabelled if capture.image not in sample_images]
        clusters = _cluster_captures(uncertain) + _cluster_captures(sample)
    groups = [list(group) for cluster in clusters for group in batched(cluster, MAX_GROUP_SIZE, strict=False)]
    end, is_suggesting = query.offset + query.limit, query.subset != "labelled"
    counts: dict[Subset, int] = {
        "unlabelled": len(unlabelled),
        "sample": len(sample),
        "labelled": len(state.labelled),
    }
    return ReviewPage(
        groups=[
            ReviewGroup(
                suggested_label=suggest_label(snapshot, group) if snapshot and is_suggesting else None,
                sample=is_suggesting and group[0].image in sample_images,
                items=[_create_item(capture, state) for capture in group],
            )
            for group in groups[query.offset : end]
        ],
        group_count=len(groups),
        next_offset=end if end < len(groups) else None,
        image_counts=counts,
        production=estimate_production_accuracy(state),
        tasks=list(find_review_tasks(stack, queue)),
    )


def suggest_label(snapshot: Snapshot, group: list[Capture]) -> str | None:
    """Return the label of `snapshot` that fits `group`, if there is one."""
    predictions = predict_captures(snapshot, group[:SUGGESTION_VOTER_COUNT])
    support: dict[str, float] = defaultdict(float)
    for prediction in predictions:
        support[prediction.label] += 0 if prediction.unknown else prediction.confidence
    label = max(support, key=support.__getitem__)
    return label if support[label] >= MIN_SUGGESTION_SUPPORT * len(predictions) else None


def _cluster_captures(captures: list[Capture]) -> list[list[Capture]]:
    clusters = cluster_queries(decode_queries(captures)) if captures else []
    return [[captures[row] for row in rows] for rows in clusters]


def _group_by_label(state: QueueState) -> list[list[Capture]]:
    groups = defaultdict(list)
    for capture in state.labelled:
        groups[state.labels[capture.image]].append(capture)
    return [groups[label] for label in sorted(groups)]


def _create_item(capture: Capture, state: QueueState) -> ReviewItem:
    return ReviewItem(
        id=capture.id,
        captured=datetime.fromtimestamp(get_id_time(capture.id), UTC),
        reasons=capture.reasons,
        prediction=capture.prediction,
        label=state.labels.get(capture.image),
        thumbnail=f"/v1/review/images/{capture.id}",
    )
