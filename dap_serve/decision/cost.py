"""Estimates, from calibration images, what tasks in one version take from each other."""

import math
from collections import Counter

import numpy as np

from dap_serve.decision.label_index import LabelIndex
from dap_serve.decision.router_state import CalibrationResults, RouterState
from dap_serve.schemas.cost import Cost, SharedLabel, TaskCost
from dap_serve.schemas.training import Collision, Mistake, Validation, compute_label_scores

MAX_MISTAKES = 24
Z_95 = 1.96


def estimate_cost(index: LabelIndex, router: RouterState, name: str) -> Cost:
    """Return what the task `name` takes from each other task, and its own accuracy among them."""
    new_index, results = index.task_names.index(name), router.calibration
    true_tasks = index.entry_tasks[results.entries]
    is_taken = (index.entry_tasks[results.predicted_entries] == new_index) & ~_is_correct(index, results)
    # Calibration images are balanced by label, so each is weighted by its share of its label's images.
    entry_counts = np.concatenate([task.checkpoint.counts[task.active_rows] for task in index.tasks])
    weights = entry_counts[results.entries] / np.bincount(results.entries)[results.entries]
    costs, new_labels = [], set(index.tasks[new_index].labels)
    tasks_by_label: dict[str, list[str]] = {}
    for task_index, task in enumerate(index.tasks):
        if task_index == new_index:
            continue
        mask = true_tasks == task_index
        costs.append(
            TaskCost(
                task=task.name,
                probes=int(mask.sum()),
                share=np.average(is_taken[mask], weights=weights[mask]) if mask.any() else None,
                collisions=_list_collisions(index, results, mask, is_taken),
            )
        )
        for label in new_labels.intersection(task.labels):
            tasks_by_label.setdefault(label, []).append(task.name)
    spellings = {label.casefold(): label for label in new_labels}
    old_labels = (label for label in index.label_names if label not in new_labels)
    return Cost(
        tasks=sorted(costs, key=lambda cost: -(cost.share or 0)),
        shared_labels=[
            SharedLabel(label=label, tasks=tasks) for label, tasks in sorted(tasks_by_label.items())
        ],
        similar_labels={spellings[old.casefold()]: old for old in old_labels if old.casefold() in spellings},
        validation=_validate_task(index, results, new_index),
    )


def estimate_accuracies(index: LabelIndex, router: RouterState) -> list[float | None]:
    """Return each task's accuracy with all tasks competing, or None if it has no calibration images."""
    tasks, task_count = index.entry_tasks[router.calibration.entries], len(index.tasks)
    correct_counts = np.bincount(tasks, _is_correct(index, router.calibration), task_count)
    counts = np.bincount(tasks, minlength=task_count)
    return [
        float(correct / count) if count else None
        for correct, count in zip(correct_counts, counts, strict=True)
    ]


def compute_wilson_interval(success_count: float, trial_count: float) -> tuple[float, float]:
    """Return the 95% confidence interval of a binomial proportion."""
    centre = success_count + Z_95**2 / 2
    radius = Z_95 * math.sqrt(success_count * (1 - success_count / trial_count) + Z_95**2 / 4)
    return max((centre - radius) / (trial_count + Z_95**2), 0), min(
        (centre + radius) / (trial_count + Z_95**2), 1
    )


def _validate_task(index: LabelIndex, results: CalibrationResults, task_index: int) -> Validation:
    mask, is_correct = index.entry_tasks[results.entries] == task_index, _is_correct(index, results)
    if not mask.any():
        return Validation()
    names = np.array(index.label_names, object)[index.entry_labels]  # [E]
    labels, predictions = names[results.entries], names[results.predicted_entries]
    errors = np.flatnonzero(mask & ~is_correct)
    is_taken = (index.entry_tasks[results.predicted_entries] != task_index) & ~is_correct
    return Validation(
        validation_images=int(mask.sum()),
        accuracy=is_correct[mask].mean(),
        accuracy_interval=compute_wilson_interval(int(is_correct[mask].sum()), int(mask.sum())),
        labels=[score for score in compute_label_scores(labels[mask], predictions[mask]) if score.images],
        mistakes=[
            Mistake(
                image=str(results.rows[i]),
                label=labels[i],
                predicted=predictions[i],
                confidence=results.confidences[i],
            )
            for i in errors[np.argsort(-results.confidences[errors])][:MAX_MISTAKES]
        ],
        collisions=_list_collisions(index, results, mask, is_taken),
    )


def _is_correct(index: LabelIndex, results: CalibrationResults) -> np.ndarray:
    return index.entry_labels[results.entries] == index.entry_labels[results.predicted_entries]


def _list_collisions(
    index: LabelIndex, results: CalibrationResults, mask: np.ndarray, is_taken: np.ndarray
) -> list[Collision]:
    """Group the images in `mask` that are taken by their true and predicted label, most frequent first."""
    labels, predictions = (
        index.entry_labels[entries[mask]] for entries in (results.entries, results.predicted_entries)
    )
    pairs = Counter(zip(labels[is_taken[mask]], predictions[is_taken[mask]], strict=True))
    return [
        Collision(
            label=index.label_names[true],
            taken_by=index.label_names[predicted],
            share=count / np.sum(labels == true),
        )
        for (true, predicted), count in pairs.most_common()
    ]
