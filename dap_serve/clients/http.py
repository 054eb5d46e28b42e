"""The stack client for a running service."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_cache_path

from dap_serve.clients.benchmark import BenchmarkResult, BenchmarkRun
from dap_serve.clients.remote_classifier import MAX_CONCURRENT_REQUESTS, Client
from dap_serve.clients.session import Body
from dap_serve.decision.label_index import Task
from dap_serve.errors import ConflictError, InvalidInputError
from dap_serve.formats.base import Base, Precision
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.manifest import StackState, TaskReference
from dap_serve.formats.record import require_name
from dap_serve.images import ImageSource
from dap_serve.inference.candidate import create_candidate_snapshot
from dap_serve.inference.snapshot import Snapshot
from dap_serve.schemas.predictions import Prediction, Row, require_prediction, serialize_row
from dap_serve.schemas.review import FeedbackRequest, FeedbackResult, ReviewPage, ReviewQuery
from dap_serve.schemas.stack import TaskListing, VersionListing, WriteResult
from dap_serve.stack.base_archive import archive_base, install_base
from dap_serve.stack.stack import Stack


class HttpStackClient(Client):
    """Implements `StackClient`."""

    def list_tasks(self, version: int | None = None) -> TaskListing:
        return TaskListing(**self._session.request_json("GET", "tasks", version=version))

    def list_versions(self, limit: int, before: int | None = None) -> VersionListing:
        return VersionListing(**self._session.request_json("GET", "versions", limit=limit, before=before))

    def add(
        self,
        checkpoint: Checkpoint,
        *,
        replace: bool = False,
        drop_labels: bool = False,
        dry_run: bool = False,
        expect: int | None = None,
    ) -> WriteResult:
        return self._write(
            "POST",
            "tasks",
            checkpoint.data,
            replace=replace,
            drop_labels=drop_labels,
            dry_run=dry_run,
            expect=expect,
        )

    def remove(self, name: str, *, expect: int | None = None) -> WriteResult:
        return self._write("DELETE", f"tasks/{quote(require_name(name), safe='')}", expect=expect)

    def rollback(self, version: int, *, expect: int | None = None) -> WriteResult:
        return self._write("POST", "rollback", version=version, expect=expect)

    def rename_label(self, label: str, to: str, *, expect: int | None = None) -> WriteResult:
        return self._write(
            "POST", "labels/rename", label=require_name(label), to=require_name(to), expect=expect
        )

    def retire_label(self, label: str, *, expect: int | None = None) -> WriteResult:
        return self._write("POST", "labels/retire", label=require_name(label), expect=expect)

    def set_unknown_rate(self, rate: float, *, expect: int | None = None) -> WriteResult:
        return self._write("POST", "unknown-rate", rate=rate, expect=expect)

    def check_writable(self) -> None:
        self._session.request_json("GET", "jobs")  # changes nothing, and requires the write token

    def get_base(self) -> Base | None:
        """Download the base into the user's cache directory, once for each version of its graphs."""
        listing = self.list_tasks()
        if listing.base is None:
            return None
        directory_name = f"{listing.base}.{listing.compiler_version or 0}"
        cache = Stack(user_cache_path("dap-serve") / "bases" / directory_name)
        if not cache.has_base:
            with self._session.open_response("GET", "base") as response, tempfile.TemporaryFile() as file:
                file.writelines(response.iter_bytes())
                file.seek(0)
                install_base(cache, file)
        return cache.base

    def create_base(self, build: Callable[[Stack], Base]) -> Base:
        self.check_writable()
        if self.list_tasks().base:
            raise ConflictError("The service already has a base, which is permanent.")
        with tempfile.TemporaryDirectory() as directory:
            self._session.request_json("PUT", "base", archive_base(build(Stack(directory))))
        if (base := self.get_base()) is None:
            raise ConflictError("The service's stack was deleted after the upload. Run the command again.")
        return base

    def predict_files(
        self, paths: Iterable[Path], top: int, task: str | None, version: int | None = None
    ) -> Iterator[Row]:
        # An error response has no version, so its row repeats the last known one.
        row_version = version or self._session.request_json("GET", "status")["version"]
        row_paths, image_paths = itertools.tee(paths)
        for result, path in zip(self._stream(image_paths, top, task, version), row_paths, strict=True):
            row_version = row_version if isinstance(result, InvalidInputError) else result.version
            yield serialize_row(str(path), result, row_version)

    def classify_image(self, image: ImageSource, version: int, name: str) -> Prediction:
        """Return the service's prediction at `version`. `name` is for the error about an invalid image."""
        return require_prediction(self._without_capture()._classify(image, 1, None, version, name))

    def load_snapshot(self, version: int, checkpoints: Sequence[Checkpoint] = ()) -> Snapshot:
        """Download the base and the checkpoints of `version`, which requires the write token."""

        def download_task(name: str, reference: TaskReference) -> Task:
            with self._session.open_response("GET", "checkpoint", task=name, version=version) as response:
                data = response.read()
            checkpoint = Checkpoint(data, f"The service's task {name!r}")
            return Task(checkpoint, reference.checkpoint, reference.relabelled)

        listing = self.list_tasks(version)
        if listing.tasks:
            self.check_writable()  # before the download of the base
        if (base := self.get_base()) is None:
            raise ConflictError("The service has no base yet. Run `dap init --server URL` first.")
        references = {
            task.name: TaskReference(checkpoint=task.checkpoint, relabelled=task.relabelled)
            for task in listing.tasks
        }
        state = StackState(tasks=references, unknown_rate=listing.unknown_rate)
        return create_candidate_snapshot(base, version, state, download_task, checkpoints)

    def run_benchmark(
        self, paths: Iterable[Path], seconds: float, precision: Precision | None = None
    ) -> BenchmarkResult:
        if precision:
            self.require_stack("--precision")
        run = BenchmarkRun(paths, seconds)
        run.measure_latency(self._without_capture().stream)
        run.measure_throughput(self._without_capture().stream)
        status = self._session.request_json("GET", "status")
        return run.create_result(
            status["version"], status["provider"], status["precision"], None, MAX_CONCURRENT_REQUESTS
        )

    def list_review(self, query: ReviewQuery) -> ReviewPage:
        return ReviewPage(**self._session.request_json("GET", "review", **query.model_dump()))

    def send_feedback(self, request: FeedbackRequest) -> FeedbackResult:
        body = request.model_dump_json(exclude_unset=True).encode()
        return FeedbackResult(**self._session.request_json("POST", "feedback", body))

    def read_review_image(self, capture_id: str) -> bytes:
        with self._session.open_response("GET", f"review/images/{quote(capture_id, safe='')}") as response:
            return response.read()

    def require_stack(self, option: str) -> Stack:
        raise InvalidInputError(f"{option} needs access to the stack's files. Give --stack, not --server.")

    def _write(self, method: str, route: str, body: Body = None, **parameters: object) -> WriteResult:
        return WriteResult(**self._session.request_json(method, route, body, **parameters))
