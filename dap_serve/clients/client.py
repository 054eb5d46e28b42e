"""The interface through which commands use a stack, whether they access its files or a service."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from dap_serve.clients.benchmark import BenchmarkResult
from dap_serve.formats.base import Base, Precision
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.inference.snapshot import Snapshot
from dap_serve.schemas.predictions import Row
from dap_serve.schemas.review import FeedbackRequest, FeedbackResult, ReviewPage, ReviewQuery
from dap_serve.schemas.stack import TaskListing, VersionListing, WriteResult
from dap_serve.stack.stack import Stack


class StackClient(Protocol):
    """Every implementation returns the same results and raises the same error types.

    The write methods are those of `Stack`.
    """

    def list_tasks(self, version: int | None = None) -> TaskListing: ...

    def list_versions(self, limit: int, before: int | None = None) -> VersionListing: ...

    def add(
        self,
        checkpoint: Checkpoint,
        *,
        replace: bool = False,
        drop_labels: bool = False,
        dry_run: bool = False,
        expect: int | None = None,
    ) -> WriteResult: ...

    def remove(self, name: str, *, expect: int | None = None) -> WriteResult: ...

    def rollback(self, version: int, *, expect: int | None = None) -> WriteResult: ...

    def rename_label(self, label: str, to: str, *, expect: int | None = None) -> WriteResult: ...

    def retire_label(self, label: str, *, expect: int | None = None) -> WriteResult: ...

    def set_unknown_rate(self, rate: float, *, expect: int | None = None) -> WriteResult: ...

    def check_writable(self) -> None:
        """Raise the error that a write would raise for lack of access, before any training starts."""

    def get_base(self) -> Base | None:
        """Return the base, or None if the stack has none yet."""

    def create_base(self, build: Callable[[Stack], Base]) -> Base:
        """Give the stack the base that `build` creates in an empty `Stack`."""

    def predict_files(
        self, paths: Iterable[Path], top: int, task: str | None, version: int | None = None
    ) -> Iterator[Row]:
        """Yield one row for each path, in order, from `version` or the newest. It may have an `error`."""

    def load_snapshot(self, version: int, checkpoints: Sequence[Checkpoint] = ()) -> Snapshot:
        """Load `version` into this process, as it would be with `checkpoints`. Nothing is written."""

    def run_benchmark(
        self, paths: Iterable[Path], seconds: float, precision: Precision | None = None
    ) -> BenchmarkResult:
        """Measure latency and throughput on the image files `paths` for about `seconds`."""

    def list_review(self, query: ReviewQuery) -> ReviewPage: ...

    def send_feedback(self, request: FeedbackRequest) -> FeedbackResult: ...

    def read_review_image(self, capture_id: str) -> bytes:
        """Return a captured image as a JPEG file."""

    def require_stack(self, option: str) -> Stack:
        """Return direct access to the stack's files, or raise InvalidInputError that names `option`."""
