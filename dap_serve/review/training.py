"""Which tasks were trained on the review queue, and whether another may be."""

from dap_serve.errors import ConflictError
from dap_serve.review.queue import ReviewQueue
from dap_serve.stack.stack import Stack


def find_review_tasks(stack: Stack, queue: ReviewQueue) -> dict[str, str]:
    """Return the checkpoint digest of each current task that was trained on `queue`, by name."""
    digests, tasks = queue.list_trained_checkpoints(), stack.get_state().tasks
    return {name: task.checkpoint for name, task in tasks.items() if task.checkpoint in digests}


def check_review_training(stack: Stack, queue: ReviewQueue, name: str) -> bool:
    """Return whether training the task `name` on `queue` supersedes an earlier such training.

    Raises:
        ConflictError: No image is labelled, or another task holds an outdated label, which would compete.
    """
    state, review_tasks = queue.read_state(), find_review_tasks(stack, queue)
    if not state.labelled:
        raise ConflictError("The review queue has no labelled image. Label some with POST /v1/feedback.")
    for other_name, digest in review_tasks.items():
        old_labels = queue.read_training_labels(digest) if other_name != name else {}
        if count := sum(state.labels.get(image, label) != label for image, label in old_labels.items()):
            raise ConflictError(
                f"The task {other_name!r} was trained on an earlier label of {count:,} of these images, and "
                f"would compete for them. Remove that task, or replace it with name={other_name}."
            )
    return name in review_tasks
