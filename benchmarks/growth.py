"""The cost of 1,000 tasks against 10, and a worker's memory over many requests and updates.

Both parts use CIFAR-100's ten tasks, trained with --quick. `memory` always uses ViT-Tiny, for its throughput.
"""

import argparse
import io
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dap_serve import Checkpoint, Classifier, Stack
from dap_serve.engines.engine import create_engine
from dap_serve.formats.manifest import TaskReference
from dap_serve.inference.loader import POLL_SECONDS
from dap_serve.stack.stack import _Change
from dap_training.task import run_training
from datasets import TINY_BACKBONE, add_model_arguments, create_parser, get_result, read_tasks
from load_test import HttpClient, run_load_test, run_service
from stacks import (
    create_temporary_stack,
    disable_early_exits,
    get_cache_directory,
    get_frozen_base,
    list_checkpoints,
)
from timing import measure_mean_milliseconds, measure_seconds

TINY_SIZE = 96
TEST_IMAGE_COUNT = 100
MEMORY_SAMPLE_COUNT = 10


@contextmanager
def create_cifar_stack(
    arguments: argparse.Namespace, backbone: str, size: int | None
) -> Iterator[tuple[Stack, list[bytes]]]:
    """Yield a temporary stack with the ten tasks, and encoded test images of every label."""
    base, cache = get_frozen_base(arguments.work, backbone, size), get_cache_directory(arguments.work)
    tasks = read_tasks(arguments.data, "cifar100", max_images=arguments.images)
    examples = [example for task in tasks for example in task.select_splits("test").examples]
    images = [
        example.read_content().read_bytes() for example in examples[:: len(examples) // TEST_IMAGE_COUNT]
    ]
    with create_temporary_stack(base, arguments.work) as stack:
        engine = create_engine(base, bulk=True, device=arguments.device)
        for task in tasks:
            result = run_training(
                task, base, name=task.name, quick=True, device=arguments.device, cache=cache, engine=engine
            )
            stack.add(result.checkpoint, engine=engine)
        del engine
        yield stack, images


def copy_checkpoint(checkpoint: Checkpoint, index: int) -> bytes:
    """Return `checkpoint` with a name and labels that are unique to `index`."""
    content = torch.load(io.BytesIO(checkpoint.data), weights_only=True)
    content |= {"name": f"copy{index}", "labels": [f"{label}{index}" for label in content["labels"]]}
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def add_copies(stack: Stack, checkpoints: list[Checkpoint], count: int) -> None:
    """Add `count` tasks in one version, since `Stack.add` would build a router for each."""
    references = {
        f"copy{index}": TaskReference(checkpoint=stack.store.put_blob(copy_checkpoint(checkpoint, index)))
        for index, checkpoint in zip(range(count), itertools.cycle(checkpoints))
    }
    stack._write(lambda state: _Change(state.with_tasks(state.tasks | references), "add copies"), None)


def measure_service(stack: Stack, images: list[bytes], checkpoint: Checkpoint, copy_index: int) -> dict:
    start_time = time.perf_counter()
    with run_service(stack) as service:
        (client := HttpClient(service.port)).classify_image(images[0])
        result = {"start_seconds": time.perf_counter() - start_time}
        for image in images[:20]:
            client.classify_image(image)
        result["worker_mb"] = service.get_worker_megabytes()
        result["upload_seconds"] = measure_seconds(client.add_task, copy_checkpoint(checkpoint, copy_index))
        result["first_prediction_seconds"] = measure_seconds(client.classify_image, images[0])
        time.sleep(2 * POLL_SECONDS)  # the worker releases freed memory at its next poll
        result["worker_mb_after_upload"] = service.get_worker_megabytes()
        client.send_request("DELETE", f"/v1/tasks/copy{copy_index}")
    return result


def measure_many_tasks(arguments: argparse.Namespace) -> dict:
    """Both latencies are of one full-depth pass.

    Quick tasks have no zoom pass, and a stack of more than 300 tasks has no early exits.
    """
    with create_cifar_stack(arguments, arguments.backbone, arguments.size) as (stack, images):
        checkpoints, small_version = list_checkpoints(stack), stack.version
        small = measure_service(stack, images, checkpoints[0], arguments.tasks)
        add_copies(stack, checkpoints, arguments.tasks - len(checkpoints))
        large = measure_service(stack, images, checkpoints[0], arguments.tasks)
        classifiers = {"small": Classifier(stack, version=small_version), "large": Classifier(stack)}
        classifiers["small"].loader.snapshot = disable_early_exits(classifiers["small"].get_snapshot())
        candidates = {name: classifier.predict for name, classifier in classifiers.items()}
        latencies = measure_mean_milliseconds(candidates, [[image] for image in images])
        return {
            "checkpoint_mb": max(checkpoint.size for checkpoint in checkpoints) / 1e6,
            f"{len(checkpoints)} tasks": small | {"latency_ms": latencies["small"]},
            f"{arguments.tasks} tasks": large | {"latency_ms": latencies["large"]},
        }


def measure_memory(arguments: argparse.Namespace) -> list[int]:
    """Return the worker's megabytes after each tenth of the requests and updates."""
    samples = []
    with (
        create_cifar_stack(arguments, TINY_BACKBONE, TINY_SIZE) as (stack, images),
        run_service(stack) as service,
    ):
        checkpoint, client = list_checkpoints(stack)[0], HttpClient(service.port)
        requests = list(itertools.islice(itertools.cycle(images), arguments.requests // MEMORY_SAMPLE_COUNT))
        for _ in range(MEMORY_SAMPLE_COUNT):
            for _ in range(arguments.updates // MEMORY_SAMPLE_COUNT // 2):
                client.send_request("DELETE", f"/v1/tasks/{checkpoint.info.name}")
                client.classify_image(images[0])
                client.add_task(checkpoint.data)
            run_load_test(service.port, requests, client_count=4)
            samples.append(round(service.get_worker_megabytes()))
    return samples


PARTS = {"many-tasks": measure_many_tasks, "memory": measure_memory}


def main() -> None:
    parser = create_parser(__doc__, parts=PARTS)
    add_model_arguments(parser)
    parser.add_argument("--tasks", type=int, default=1000, help="for many-tasks, at 10 MB of disk each")
    parser.add_argument("--requests", type=int, default=20_000, help="for memory")
    parser.add_argument("--updates", type=int, default=200, help="for memory")
    parser.set_defaults(images=30)
    arguments = parser.parse_args()
    for part in arguments.parts:
        get_result(arguments, f"growth-{part}", PARTS[part], arguments)


if __name__ == "__main__":
    main()
