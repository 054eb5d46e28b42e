"""What the captures say about a version: its production accuracy, and the effect of a new task."""

from collections import Counter
from itertools import batched

from dap_serve.decision.cost import compute_wilson_interval
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.review import Capture, decode_queries
from dap_serve.inference.candidate import create_candidate_snapshot
from dap_serve.inference.cascade import decide_from_queries
from dap_serve.inference.classifier import create_predictions
from dap_serve.inference.snapshot import Snapshot
from dap_serve.review.queue import QueueState
from dap_serve.schemas.predictions import Prediction
from dap_serve.schemas.review import LabelConflict, PredictionChange, ProductionAccuracy, TaskPreview
from dap_serve.stack.stack import Stack

BATCH_SIZE = 1024
MAX_PREVIEW_IMAGES = 2000  # the newest, of the sample and of the labelled images
MAX_PREVIEW_ROWS = 20


def predict_captures(snapshot: Snapshot, captures: list[Capture]) -> list[Prediction]:
    """Classify the stored queries. No image is read, so there is no early exit and no second pass."""
    predictions = []
    for batch in batched(captures, BATCH_SIZE, strict=False):
        decisions = decide_from_queries(snapshot, decode_queries(batch))
        predictions += create_predictions(snapshot, decisions, top=1)
    return predictions


def estimate_production_accuracy(state: QueueState) -> ProductionAccuracy:
    """Compare the served labels of the random sample with the labels that its images were given.

    Repeated draws of one image are not independent, so the interval uses Kish's effective sample size,
    (Σ w)² / Σ w², where w is the number of draws of an image.
    """
    labelled = [capture for capture in state.sample if capture.image in state.labels]
    if not labelled:
        return ProductionAccuracy(sampled=len(state.sample), labelled=0)
    accuracy = sum(capture.prediction.label == state.labels[capture.image] for capture in labelled) / len(
        labelled
    )
    draw_counts = Counter(capture.image for capture in labelled).values()
    effective_size = len(labelled) ** 2 / sum(count**2 for count in draw_counts)
    return ProductionAccuracy(
        sampled=len(state.sample),
        labelled=len(labelled),
        accuracy=accuracy,
        accuracy_interval=compute_wilson_interval(accuracy * effective_size, effective_size),
    )


def preview_task(stack: Stack, version: int, checkpoint: Checkpoint, state: QueueState) -> TaskPreview | None:
    """Compare `version` without and with `checkpoint`. Return None without a sample or labelled images."""
    sample, labelled = state.sample[-MAX_PREVIEW_IMAGES:], state.labelled[-MAX_PREVIEW_IMAGES:]
    if not (sample or labelled):
        return None
    stack_state = stack.get_state(version)
    candidate = create_candidate_snapshot(stack.base, version, stack_state, stack.load_task, [checkpoint])

    def predict_sample(snapshot: Snapshot) -> list[str | None]:
        return [
            None if prediction.unknown else prediction.label
            for prediction in predict_captures(snapshot, sample)
        ]

    has_baseline = sample and stack_state.tasks
    before = predict_sample(Snapshot.from_stack(stack, version)) if has_baseline else [None] * len(sample)
    changes = Counter(
        pair for pair in zip(before, predict_sample(candidate), strict=True) if len({*pair}) > 1
    )
    conflicts = Counter(
        (label, prediction.label, prediction.task)
        for capture, prediction in zip(labelled, predict_captures(candidate, labelled), strict=True)
        if (label := state.labels[capture.image]) != prediction.label
    )
    return TaskPreview(
        sample_images=len(sample),
        changed_images=changes.total(),
        changes=[
            PredictionChange(before=old, after=new, images=count)
            for (old, new), count in changes.most_common(MAX_PREVIEW_ROWS)
        ],
        labelled_images=len(labelled),
        conflicting_images=conflicts.total(),
        conflicts=[
            LabelConflict(label=label, predicted=predicted, task=task, images=count)
            for (label, predicted, task), count in conflicts.most_common(MAX_PREVIEW_ROWS)
        ],
    )
