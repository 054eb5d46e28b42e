"""One run of `dap eval`: selects the versions, evaluates them, and applies the gates."""

from collections.abc import Sequence
from dataclasses import dataclass

from dap_serve.clients.client import StackClient
from dap_serve.clients.http import HttpStackClient
from dap_serve.engines.engine import create_engine
from dap_serve.errors import InvalidInputError, UnavailableError
from dap_serve.formats.base import Precision
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.inference.loader import EMPTY_STACK_MESSAGE
from dap_serve.storage.store import compute_digest
from dap_serve.utils.progress import Progress, ignore_progress
from dap_training.data.index import DatasetIndex
from dap_training.evaluation.comparison import Comparison, ResultPair, compare_results
from dap_training.evaluation.evaluator import (
    VersionResults,
    check_labels_overlap,
    evaluate_on_service,
    evaluate_snapshots,
    select_evaluation_split,
)
from dap_training.evaluation.gates import Gate, check_max_drop, check_min_accuracy
from dap_training.evaluation.metrics import EvaluationMetrics, ExampleResult, compute_metrics
from dap_training.evaluation.options import EvaluationOptions
from dap_training.evaluation.thresholds import OperatingPoint, compute_precision_curve, find_operating_point


class EvaluationSummary(EvaluationMetrics, frozen=True):
    """The output of `dap eval --json`. docs/evaluation.md describes each field."""

    checkpoint_tasks: list[str]
    unreadable_images: int
    comparison: Comparison | None
    target_precision: float | None
    threshold: float | None  # None if no threshold reaches `target_precision`
    coverage: float | None
    precision_interval: tuple[float, float] | None
    gates: list[Gate]


@dataclass(frozen=True)
class EvaluationRun:
    summary: EvaluationSummary
    results: list[ExampleResult]
    pairs: list[ResultPair]  # empty without a baseline
    precision_curve: list[OperatingPoint]


def run_evaluation(
    source: DatasetIndex,
    client: StackClient,
    options: EvaluationOptions,
    progress: Progress = ignore_progress,
) -> EvaluationRun:
    """Evaluate on the test split of `source`, else on its validation split, else on all of it."""
    index, checkpoints = select_evaluation_split(source), [Checkpoint.load(path) for path in options.ckpt]
    versions = _select_versions(client, options, checkpoints)
    (results, *baselines), errors = _evaluate_versions(
        index, client, versions, checkpoints, options.precision, progress
    )
    metrics = compute_metrics(results, versions[0], index.skipped + errors)
    pairs = list(zip(*baselines, results, strict=True)) if baselines else []
    comparison = compare_results(pairs, versions[1]) if pairs else None

    # A missing test image counts even if no test image is left, and another split is evaluated.
    splits = {None, "test", *(example.split for example in index.examples)}
    unreadable_count, gates = len(errors) + sum(split in splits for split in source.missing_image_splits), []
    if options.min_accuracy is not None:
        gates.append(check_min_accuracy(options.min_accuracy, results, unreadable_count))
    if options.max_drop is not None and comparison:
        gates.append(check_max_drop(options.max_drop, comparison, unreadable_count))

    curve = compute_precision_curve(
        [result.confidence for result in results], [result.is_correct for result in results]
    )
    target = options.target_precision
    point = None if target is None else find_operating_point(curve, target)
    summary = EvaluationSummary(
        **dict(metrics),
        checkpoint_tasks=sorted({checkpoint.info.name for checkpoint in checkpoints}),
        unreadable_images=unreadable_count,
        comparison=comparison,
        target_precision=target,
        threshold=point.threshold if point else None,
        coverage=point.coverage if point else None if target is None else 0,
        precision_interval=point.precision_interval if point else None,
        gates=gates,
    )
    return EvaluationRun(summary, results, pairs, curve)


def _select_versions(
    client: StackClient, options: EvaluationOptions, checkpoints: Sequence[Checkpoint]
) -> list[int]:
    """Return the version to evaluate, followed by the baseline if there is one."""
    current = client.list_versions(1).version
    version = current if options.version is None else options.version
    if not checkpoints and not client.list_tasks(version).tasks:
        raise UnavailableError(
            EMPTY_STACK_MESSAGE if version == current else f"Version {version} has no tasks."
        )
    if options.compare is None and options.max_drop is None:
        return [version]
    baseline = current if options.compare is None else options.compare
    stored_digests = {task.checkpoint for task in client.list_tasks(baseline).tasks}
    flag = "--compare" if options.max_drop is None else "--max-drop"
    if not stored_digests:
        raise InvalidInputError(f"{flag} has nothing to compare: version {baseline} has no tasks.")
    is_baseline = version == baseline and all(
        compute_digest(checkpoint.data) in stored_digests for checkpoint in checkpoints
    )
    if is_baseline and options.max_drop is not None:
        raise InvalidInputError(
            f"--max-drop would compare version {baseline} with itself. Give an earlier version with "
            "--compare, or a task that is not in the stack with --ckpt."
        )
    return [version, baseline]


def _evaluate_versions(
    index: DatasetIndex,
    client: StackClient,
    versions: list[int],
    checkpoints: Sequence[Checkpoint],
    precision: Precision | None,
    progress: Progress,
) -> VersionResults:
    """`checkpoints` apply to the first version. A service serves neither those nor another `precision`."""
    if isinstance(client, HttpStackClient) and not (checkpoints or precision):
        labels_by_version = {
            version: {label for task in client.list_tasks(version).tasks for label in task.labels}
            for version in versions
        }
        check_labels_overlap(index, sorted(labels_by_version[versions[0]]))
        results, errors = evaluate_on_service(index.examples, client, labels_by_version, progress)
        results_by_version = dict(zip(labels_by_version, results, strict=True))
        return [results_by_version[version] for version in versions], errors
    snapshots = [client.load_snapshot(versions[0], checkpoints), *map(client.load_snapshot, versions[1:])]
    check_labels_overlap(index, snapshots[0].label_index.label_names)
    engine = create_engine(snapshots[0].base, precision, bulk=True)
    return evaluate_snapshots(index.examples, snapshots, engine, progress)
