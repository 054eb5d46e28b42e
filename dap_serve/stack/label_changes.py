"""Renames and retirements of a task's labels, and how they carry over when the task is replaced."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from dap_serve.errors import ConflictError

type LabelChanges = Mapping[str, str | None]  # a checkpoint's label → its current name, or None if retired

MAX_LISTED_LABELS = 20


@dataclass(frozen=True)
class Replacement:
    label_changes: dict[str, str | None]  # for the new checkpoint
    dropped_labels: list[str]  # current labels of the old task that the new task lacks


def apply_label_changes(labels: Iterable[str], changes: LabelChanges) -> set[str]:
    """Return the current names of a checkpoint's `labels`, without the retired ones."""
    return {name for label in labels if (name := changes.get(label, label))}


def compose_label_changes(
    labels: Iterable[str], changes: LabelChanges, current_name: str, new_name: str | None
) -> dict[str, str | None]:
    """Return `changes` followed by renaming `current_name` to `new_name`, or retiring it if that is None."""
    names = {label: label for label in labels} | dict(changes)
    names = {label: new_name if name == current_name else name for label, name in names.items()}
    return {label: name for label, name in names.items() if name != label}


def plan_replacement(
    task_name: str,
    current_labels: Collection[str],
    changes: LabelChanges,
    new_labels: Collection[str],
    *,
    drop_labels: bool,
) -> Replacement:
    """Carry a task's label changes over to the checkpoint that replaces it.

    Args:
        current_labels: The old task's labels, after `changes`.
        changes: The old task's label changes.
        new_labels: The labels in the new checkpoint, under their original or their current names.
        drop_labels: Allow the new task to lack some of `current_labels`. Otherwise raise ConflictError.
    """
    current_names, new_names = set(current_labels), set(new_labels)
    # A retirement is kept even if this checkpoint lacks the label, because a later one may have it again.
    carried = {label: name for label, name in changes.items() if label in new_names or name is None}
    # A name can be both a changed original and a current name. Use the reading that drops fewer labels.
    unambiguous = {label: name for label, name in carried.items() if label not in current_names}
    replacement = min(
        (
            Replacement(candidate, sorted(current_names - apply_label_changes(new_names, candidate)))
            for candidate in (carried, unambiguous)
        ),
        key=lambda candidate: len(candidate.dropped_labels),
    )
    if not apply_label_changes(new_names, replacement.label_changes):
        raise ConflictError(
            f"Every label of the new checkpoint is retired in the task {task_name!r}. "
            "Remove the task, then add the checkpoint."
        )
    if replacement.dropped_labels and not drop_labels:
        raise ConflictError(
            f"Replacing the task {task_name!r} would drop its labels "
            f"{format_labels(replacement.dropped_labels)}. "
            "Include their images, or allow it with --drop-labels (drop_labels=true over HTTP)."
        )
    return replacement


def format_labels(labels: list[str]) -> str:
    omitted_count = len(labels) - MAX_LISTED_LABELS
    text = ", ".join(map(repr, labels[:MAX_LISTED_LABELS]))
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
