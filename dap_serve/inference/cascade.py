"""The path of a batch through a version: early exits, the full-depth pass, the zoom and adapted passes.

Each stage runs on the images that the earlier ones left undecided.
"""

from dataclasses import dataclass

import numpy as np

from dap_serve.decision import rule
from dap_serve.decision.zoom import create_zoom_views
from dap_serve.engines.engine import Engine, QueryReader, compute_queries
from dap_serve.inference.snapshot import Snapshot
from dap_serve.utils.blas import single_threaded_blas


@dataclass(frozen=True)
class Decisions:
    """The results for N images."""

    probabilities: np.ndarray  # [N, C]
    predicted_tasks: np.ndarray  # [N], the task that contributes most to the most probable label
    matched_tasks: np.ndarray  # [N], the task that task matching selected
    # [N], the in-distribution score minus the matched task's threshold. Infinite after an early exit.
    unknown_margins: np.ndarray
    depths: np.ndarray  # [N], the number of layers that the first pass needed
    used_zoom_pass: np.ndarray  # [N]
    used_adapted_pass: np.ndarray  # [N]
    queries: dict[int, np.ndarray]  # the full-depth query [D] of each row that did not exit early

    @property
    def is_unknown(self) -> np.ndarray:
        return self.unknown_margins < 0

    @property
    def used_second_pass(self) -> np.ndarray:
        return self.used_zoom_pass | self.used_adapted_pass


def run_cascade(
    snapshot: Snapshot, engine: Engine, pixels: np.ndarray, forced_task: int | None = None
) -> Decisions:
    """Classify uint8 `pixels` [N, size, size, 3]. Experiments give `forced_task` to bypass task matching."""
    with single_threaded_blas:
        return _Cascade(snapshot, engine, pixels, forced_task).run()


def decide_from_queries(snapshot: Snapshot, queries: np.ndarray) -> Decisions:
    """Classify full-depth `queries` [N, D]. Without pixels, there is no early exit and no second pass."""
    batch = _Batch(snapshot, len(queries))
    batch.run_full_depth_pass(np.arange(len(queries)), queries)
    return batch.get_decisions()


class _Batch:
    """The state of one batch. `rows` are always sorted indices into the batch."""

    def __init__(self, snapshot: Snapshot, count: int, forced_task: int | None = None) -> None:
        self.snapshot, self.index, self.router = snapshot, snapshot.label_index, snapshot.router
        self.log_priors = self.router.log_priors
        if forced_task is not None:
            self.log_priors = np.where(self.index.entry_tasks == forced_task, self.log_priors, -np.inf)
        self.entry_probabilities = np.zeros((count, len(self.log_priors)), np.float32)
        self.head_confidences = np.ones(count, np.float32)
        self.matched_tasks = np.zeros(count, np.int64)
        self.unknown_margins = np.full(count, np.inf, np.float32)
        self.depths = np.full(count, snapshot.base.architecture.depth)
        self.used_zoom_pass, self.used_adapted_pass = np.zeros((2, count), bool)
        self.queries: dict[int, np.ndarray] = {}

    def run_full_depth_pass(self, rows: np.ndarray, queries: np.ndarray) -> None:
        self.queries = dict(zip(rows.tolist(), queries, strict=True))
        match = self.match(queries)
        thresholds = self.router.unknown_thresholds[match.tasks]
        self.unknown_margins[rows] = match.in_distribution_scores - thresholds
        self.apply_heads(rows, queries, match.entry_probabilities, match.tasks)

    def get_decisions(self) -> Decisions:
        scores = rule.score_labels(self.entry_probabilities, self.index)
        return Decisions(
            scores.probabilities,
            self.index.entry_tasks[scores.entries],
            self.matched_tasks,
            self.unknown_margins,
            self.depths,
            self.used_zoom_pass,
            self.used_adapted_pass,
            self.queries,
        )

    def match(self, queries: np.ndarray) -> rule.TaskMatch:
        similarities = rule.compute_similarities(queries, self.router.prototypes)
        return rule.match_tasks(similarities, self.router.logit_scale, self.log_priors, self.index)

    def apply_heads(
        self, rows: np.ndarray, queries: np.ndarray, entry_probabilities: np.ndarray, tasks: np.ndarray
    ) -> None:
        """Record a match, and mix each row's probabilities within its matched task with that task's head."""
        self.entry_probabilities[rows], self.matched_tasks[rows] = entry_probabilities, tasks
        for task_index in set(tasks.tolist()):
            mask = tasks == task_index
            probabilities = rule.apply_head(queries[mask], self.index.tasks[task_index].head)
            block, weight = (
                (rows[mask], self.index.get_entries(task_index)),
                self.router.head_weights[task_index],
            )
            self.entry_probabilities[block] = rule.mix_head(
                self.entry_probabilities[block], probabilities, weight
            )
            self.head_confidences[rows[mask]] = probabilities.max(1)


class _Cascade(_Batch):
    """A batch with its pixels, which the early exits and the second passes need."""

    def __init__(
        self, snapshot: Snapshot, engine: Engine, pixels: np.ndarray, forced_task: int | None
    ) -> None:
        super().__init__(snapshot, len(pixels), forced_task)
        self.engine, self.pixels = engine, pixels
        self.exits = self.router.exits if engine.exit_count and forced_task is None else []

    def run(self) -> Decisions:
        read_queries = self.engine.encode(self.pixels, self.snapshot.base.generator)
        rows = self.run_early_exits(read_queries)
        if len(rows):
            queries = read_queries(self.engine.exit_count, rows)
            self.run_full_depth_pass(rows, queries)
            self.run_zoom_pass(rows, queries)
            self.run_adapted_pass(rows)
        return self.get_decisions()

    def run_early_exits(self, read_queries: QueryReader) -> np.ndarray:
        """Return the rows that did not exit."""
        rows = np.arange(len(self.pixels))
        for early_exit in self.exits:
            similarities = rule.compute_similarities(
                read_queries(early_exit.stage, rows), early_exit.prototypes
            )
            match = rule.match_tasks(similarities, early_exit.logit_scale, self.log_priors, self.index)
            scores = rule.score_labels(match.entry_probabilities, self.index)
            exits = rule.can_exit(match, scores, early_exit.min_confidence, early_exit.min_cosines)
            self.entry_probabilities[rows[exits]] = match.entry_probabilities[exits]
            self.matched_tasks[rows[exits]] = match.tasks[exits]
            self.depths[rows[exits]] = self.snapshot.base.architecture.exit_depths[early_exit.stage]
            if not len(rows := rows[~exits]):
                break
        return rows

    def run_zoom_pass(self, rows: np.ndarray, queries: np.ndarray) -> None:
        """Match again on the mean of both views, for images with a low confidence."""
        has_zoom_view = self.snapshot.has_zoom_view
        confidences = self.index.sum_by_label(self.entry_probabilities[rows]).max(1)
        mask = has_zoom_view[self.matched_tasks[rows]] & rule.needs_zoom_pass(confidences)
        if not len(rows := rows[mask]):
            return
        self.used_zoom_pass[rows] = True
        views = create_zoom_views(self.pixels[rows])
        queries = (queries[mask] + compute_queries(self.engine, views, self.snapshot.base.generator)) / 2
        match = self.match(queries)
        mask = has_zoom_view[match.tasks]  # a zoom view could mislead a head that was fitted without any
        self.apply_heads(rows[mask], queries[mask], match.entry_probabilities[mask], match.tasks[mask])

    def run_adapted_pass(self, rows: np.ndarray) -> None:
        """Let the matched task's generator and adapted head contribute, where its head is not confident."""
        thresholds, shared_head = self.snapshot.generator_thresholds, self.snapshot.shared_head
        rows = rows[
            rule.needs_adapted_pass(self.head_confidences[rows], thresholds[self.matched_tasks[rows]])
        ]
        self.used_adapted_pass[rows] = True
        for task_index in set(self.matched_tasks[rows].tolist()):
            task, task_rows = self.index.tasks[task_index], rows[self.matched_tasks[rows] == task_index]
            queries = compute_queries(self.engine, self.pixels[task_rows], task.checkpoint.generator)
            block = task_rows, slice(None) if shared_head else self.index.get_entries(task_index)
            probabilities = rule.apply_head(queries, shared_head or task.adapted_head or task.head)
            self.entry_probabilities[block] = rule.mix_head(
                self.entry_probabilities[block], probabilities, task.checkpoint.info.generator_weight
            )
