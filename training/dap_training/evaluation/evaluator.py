"""Classifies labelled images with the serving code, in this process or on a service."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dap_serve.clients.http import HttpStackClient
from dap_serve.clients.remote_classifier import MAX_CONCURRENT_REQUESTS
from dap_serve.engines.engine import Engine
from dap_serve.errors import InvalidInputError
from dap_serve.inference.batches import map_batches
from dap_serve.inference.cascade import run_cascade
from dap_serve.inference.classifier import Classifier
from dap_serve.inference.snapshot import Snapshot
from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.utils.concurrency import map_ordered
from dap_serve.utils.progress import Progress, ignore_progress, track_progress
from dap_serve.utils.text import escape_surrogates
from dap_training.data.encoder import Encoder
from dap_training.data.index import DatasetIndex, Example, Source, read_index
from dap_training.evaluation.metrics import EvaluationMetrics, ExampleResult, compute_metrics

# For each version, the results of the same readable examples; and the error message of each other example.
type VersionResults = tuple[list[list[ExampleResult]], list[str]]


@dataclass(frozen=True)
class Evaluation:
    scores: EvaluationMetrics
    results: list[ExampleResult] = field(repr=False)


def evaluate(
    source: Source,
    classifier: Classifier,
    *,
    dataset_options: DatasetOptions | None = None,
    progress: Progress = ignore_progress,
) -> Evaluation:
    """Evaluate `classifier` on the test split of `source`, else its validation split, else all of it."""
    index, snapshot = select_evaluation_split(read_index(source, dataset_options)), classifier.get_snapshot()
    check_labels_overlap(index, snapshot.label_index.label_names)
    results, skipped = evaluate_examples(index.examples, snapshot, classifier.engine, progress)
    return Evaluation(compute_metrics(results, snapshot.version, index.skipped + skipped), results)


def select_evaluation_split(index: DatasetIndex) -> DatasetIndex:
    candidates = index.select_splits("test"), index.select_splits("validation"), index
    return next(candidate for candidate in candidates if candidate.examples)


def check_labels_overlap(index: DatasetIndex, stack_labels: Sequence[str]) -> None:
    if set(index.labels).isdisjoint(stack_labels):
        raise InvalidInputError(
            f"The stack has none of the source's labels, such as {index.labels[0]!r}. "
            f"Use the stack's label names, such as {stack_labels[0]!r}."
        )


def evaluate_examples(
    examples: Sequence[Example],
    snapshot: Snapshot,
    engine: Engine,
    progress: Progress = ignore_progress,
    forced_task: int | None = None,
) -> tuple[list[ExampleResult], list[str]]:
    """Return the result of each readable example, and the error message of each other one."""
    (results,), errors = evaluate_snapshots(examples, [snapshot], engine, progress, forced_task)
    return results, errors


def evaluate_snapshots(
    examples: Sequence[Example],
    snapshots: Sequence[Snapshot],
    engine: Engine,
    progress: Progress = ignore_progress,
    forced_task: int | None = None,
) -> VersionResults:
    """Evaluate `snapshots` of one base. They share each image's decoding and its passes of the backbone."""
    base = snapshots[0].base
    config = base.architecture

    def classify(pixels: np.ndarray) -> list[tuple[partial[ExampleResult], ...]]:
        encoder = Encoder(engine, config, base.id, {}, ignore_progress) if len(snapshots) > 1 else engine
        columns = (_classify_batch(snapshot, encoder, pixels, forced_task) for snapshot in snapshots)
        return list(zip(*columns, strict=True))

    def complete_result(
        result: partial[ExampleResult], example: Example, snapshot: Snapshot
    ) -> ExampleResult:
        index = snapshot.label_index
        return result(
            example,
            has_known_label=example.label in index.label_indices,
            is_match_correct=example.label in index.tasks[result.keywords["matched_task"]].labels,
        )

    outputs = map_batches(
        examples, lambda example: example.read_pixels(config.size, config.pixel_range), classify, engine
    )
    rows = (
        output
        if isinstance(output, InvalidInputError)
        else [
            complete_result(result, example, snapshot)
            for result, snapshot in zip(output, snapshots, strict=True)
        ]
        for output, example in zip(outputs, examples, strict=True)
    )
    return _collect_results(track_progress(rows, progress, "Classifying", len(examples)), len(snapshots))


def evaluate_on_service(
    examples: Sequence[Example],
    client: HttpStackClient,
    labels_by_version: dict[int, set[str]],
    progress: Progress = ignore_progress,
) -> VersionResults:
    """Let the service classify each example with each version in `labels_by_version`."""

    def classify(example: Example) -> list[ExampleResult] | InvalidInputError:
        try:
            content = example.read_content()
            predictions = [
                client.classify_image(content, version, example.name) for version in labels_by_version
            ]
        except InvalidInputError as error:
            return error.with_traceback(None)  # its frames would keep the image in memory
        return [
            ExampleResult(
                example,
                predicted=prediction.label,
                confidence=prediction.confidence,
                has_known_label=example.label in labels_by_version[prediction.version],
                is_unknown=prediction.unknown,
                used_early_exit=prediction.early_exit,
                used_second_pass=prediction.second_pass,
            )
            for prediction in predictions
        ]

    rows = map_ordered(classify, examples, MAX_CONCURRENT_REQUESTS)
    return _collect_results(
        track_progress(rows, progress, "Classifying", len(examples)), len(labels_by_version)
    )


def _classify_batch(
    snapshot: Snapshot, engine: Engine, pixels: np.ndarray, forced_task: int | None
) -> list[partial[ExampleResult]]:
    """Return each image's result, without the fields that depend on its example."""
    decisions, depth = run_cascade(snapshot, engine, pixels, forced_task), snapshot.base.architecture.depth
    return [
        partial(
            ExampleResult,
            predicted=snapshot.label_index.label_names[probabilities.argmax()],
            confidence=float(probabilities.max()),
            is_unknown=bool(decisions.is_unknown[row]),
            used_early_exit=bool(decisions.depths[row] < depth),
            used_second_pass=bool(decisions.used_second_pass[row]),
            matched_task=int(decisions.matched_tasks[row]),
            unknown_margin=float(decisions.unknown_margins[row]),
            depth_fraction=float(decisions.depths[row] / depth),
            used_zoom_pass=bool(decisions.used_zoom_pass[row]),
            used_adapted_pass=bool(decisions.used_adapted_pass[row]),
        )
        for row, probabilities in enumerate(decisions.probabilities)
    ]


def _collect_results(
    rows: Iterable[list[ExampleResult] | InvalidInputError], version_count: int
) -> VersionResults:
    results, errors = [], []
    for row in rows:
        if isinstance(row, InvalidInputError):
            errors.append(escape_surrogates(str(row)))
        else:
            results.append(row)
    return [[row[column] for row in results] for column in range(version_count)], errors
