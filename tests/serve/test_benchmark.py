import json
import math
import shutil
import time

import pytest

from dap_serve import Classifier
from dap_serve.clients.benchmark import SYNTHETIC_IMAGE_COUNT, BenchmarkRun, benchmark_stack
from dap_serve.errors import InvalidInputError
from helpers.processes import run_dap


@pytest.mark.parametrize("option", ["--stack", "--server"])
def test_bench_reports_engine_and_skips_invalid_image(option, service, images, tmp_path):
    shutil.copy(images[0], tmp_path)
    (tmp_path / "invalid.jpg").write_text("no")
    location = service.url if option == "--server" else service.stack.location
    output = run_dap("bench", tmp_path, "--json", "--seconds", 0.4, option, location)
    result, classifier = json.loads(output.stdout), Classifier(service.stack)
    assert (result["provider"], result["precision"]) == (classifier.provider, classifier.engine.precision)
    assert (result["version"], result["images"]) == (service.stack.version, 1)
    assert (result["threads"] is None) == (option == "--server")
    assert 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p95"] <= result["latency_ms"]["p99"]
    assert len(result["skipped"]) == 1
    assert "invalid.jpg" in output.stderr


def test_bench_uses_synthetic_images_and_precision(full_stack):
    output = run_dap("bench", "--seconds", 0.1, "--precision", "fp32", DAP_STACK=full_stack.location)
    assert "fp32" in output.stdout
    assert 1 <= int(output.stdout.split("% of ")[1].split()[0]) <= SYNTHETIC_IMAGE_COUNT


def test_bench_refuses_precision_with_server(service):
    assert "--precision" in run_dap("bench", "--precision", "fp32", "--server", service.url, code=2).stderr


def test_benchmark_run_times_stream_and_counts_each_image_once(low_confidence_stack, images):
    """The stream's delay bounds the latency from below and the throughput from above."""
    predictions = dict(zip(images, Classifier(low_confidence_stack).predict(images), strict=True))
    paths = [
        *[path for path in images if predictions[path].second_pass][:1],
        *[path for path in images if not predictions[path].second_pass][:3],
    ]
    classified_paths = set()

    def stream(paths):
        for path in paths:
            time.sleep(0.005)
            classified_paths.add(path)
            yield predictions[path]

    run = BenchmarkRun(paths * 2, seconds=0.5)
    run.measure_latency(stream)
    run.measure_throughput(stream)
    result = run.create_result(1, "provider", "int8", 1, 1)
    assert result.latency_ms["p50"] >= 5
    assert 0 < result.images_per_second <= 200
    assert classified_paths == set(paths)
    assert (result.images, result.second_pass_share) == (4, 0.25)
    assert result.early_exit_share == sum(predictions[path].early_exit for path in paths) / 4


@pytest.mark.parametrize("seconds", [0, -1, math.nan, math.inf])
def test_benchmark_refuses_invalid_seconds(seconds, full_stack, images):
    with pytest.raises(InvalidInputError, match="seconds"):
        benchmark_stack(full_stack, images, seconds, None)


def test_benchmark_raises_without_readable_image(full_stack, tmp_path):
    with pytest.raises(InvalidInputError, match=r"missing\.jpg"):
        benchmark_stack(full_stack, [tmp_path / "missing.jpg"], 1, None)
