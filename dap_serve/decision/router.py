"""Builds a version's `RouterState` by pooling and calibrating the statistics of its tasks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dap_serve.decision.label_index import LabelIndex, Task
from dap_serve.decision.router_state import CalibrationResults, EarlyExit, RouterState
from dap_serve.decision.rule import (
    Prototypes,
    Similarities,
    TaskMatch,
    can_exit,
    compute_similarities,
    match_tasks,
    score_labels,
)
from dap_serve.decision.statistics import (
    FIXED_POINT_SCALE,
    ClassStatistics,
    fit_prototypes,
    flatten_views,
    l2_normalize,
    to_fixed_point,
    unpack_triangle,
)
from dap_serve.formats.architecture import Architecture

MAX_CALIBRATION_QUERIES = 3000  # over all tasks
MAX_FITTED_COSINES = 2_000_000
ARGMAX_LOGIT_SCALE = 1e5  # makes the softmax select the highest cosine


def sum_scatters(
    architecture: Architecture,
    added: Iterable[Task],
    removed: Iterable[Task] = (),
    initial: np.ndarray | None = None,
) -> np.ndarray:
    """Return `initial` + `added` - `removed` in fixed point: the full-depth triangle, then each exit's."""
    length = _get_triangle_length(architecture.query_width)
    exits_length = len(architecture.exit_depths) * _get_triangle_length(architecture.width)
    total = np.zeros(length + exits_length, np.int64) if initial is None else initial.copy()
    for operation, tasks in ((np.add, added), (np.subtract, removed)):
        for task in tasks:
            names = ("scatter", "exit_scatters") if task.checkpoint.info.exit_count else ("scatter",)
            values = to_fixed_point(np.concatenate(task.checkpoint.read_tensors(*names), axis=None))
            operation(total[: len(values)], values, out=total[: len(values)])
    return total


def build_router(
    index: LabelIndex, scatter_sums: np.ndarray, architecture: Architecture, unknown_rate: float
) -> RouterState:
    """Fit the decision rule for the tasks of `index`, given their `sum_scatters`.

    Calibration queries are subtracted from the statistics that score them, so they represent new images.
    """
    from dap_serve.decision.calibration import fit_head_weights, fit_unknown_thresholds  # imports SciPy

    builder, length = _RouterBuilder(index), _get_triangle_length(architecture.query_width)
    scatters = scatter_sums / FIXED_POINT_SCALE
    if architecture.traits.whitens_queries:
        fit = builder.fit_full_depth(scatters[:length])
    else:
        fit = builder.fit_plain_cosines()
    calibration = builder.predict_calibration_images(fit.match)
    true_tasks, rows = index.entry_tasks[builder.entries], np.arange(len(builder.entries))
    probabilities = fit.match.entry_probabilities
    prototype_likelihoods = (
        probabilities[rows, builder.entries] / index.sum_by_task(probabilities)[rows, true_tasks]
    )
    head_likelihoods = builder.concatenate(
        calibration_set.likelihoods for calibration_set in builder.calibration_sets
    )
    exits = []
    if all(task.checkpoint.info.exit_count for task in index.tasks):
        exits = builder.fit_exits(architecture, scatters[length:], fit.log_priors, calibration)
    return RouterState(
        prototypes=fit.prototypes,
        logit_scale=fit.logit_scale,
        log_priors=fit.log_priors,
        unknown_thresholds=fit_unknown_thresholds(
            fit.match.in_distribution_scores, fit.match.tasks, len(index.tasks), unknown_rate
        ),
        head_weights=fit_head_weights(head_likelihoods, prototype_likelihoods, true_tasks, len(index.tasks)),
        exits=exits,
        calibration=calibration,
    )


@dataclass(frozen=True)
class _Fit:
    prototypes: Prototypes
    logit_scale: float
    log_priors: np.ndarray  # [E]
    match: TaskMatch  # of the calibration queries


class _RouterBuilder:
    """Holds a bounded sample of the calibration images, without those of retired labels.

    A scatter cannot be split by label, so the statistics keep the rows of retired labels, which then
    contribute to the whitening and have no prototype.
    """

    def __init__(self, index: LabelIndex) -> None:
        self.index, self.checkpoints = index, [task.checkpoint for task in index.tasks]
        max_count = max(MAX_CALIBRATION_QUERIES // len(index.tasks), 1)
        self.calibration_sets = [
            checkpoint.read_calibration_set(max_count) for checkpoint in self.checkpoints
        ]
        label_counts = [len(checkpoint.info.labels) for checkpoint in self.checkpoints]
        self.row_offsets = np.cumsum([0, *label_counts[:-1]])  # [T], into the rows of the pooled statistics
        self.entry_rows = np.concatenate(
            [offset + task.active_rows for offset, task in zip(self.row_offsets, index.tasks, strict=True)]
        )  # [E]
        self.counts = np.concatenate([checkpoint.counts for checkpoint in self.checkpoints])
        self.view_counts = np.repeat(
            [checkpoint.info.view_count for checkpoint in self.checkpoints], label_counts
        )
        self.label_rows = [
            offset + calibration_set.labels
            for offset, calibration_set in zip(self.row_offsets, self.calibration_sets, strict=True)
        ]
        self.is_active = np.isin(np.concatenate(self.label_rows), self.entry_rows)
        self.entries = np.searchsorted(self.entry_rows, self.concatenate(self.label_rows))  # [P]
        self.queries = self.concatenate(
            calibration_set.queries[:, 0] for calibration_set in self.calibration_sets
        )  # [P, D]
        # A label that several tasks have is one label, so its entries share its prior.
        image_counts = (self.counts / self.view_counts)[self.entry_rows]
        self.label_totals = np.bincount(index.entry_labels, image_counts)[index.entry_labels]
        self.log_priors = np.log(image_counts / self.label_totals, dtype=np.float32)

    def concatenate(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        """Join one array per calibration set into [P, ...]."""
        return np.concatenate(list(arrays))[self.is_active]

    def fit_full_depth(self, triangle: np.ndarray) -> _Fit:
        from dap_serve.decision.calibration import fit_rare_label_margins

        means = np.concatenate([checkpoint.means for checkpoint in self.checkpoints])
        statistics = ClassStatistics(self.counts, means, unpack_triangle(triangle))
        views = map(
            flatten_views,
            (calibration_set.queries for calibration_set in self.calibration_sets),
            self.label_rows,
            strict=True,
        )
        held_out = statistics.subtract(*map(np.concatenate, zip(*views, strict=True)))
        similarities, logit_scale = self._calibrate(held_out, self.view_counts, self.queries)
        cosines, is_correct, entries = self._sample_cosines(similarities)
        tasks = self.index.entry_tasks[entries]
        margins = fit_rare_label_margins(cosines, is_correct, self.label_totals, tasks)
        log_priors = self.log_priors + logit_scale * margins
        match = match_tasks(similarities, logit_scale, log_priors, self.index)
        return _Fit(
            fit_prototypes(statistics, self.view_counts, self.entry_rows), logit_scale, log_priors, match
        )

    def fit_plain_cosines(self) -> _Fit:
        """For tasks with one learned key each, which a checkpoint repeats as every label's mean."""
        keys = np.concatenate([checkpoint.means for checkpoint in self.checkpoints])[self.entry_rows]
        width, index = keys.shape[1], self.index
        prototypes = Prototypes(
            np.zeros(width, np.float32), np.eye(width, dtype=np.float32), l2_normalize(keys)
        )
        log_priors = -np.log(np.diff(index.task_offsets)[index.entry_tasks], dtype=np.float32)
        match = match_tasks(
            compute_similarities(self.queries, prototypes), ARGMAX_LOGIT_SCALE, log_priors, index
        )
        return _Fit(prototypes, ARGMAX_LOGIT_SCALE, log_priors, match)

    def fit_exits(
        self,
        architecture: Architecture,
        triangles: np.ndarray,
        log_priors: np.ndarray,
        full_depth: CalibrationResults,
    ) -> list[EarlyExit]:
        """Fit the last exit first, since what an exit saves depends on where its images would exit later."""
        from dap_serve.decision.calibration import (
            FULL_DEPTH_COST,
            MIN_EXIT_QUERY_COUNT,
            compute_exit_costs,
            fit_exit_thresholds,
        )

        if (
            max(len(calibration_set.labels) for calibration_set in self.calibration_sets)
            < MIN_EXIT_QUERY_COUNT
        ):
            return []
        index, exits, costs = self.index, [], np.full(len(self.entries), FULL_DEPTH_COST)
        means = np.concatenate(
            [checkpoint.read_tensors("exit_means")[0] for checkpoint in self.checkpoints], axis=1
        )
        queries = np.concatenate([calibration_set.exit_queries for calibration_set in self.calibration_sets])
        for stage, triangle in reversed(list(enumerate(triangles.reshape(len(means), -1)))):
            statistics = ClassStatistics(
                self.counts // self.view_counts, means[stage], unpack_triangle(triangle)
            )
            held_out = statistics.subtract(queries[:, stage], np.concatenate(self.label_rows))
            similarities, logit_scale = self._calibrate(held_out, 1, queries[self.is_active, stage])
            match = match_tasks(similarities, logit_scale, log_priors, index)
            scores = score_labels(match.entry_probabilities, index)
            agrees = index.entry_labels[scores.entries] == index.entry_labels[full_depth.predicted_entries]
            exit_costs = compute_exit_costs(
                scores, agrees, architecture.exit_depths[stage] / architecture.depth
            )
            if thresholds := fit_exit_thresholds(match, scores, costs - exit_costs, len(index.tasks)):
                prototypes = fit_prototypes(statistics, 1, self.entry_rows)
                exits.append(EarlyExit(stage, prototypes, logit_scale, *thresholds))
                costs = np.where(can_exit(match, scores, *thresholds), exit_costs, costs)
        return exits[::-1]

    def predict_calibration_images(self, match: TaskMatch) -> CalibrationResults:
        """An image that matches its own task gets the prediction that training recorded, if there is one.

        That accounts for the head and the second passes, which cannot run here without the images.
        """
        index = self.index
        scores = score_labels(match.entry_probabilities, index)
        rows, confidences = [], []
        for offset, calibration_set in zip(self.row_offsets, self.calibration_sets, strict=True):
            rows.append(
                np.full(len(calibration_set.labels), -1)
                if calibration_set.predictions is None
                else offset + calibration_set.predictions
            )
            confidences.append(
                calibration_set.likelihoods
                if calibration_set.confidences is None
                else calibration_set.confidences
            )
        recorded_rows = self.concatenate(rows)
        is_recorded = (match.tasks == index.entry_tasks[self.entries]) & np.isin(
            recorded_rows, self.entry_rows
        )
        task_probabilities = index.sum_by_task(match.entry_probabilities).max(1)
        return CalibrationResults(
            entries=self.entries,
            rows=self.concatenate(
                np.arange(len(calibration_set.labels)) for calibration_set in self.calibration_sets
            ),
            predicted_entries=np.where(
                is_recorded, np.searchsorted(self.entry_rows, recorded_rows), scores.entries
            ),
            confidences=np.where(
                is_recorded, task_probabilities * self.concatenate(confidences), scores.confidences
            ),
        )

    def _calibrate(
        self, held_out: ClassStatistics, view_counts: np.ndarray | int, queries: np.ndarray
    ) -> tuple[Similarities, float]:
        """Return the similarities of `queries` [P, D], which `held_out` excludes, and their logit scale."""
        from dap_serve.decision.calibration import fit_logit_scale

        similarities = compute_similarities(queries, fit_prototypes(held_out, view_counts, self.entry_rows))
        cosines, is_correct, _ = self._sample_cosines(similarities)
        return similarities, fit_logit_scale(cosines, is_correct, self.log_priors)

    def _sample_cosines(self, similarities: Similarities) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a bounded number of rows: cosines [S, E], a mask of the true label, and true entries [S]."""
        sample = slice(None, None, 1 + similarities.cosines.size // MAX_FITTED_COSINES)
        labels, entries = self.index.entry_labels, self.entries[sample]
        return similarities.cosines[sample], labels[entries, None] == labels, entries


def _get_triangle_length(width: int) -> int:
    return width * (width + 1) // 2
