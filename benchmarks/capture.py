"""The cost of capture, on Pets.

latency: requests to a service that captures every unsure image, and to one that captures none.
listing: GET /v1/review with 10,000 images, which are mixtures of real queries.
"""

import time
from argparse import Namespace
from pathlib import Path
from statistics import fmean, median

import numpy as np

from dap_serve import Stack
from dap_serve.engines.engine import create_engine
from dap_serve.formats.review import Capture, CapturedPrediction, encode_query
from dap_serve.maintenance import copy_stack
from dap_serve.review.queue import REMOTE_CONCURRENCY, ReviewQueue
from dap_serve.schemas.predictions import create_id
from dap_serve.storage.store import compute_digest
from dap_serve.utils.concurrency import map_ordered
from dap_training.data.index import DatasetIndex, read_index
from dap_training.task import run_training
from datasets import create_parser, get_result, select_labels
from load_test import HttpClient, Service, run_service
from stacks import create_temporary_stack, get_cache_directory, get_frozen_base, open_encoder
from timing import measure_seconds, run_in_turns

QUEUE_SIZE, KNOWN_BREED_COUNT, LISTING_REPEAT_COUNT = 10_000, 5, 5
MIXTURE_WEIGHT = 0.5  # of a second image's query, so that the queries differ
# Every prediction without an early exit is `unsure`, which is the worst case.
CAPTURE_ALL = {"DAP_CAPTURE": "unknown,unsure,sample", "DAP_CAPTURE_CONFIDENCE": "1"}


def fill_queue(stack: Stack, queries: np.ndarray) -> None:
    """Store QUEUE_SIZE captures. Listing reads no image, so each is a few bytes."""
    queue, generator = ReviewQueue(stack.store), np.random.default_rng(0)
    prediction = CapturedPrediction(label="label", confidence=0.5, task="task", unknown=True, version=1)

    def add_capture(rows: np.ndarray) -> None:
        capture_id = create_id()
        capture = Capture(
            format=Capture.FORMAT,
            id=capture_id,
            image=compute_digest(image := capture_id.encode()),
            image_bytes=len(image),
            reasons=["unknown"],
            prediction=prediction,
            query=encode_query(queries[rows[0]] + MIXTURE_WEIGHT * queries[rows[1]]),
        )
        queue.add(capture, image)

    list(map_ordered(add_capture, generator.integers(len(queries), size=(QUEUE_SIZE, 2)), REMOTE_CONCURRENCY))


def get_worker_cpu_seconds(service: Service) -> float:
    return sum(sum(child.cpu_times()[:2]) for child in service.process.children())


def measure_latency(stack: Stack, paths: list[Path]) -> dict:
    """The capturing service starts with a full queue, so it also evicts."""
    with run_service(stack) as plain, run_service(stack, **CAPTURE_ALL) as capturing:
        clients = {"off": HttpClient(plain.port), "on": HttpClient(capturing.port)}
        clients["on"].send_request("GET", "/v1/review")  # waits until the queue is loaded
        time.sleep(2)
        candidates = {name: client.classify_image for name, client in clients.items()}
        start_times = [get_worker_cpu_seconds(service) for service in (plain, capturing)]
        calls = run_in_turns(candidates, [path.read_bytes() for path in paths], turn_size=20)
        cpu_seconds = np.subtract(
            [get_worker_cpu_seconds(service) for service in (plain, capturing)], start_times
        )
    off, on = ([milliseconds for milliseconds, _ in calls[name]] for name in clients)
    return {
        "captured": fmean(not body["predictions"][0]["early_exit"] for _, body in calls["on"]),
        "mean_ms": {"off": fmean(off), "on": fmean(on)},
        "cpu_seconds": dict(zip(clients, cpu_seconds, strict=True)),
        "median_ratio": median(np.divide(on, off)),
    }


def measure_listing(stack: Stack) -> dict:
    """The first request directly follows startup, so it waits until the worker has read every record."""
    with run_service(stack) as service:
        client = HttpClient(service.port)
        first, *later = (
            measure_seconds(client.send_request, "GET", "/v1/review") for _ in range(1 + LISTING_REPEAT_COUNT)
        )
    return {"first_seconds": first, "later_seconds": median(later)}


def prepare_stack(stack: Stack, index: DatasetIndex, arguments: Namespace) -> Stack:
    """Add a task and a full queue. Return `stack`, or its copy at --s3."""
    base, engine = stack.base, create_engine(stack.base, bulk=True)
    known, cache = select_labels(index, index.labels[:KNOWN_BREED_COUNT]), get_cache_directory(arguments.work)
    stack.add(run_training(known, base, name="pets", quick=True, cache=cache, engine=engine).checkpoint)
    if arguments.s3:
        copy_stack(stack, stack := Stack(arguments.s3))
    with open_encoder(base, engine, arguments.work) as encoder:
        fill_queue(stack, encoder.encode_examples(index.examples, base.generator, "Encoding"))
    return stack


def main() -> None:
    parser = create_parser(__doc__, parts=("latency", "listing"))
    parser.add_argument("--s3", metavar="URL", help="an empty prefix for the stack, instead of a directory")
    parser.add_argument("--images", type=int, default=200, help="requests to each service")
    arguments = parser.parse_args()
    index, store_kind = read_index(arguments.data / "pets"), "s3" if arguments.s3 else "directory"
    paths = sorted(arguments.data.glob("pets/test/*/*"))[-arguments.images :]  # of unseen breeds
    with create_temporary_stack(get_frozen_base(arguments.work), arguments.work) as local_stack:
        stack = prepare_stack(local_stack, index, arguments)
        if "listing" in arguments.parts:
            get_result(arguments, f"review-listing-{store_kind}", measure_listing, stack)
        if "latency" in arguments.parts:
            get_result(arguments, f"capture-latency-{store_kind}", measure_latency, stack, paths)


if __name__ == "__main__":
    main()
