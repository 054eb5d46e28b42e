"""The service's subprocess for one upload: `python -m dap_training.job_process DIRECTORY [--inspect]`.

It reads spec.json and `upload` from DIRECTORY, or the images from the review queue, and prints one JSON
`JobEvent` on each line. The last event has an error, or the report (after task.pt is written), or with
--inspect the upload's summary. When stdin closes, the service has exited: the process then deletes DIRECTORY
and exits too.
"""

import os
import shutil
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import dap_training
from dap_serve.errors import DapError, InvalidInputError, NotFoundError, UnavailableError
from dap_serve.review.queue import ReviewQueue
from dap_serve.schemas.datasets import ExampleSummary, UploadSummary
from dap_serve.schemas.jobs import JobEvent, JobSpec
from dap_serve.schemas.training import Validation
from dap_serve.stack.stack import Stack
from dap_serve.storage.store import compute_digest
from dap_serve.utils.text import escape_surrogates
from dap_training.data.index import DatasetIndex, Example
from dap_training.data.upload import read_upload


def main(directory: Path, *, inspect_only: bool) -> None:
    if hasattr(os, "nice") and not inspect_only:
        os.nice(19)  # before any thread starts, so that all inherit it
    threading.Thread(target=_exit_with_service, args=[directory], daemon=True).start()
    try:
        spec = JobSpec.model_validate_json((directory / "spec.json").read_bytes())
        if spec.source == "review":
            _send_event(_train_on_review_queue(directory, spec))
            return
        index = read_upload(directory / "upload", spec.files, spec.name, spec.dataset_options)
        _send_event(_summarize_upload(index) if inspect_only else _train_task(directory, spec, index))
    except DapError as error:
        message = str(error).replace(f"{directory}{os.sep}", "")
        _send_event(JobEvent(error=escape_surrogates(message), error_status=error.status))
    except OSError as error:
        message = f"The job cannot read or write its files: {error.strerror or error}. Free disk space."
        _send_event(JobEvent(error=message, error_status=UnavailableError.status))


def _summarize_upload(index: DatasetIndex) -> JobEvent:
    examples = [
        ExampleSummary(name=escape_surrogates(example.name), label=example.label, split=example.split)
        for example in index.examples
    ]
    return JobEvent(summary=UploadSummary(**dict(index.summarize()), examples=examples))


def _train_on_review_queue(directory: Path, spec: JobSpec) -> JobEvent:
    queue = ReviewQueue(Stack(spec.stack).store)
    state = queue.read_state()
    labels = {capture.image: state.labels[capture.image] for capture in state.labelled}

    def read_image(capture_id: str) -> bytes:
        try:
            return queue.read_image(capture_id)
        except NotFoundError:  # as an invalid image, it is skipped and reported
            raise InvalidInputError(f"{capture_id} was discarded.") from None

    examples = [
        Example(capture.id, labels[capture.image], partial(read_image, capture.id))
        for capture in state.labelled
    ]
    if not examples:
        raise InvalidInputError("The review queue no longer has a labelled image.")
    event = _train_task(directory, spec, DatasetIndex(spec.name, examples))
    queue.save_training_labels(compute_digest((directory / "task.pt").read_bytes()), labels)
    return event


def _train_task(directory: Path, spec: JobSpec, index: DatasetIndex) -> JobEvent:
    from dap_training.task import run_training  # imports torch, which --inspect does without

    def report_progress(stage: str, done: int, total: int) -> None:
        _send_event(JobEvent(stage=stage, done=done, total=total))

    uploaded_labels = {example.label for example in index.examples}
    stack, cache, index = Stack(spec.stack), directory / "cache", index.select_training_data()
    if not stack.has_base:
        dap_training.init_base(stack, None if spec.quick else index, progress=report_progress, cache=cache)
    result = run_training(
        index, stack.base, name=spec.name, quick=spec.quick, progress=report_progress, cache=cache
    )
    (directory / "task.pt").write_bytes(result.checkpoint.data)
    unusable_labels = sorted(uploaded_labels - set(result.checkpoint.info.labels))
    validation = Validation()
    with suppress(DapError):  # the job reports that error when it adds the task, and keeps the task
        cost = stack.add(result.checkpoint, replace=True, drop_labels=True, dry_run=True).cost
        validation = cost.validation if cost else validation
    return JobEvent(report=result.create_report(validation), unusable_labels=unusable_labels)


def _send_event(event: JobEvent) -> None:
    print(event.model_dump_json(ensure_ascii=True), flush=True)


def _exit_with_service(directory: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), inspect_only="--inspect" in sys.argv[2:])
