"""`dap demo`: a running service gets one task by upload, and learns another from its own traffic."""

import secrets
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

import dap_training
from dap_serve.cli.output import format_count, print_line, print_write_result, show_progress
from dap_serve.cli.review import print_production_accuracy
from dap_serve.errors import DapError
from dap_serve.schemas.review import MAX_PAGE_GROUPS, ReviewPage
from dap_serve.schemas.stack import WriteResult
from dap_serve.stack.stack import Stack
from dap_training.data.index import DatasetIndex, Example, read_index
from dap_training.data.task_splits import Preset, split_tasks
from dap_training.task import run_training

from ..jobs.job import Job
from .background import reserve_port, run_in_background
from .launch import build_launch_command

TASK_NAMES = ("first", "second", "third")
MAX_LABELS = 10
IMAGES_PER_LABEL = {"train": 40, "validation": 0, "test": 10}
CAPTURE_SETTINGS = {
    "DAP_CAPTURE": "unknown,unsure,sample",
    "DAP_CAPTURE_SAMPLE_RATE": "0.2",
    "DAP_CAPTURE_DUPLICATE_COSINE": "0.9999",  # distinct 8 × 8 digits can have nearly equal queries
}
POLL_INTERVAL_SECONDS = 0.2
CAPTURE_DELAY_SECONDS = 1  # captures are written in the background


def run_demo(directory: Path, data: Path | None, backbone: str, size: int | None) -> None:
    index = read_index(data or write_digits(directory / "digits"))
    label_count = min(len(index.select_splits("train").labels), MAX_LABELS)
    split = split_tasks(index, Preset(label_count, 3 if label_count > 2 else 2), seed=0)
    tasks = [_limit_examples(task, name) for task, name in zip(split, TASK_NAMES, strict=False)]
    stack = Stack(directory / "stack")
    with show_progress() as progress:
        base = dap_training.init_base(stack, backbone=backbone, size=size, progress=progress)
        first_checkpoint, *later_checkpoints = (
            run_training(task, base, name=task.name, quick=True, progress=progress).checkpoint
            for task in tasks[:-1]
        )
    stack.add(first_checkpoint)

    port, token = reserve_port(), secrets.token_hex()
    command, environment = build_launch_command(stack, "127.0.0.1", port, 1)
    url, environment = f"http://127.0.0.1:{port}", environment | CAPTURE_SETTINGS | {"DAP_TOKEN": token}
    with (
        run_in_background(command, environment, f"{url}/readyz", directory / "service.log"),
        httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False
        ) as client,
    ):
        print_line(f"A service at {url} knows only the first task: {', '.join(tasks[0].labels)}.")
        _print_accuracy(client, tasks)
        for checkpoint in later_checkpoints:
            response = client.post("/v1/tasks", content=checkpoint.data).raise_for_status()
            size_text, seconds = f"{checkpoint.size / 1e6:.1f} MB", response.elapsed.total_seconds()
            print(f"\nPOST /v1/tasks added the second ({size_text}) in {seconds:.2f} s.")
            print_write_result(WriteResult(**response.json()))
            _print_accuracy(client, tasks[:-1])
        _label_groups(client, _send_traffic(client, tasks[-1]))
        _train_on_review_queue(client)
        _print_accuracy(client, tasks)
    print("\nNext, on your own images: dap train DIRECTORY, then dap serve --capture unknown,unsure,sample")


def write_digits(directory: Path) -> Path:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 - image * 255 / 16).astype(np.uint8)).save(
            directory / str(label) / f"{index}.png"
        )
    return directory


def _limit_examples(task: DatasetIndex, name: str) -> DatasetIndex:
    groups: dict[tuple[str, str], list[Example]] = {}
    for example in task.examples:
        groups.setdefault((example.split, example.label), []).append(example)
    return DatasetIndex(
        name,
        [example for (split, _), group in groups.items() for example in group[: IMAGES_PER_LABEL[split]]],
    )


def _classify_examples(
    client: httpx.Client, examples: list[Example], *, capture: bool
) -> list[tuple[Example, dict]]:
    """Return each readable example with its prediction."""
    results = []
    for example in examples:
        content = example.read_content()
        body = content if isinstance(content, bytes) else content.read_bytes()
        response = client.post("/v1/classify", content=body, params={"capture": capture})
        if not response.is_client_error:
            results.append((example, response.raise_for_status().json()["predictions"][0]))
    return results


def _send_traffic(client: httpx.Client, task: DatasetIndex) -> dict[str, str]:
    """Classify images of `task`, which the service lacks. Return their labels by prediction id."""
    results = _classify_examples(client, task.select_splits("train").examples, capture=True)
    image_count, labels = format_count(len(results), "image"), ", ".join(task.labels)
    print()
    print_line(f"The service receives {image_count} of labels that it lacks: {labels}.")
    print("It captures the unknown and unsure ones, and a random sample.")
    time.sleep(CAPTURE_DELAY_SECONDS)
    return {prediction["id"]: example.label for example, prediction in results}


def _label_groups(client: httpx.Client, labels: dict[str, str]) -> None:
    """Label each group as a person would: with its most frequent label, omitting the other images."""

    def fetch_page() -> ReviewPage:
        response = client.get("/v1/review", params={"limit": MAX_PAGE_GROUPS})
        return ReviewPage(**response.raise_for_status().json())

    page, labelled_counts = fetch_page(), Counter[str]()
    print(
        f"GET /v1/review has {format_count(page.image_counts['unlabelled'], 'image')} in "
        f"{format_count(page.group_count, 'group')}."
    )
    for group in page.groups:
        label = Counter(labels[item.id] for item in group.items).most_common(1)[0][0]
        ids = [item.id for item in group.items if labels[item.id] == label]
        client.post("/v1/feedback", json={"ids": ids, "label": label}).raise_for_status()
        labelled_counts[label] += len(ids)
    counts = ", ".join(f"{count} as {label}" for label, count in sorted(labelled_counts.items()))
    print_line(f"One POST /v1/feedback for each group applied the data set's labels: {counts or 'none'}.")
    print_production_accuracy(fetch_page().production)


def _train_on_review_queue(client: httpx.Client) -> None:
    """Train a job that waits for review, print its preview, and publish it."""

    def request_job(method: str, url: str) -> Job:
        if not (response := client.request(method, url)).is_success:
            raise DapError(response.json()["error"])
        return Job(**response.json())

    start_time = time.perf_counter()
    job = request_job("POST", "/v1/jobs?name=reviewed&source=review&review=true")
    while job.is_active:
        time.sleep(POLL_INTERVAL_SECONDS)
        job = request_job("GET", f"/v1/jobs/{job.id}")
    if job.error:
        raise DapError(job.error)
    print(f"POST /v1/jobs?source=review trained on them in {time.perf_counter() - start_time:.1f} s.")
    if preview := job.preview:
        print(f"It would change {preview.changed_images} of {preview.sample_images} sampled predictions.")
    print(f"It is published as version {request_job('POST', f'/v1/jobs/{job.id}/publish').version}.")


def _print_accuracy(client: httpx.Client, tasks: list[DatasetIndex]) -> None:
    for task in tasks:
        results = _classify_examples(client, task.select_splits("test").examples, capture=False)
        correct_count = sum(prediction["label"] == example.label for example, prediction in results)
        line = f"  {task.name} task: {correct_count} of {len(results)} new images correct"
        for example, prediction in results[:1]:
            confidence = "but unknown" if prediction["unknown"] else f"{prediction['confidence']:.0%}"
            line += f"; {example.name} → {prediction['label']} ({confidence})"
        print_line(line)
