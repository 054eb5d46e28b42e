"""The tasks of a version, laid out as entries: one entry for each label of each task."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dap_serve.formats.checkpoint import Checkpoint, Head


@dataclass(frozen=True)
class Task:
    """A checkpoint with its label changes applied. `relabelled` maps a retired label to None."""

    checkpoint: Checkpoint
    id: str
    relabelled: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.checkpoint.info.name

    @cached_property
    def active_rows(self) -> np.ndarray:
        """The indices of the checkpoint's labels that are not retired."""
        return np.flatnonzero([bool(self.relabelled.get(old, old)) for old in self.checkpoint.info.labels])

    @cached_property
    def labels(self) -> list[str]:
        return [new for old in self.checkpoint.info.labels if (new := self.relabelled.get(old, old))]

    @cached_property
    def head(self) -> Head:
        return self._select_active(self.checkpoint.head)

    @cached_property
    def adapted_head(self) -> Head | None:
        return self.checkpoint.adapted_head and self._select_active(self.checkpoint.adapted_head)

    def _select_active(self, head: Head) -> Head:
        return Head(head.weight[self.active_rows], head.bias[self.active_rows]) if self.relabelled else head


class LabelIndex:
    """Index arrays over T tasks in order of name, C distinct labels in order of name, and E entries."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.tasks = sorted(tasks, key=lambda task: task.name)
        entry_names = [label for task in self.tasks for label in task.labels]
        entry_counts = [len(task.labels) for task in self.tasks]
        self.task_names = [task.name for task in self.tasks]
        self.label_names = sorted(set(entry_names))
        self.label_indices = {name: index for index, name in enumerate(self.label_names)}
        self.entry_labels = np.array([self.label_indices[name] for name in entry_names], np.int64)  # [E]
        self.entry_tasks = np.repeat(np.arange(len(self.tasks), dtype=np.int64), entry_counts)  # [E]
        self.task_offsets = np.cumsum([0, *entry_counts], dtype=np.int64)  # [T + 1]
        self._label_order = np.argsort(self.entry_labels, kind="stable")
        self._label_offsets = np.searchsorted(
            self.entry_labels[self._label_order], range(len(self.label_names))
        )

    def get_entries(self, task_index: int) -> slice:
        return slice(self.task_offsets[task_index], self.task_offsets[task_index + 1])

    def sum_by_task(self, values: np.ndarray) -> np.ndarray:
        """[N, E] → [N, T]."""
        return np.add.reduceat(values, self.task_offsets[:-1], axis=1)

    def sum_by_label(self, values: np.ndarray) -> np.ndarray:
        """[N, E] → [N, C]."""
        return np.add.reduceat(values[:, self._label_order], self._label_offsets, axis=1)
