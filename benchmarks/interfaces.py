"""Latency, throughput and memory through each interface, on a stack that accuracy.py leaves."""

import argparse
import io
import random
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from dap_serve import Classifier, Stack
from dap_serve.engines.onnx_runtime import create_session
from dap_serve.images import read_pixels
from dap_serve.utils.concurrency import get_cpu_count
from dap_training.data.example import Example
from datasets import SPLITS, create_parser, get_result, read_joined_tasks
from load_test import HttpClient, run_load_test, run_service
from stacks import DEFAULT_SIZE, create_temporary_stack, list_checkpoints, open_run_stack
from timing import DAP_EXECUTABLE, measure_mean_milliseconds, measure_seconds

LATENCY_IMAGE_COUNT = 100
LOAD_TEST_IMAGE_COUNT = 400
BASELINE_IMAGE_COUNT = 48  # the plain service is many times slower
PHOTO_SIZE = (4032, 3024)


def read_contents(examples: list[Example]) -> list[bytes]:
    return [example.read_content().read_bytes() for example in examples]


def measure_uploads(stack: Stack, examples: list[Example]) -> dict:
    """Upload each task to a running service, and then classify each image by itself."""
    images, upload_seconds = read_contents(examples), []
    with (
        create_temporary_stack(stack.base, Path(stack.location).parent) as empty_stack,
        run_service(empty_stack) as service,
    ):
        client = HttpClient(service.port)
        for checkpoint in list_checkpoints(stack):
            start_time = time.perf_counter()
            version = client.add_task(checkpoint.data)
            assert client.classify_image(images[0])["version"] == version
            upload_seconds.append(time.perf_counter() - start_time)
        labels = [client.classify_image(image)["predictions"][0]["label"] for image in images]
        return {
            "accuracy": fmean(
                label == example.label for label, example in zip(labels, examples, strict=True)
            ),
            "upload_to_prediction_seconds": upload_seconds,
            "worker_mb": service.get_worker_megabytes(),
        }


def measure_latency(stack: Stack, examples: list[Example]) -> dict:
    """Return the mean milliseconds for one encoded image."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        subprocess.run([DAP_EXECUTABLE, "export", "--stack", stack.location, "--out", path], check=True)
        session = create_session(path.read_bytes(), get_cpu_count())
    classifier, size = Classifier(stack), stack.base.architecture.size
    with run_service(stack) as service:
        candidates = {
            "python": lambda image: classifier.predict([image]),
            "exported_file": lambda image: session.run(None, {"image": read_pixels(image, size)[None]}),
            "http": HttpClient(service.port).classify_image,
        }
        return measure_mean_milliseconds(candidates, read_contents(examples[:LATENCY_IMAGE_COUNT]))


def classify_on_baseline(client: HttpClient, image: bytes) -> int:
    header = b'--boundary\r\nContent-Disposition: form-data; name="image"; filename="image.jpg"\r\n'
    body = header + b"Content-Type: image/jpeg\r\n\r\n" + image + b"\r\n--boundary--\r\n"
    return client.send_request(
        "POST", "/classify", body, **{"Content-Type": "multipart/form-data; boundary=boundary"}
    )


def measure_http_load(stack: Stack, examples: list[Example]) -> dict:
    results = {}
    for name, target, send_image, image_count in (
        ("dap-serve", None, HttpClient.classify_image, LOAD_TEST_IMAGE_COUNT),
        ("bentoml-timm", "bentoml_baseline:TimmService", classify_on_baseline, BASELINE_IMAGE_COUNT),
    ):
        images = read_contents(examples[:image_count])
        with run_service(stack, target) as service:
            send_image(HttpClient(service.port), images[0])
            results[name] = run_load_test(service.port, images, send_image=send_image)
    return results


def measure_command_line(stack: Stack, examples: list[Example]) -> dict:
    """Compare `dap predict`, start-up included, with a loaded classifier on decoded images.

    The classifier runs half of the images before the command and half after it, to cancel drift.
    """
    classifier = Classifier(stack, bulk=True)
    pixels = [example.read_pixels(stack.base.architecture.size) for example in examples]
    model_seconds = measure_seconds(classifier.predict, pixels[::2])
    with tempfile.TemporaryDirectory() as directory:
        for index, example in enumerate(examples):
            source = example.read_content().absolute()
            Path(directory, f"{index}{source.suffix}").symlink_to(source)
        command = [DAP_EXECUTABLE, "predict", directory, "--stack", stack.location]
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            line_seconds = [time.perf_counter() - start_time for _ in process.stdout]
        command_seconds = time.perf_counter() - start_time
    assert process.returncode == 0 and len(line_seconds) == len(examples)
    model_seconds += measure_seconds(classifier.predict, pixels[1::2])
    return {
        "images": len(examples),
        "model_images_per_second": len(examples) / model_seconds,
        "command_images_per_second": len(examples) / command_seconds,
        "ratio": model_seconds / command_seconds,
        "first_prediction_seconds": line_seconds[0],
    }


def measure_large_photo(stack: Stack, examples: list[Example]) -> dict:
    """Decode an image that is enlarged to 12 megapixels, with noise like a sensor's."""
    image = Image.open(examples[0].read_content()).convert("RGB").resize(PHOTO_SIZE)
    noise = np.random.default_rng(0).normal(0, 3, (*PHOTO_SIZE[::-1], 1))
    pixels = (np.asarray(image) + noise).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
    candidates = {
        "read_pixels_ms": partial(read_pixels, size=DEFAULT_SIZE),
        "pillow_ms": lambda data: Image.open(io.BytesIO(data)).convert("RGB").resize((DEFAULT_SIZE,) * 2),
    }
    return measure_mean_milliseconds(candidates, [buffer.getvalue()] * 10) | {"file_mb": buffer.tell() / 1e6}


PARTS = {
    "latency": measure_latency,
    "command-line": measure_command_line,
    "http-load": measure_http_load,
    "uploads": measure_uploads,
    "large-photo": measure_large_photo,
}


def read_test_examples(arguments: argparse.Namespace) -> list[Example]:
    examples = read_joined_tasks(arguments.data, arguments.set).select_splits("test").examples
    return random.Random(0).sample(examples, min(arguments.images, len(examples)))


def main() -> None:
    parser = create_parser(__doc__, parts=PARTS)
    parser.add_argument("--set", choices=list(SPLITS), default="eurosat")
    parser.add_argument("--kind", choices=["default", "quick"], default="default")
    parser.add_argument("--images", type=int, default=1000, help="the maximum number of test images")
    arguments = parser.parse_args()
    stack, examples = (
        open_run_stack(arguments.work, arguments.set, arguments.kind),
        read_test_examples(arguments),
    )
    for part in arguments.parts:
        get_result(arguments, f"interfaces-{arguments.set}-{part}", PARTS[part], stack, examples)


if __name__ == "__main__":
    main()
