"""The stack client for direct access to a directory or an S3 prefix."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from dap_serve.clients.benchmark import BenchmarkResult, benchmark_stack
from dap_serve.decision.cost import estimate_accuracies
from dap_serve.decision.label_index import Task
from dap_serve.formats.base import Base, Precision
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.inference.candidate import create_candidate_snapshot
from dap_serve.inference.classifier import Classifier
from dap_serve.inference.snapshot import Snapshot
from dap_serve.review.listing import list_review_page
from dap_serve.review.queue import ReviewQueue
from dap_serve.schemas.predictions import Row, serialize_row
from dap_serve.schemas.review import FeedbackRequest, FeedbackResult, ReviewPage, ReviewQuery
from dap_serve.schemas.stack import TaskListing, TaskSummary, VersionListing, VersionSummary
from dap_serve.stack.stack import Stack

logger = logging.getLogger(__name__)


class LocalStackClient(Stack):
    """Implements `StackClient`."""

    def list_tasks(self, version: int | None = None) -> TaskListing:
        return list_tasks(self, version)

    def list_versions(self, limit: int, before: int | None = None) -> VersionListing:
        return list_versions(self, limit, before)

    def check_writable(self) -> None:
        self.store.check_writable()

    def get_base(self) -> Base | None:
        return self.base if self.has_base else None

    def create_base(self, build: Callable[[Stack], Base]) -> Base:
        return build(self)

    def predict_files(
        self, paths: Iterable[Path], top: int, task: str | None, version: int | None = None
    ) -> Iterator[Row]:
        return predict_files(self, paths, top, task, version)

    def load_snapshot(self, version: int, checkpoints: Sequence[Checkpoint] = ()) -> Snapshot:
        base, state = self.base, self.get_state(version)
        if state.tasks and not checkpoints:
            return Snapshot.from_stack(self, version)  # uses the cached router
        return create_candidate_snapshot(base, version, state, self.load_task, checkpoints)

    def run_benchmark(
        self, paths: Iterable[Path], seconds: float, precision: Precision | None = None
    ) -> BenchmarkResult:
        return benchmark_stack(self, paths, seconds, precision)

    @cached_property
    def review_queue(self) -> ReviewQueue:
        return ReviewQueue(self.store)

    def list_review(self, query: ReviewQuery) -> ReviewPage:
        version = self.version
        snapshot = Snapshot.from_stack(self, version) if self.get_state(version).tasks else None
        return list_review_page(self, self.review_queue, snapshot, query)

    def send_feedback(self, request: FeedbackRequest) -> FeedbackResult:
        return self.review_queue.apply_feedback(request)

    def read_review_image(self, capture_id: str) -> bytes:
        return self.review_queue.read_image(capture_id)

    def require_stack(self, option: str) -> Stack:
        return self


def list_tasks(stack: Stack, version: int | None = None) -> TaskListing:
    """Summarize the tasks of `version`, by default the current one."""
    version = stack.version if version is None else version
    state = stack.get_state(version)
    base = stack.base if stack.has_base else None
    label_index = stack.get_label_index(state)
    accuracies = estimate_accuracies(label_index, stack.router_cache.get(state)) if state.tasks else []
    return TaskListing(
        version=version,
        base=base.id if base else None,
        backbone=str(base.architecture) if base else None,
        compiler_version=base.compiler_version if base else None,
        unknown_rate=state.unknown_rate,
        tasks=list(map(summarize_task, label_index.tasks, accuracies, strict=True)),
    )


def summarize_task(task: Task, accuracy: float | None = None) -> TaskSummary:
    info = task.checkpoint.info
    return TaskSummary(
        name=task.name,
        labels=task.labels,
        images=info.image_count,
        accuracy=accuracy,
        own_generator=info.generator_threshold is not None,
        checkpoint=task.id,
        bytes=task.checkpoint.size,
        relabelled={label: task.relabelled[label] for label in info.labels if label in task.relabelled},
    )


def list_versions(stack: Stack, limit: int, before: int | None = None) -> VersionListing:
    """Summarize the newest `limit` readable versions below `before`."""
    versions = [
        VersionSummary(
            version=manifest.version,
            created=manifest.created,
            change=manifest.change,
            tasks=list(manifest.state.tasks),
        )
        for manifest in itertools.islice(stack.iter_manifests(before), limit)
    ]
    return VersionListing(version=stack.version, versions=versions)


def predict_files(
    stack: Stack,
    paths: Iterable[Path],
    top: int,
    task: str | None,
    version: int | None = None,
    precision: Precision | None = None,
) -> Iterator[Row]:
    """Classify `paths` with `version`, by default the newest, and yield one row for each."""
    lookahead, row_paths, image_paths = itertools.tee(paths, 3)
    is_bulk = len(list(itertools.islice(lookahead, 2))) > 1
    del lookahead  # or `tee` would buffer every path for it
    classifier = Classifier(stack, version=version, precision=precision, bulk=is_bulk)
    snapshot = classifier.get_snapshot(task)
    logger.debug("Version %d, %s on %s.", snapshot.version, classifier.engine.precision, classifier.provider)
    for result, path in zip(classifier.classify_images(snapshot, image_paths, top), row_paths, strict=True):
        yield serialize_row(str(path), result, snapshot.version)
