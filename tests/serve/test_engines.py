"""The engines and early exits. The CUDA engine's batching and buffers run here on the CPU provider."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from dap_serve import Classifier
from dap_serve.engines.cuda import CudaEngine
from dap_serve.engines.engine import create_engine
from dap_serve.engines.onnx_runtime import CPU_PROVIDER, CUDA_PROVIDER, create_session, import_onnxruntime
from dap_serve.errors import InvalidInputError, UnavailableError
from dap_serve.images import read_pixels
from dap_serve.inference.cascade import run_cascade
from dap_serve.inference.decoding import decode_batch, decode_batch_in_process


class BoundCpuEngine(CudaEngine):
    provider, device = CPU_PROVIDER, "cpu"

    def _create_session(self, graph, **options):
        return create_session(graph, 1)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.05)])
def test_bound_batches_equal_single_images(low_confidence_stack, images, precision, tolerance):
    classifier = Classifier(low_confidence_stack, precision="fp32")
    snapshot, engine = (
        classifier.get_snapshot(),
        BoundCpuEngine(low_confidence_stack.base, precision, 1, False),
    )
    pixels = np.stack([*map(snapshot.read_pixels, images * 2)])
    expected = np.concatenate(
        [run_cascade(snapshot, classifier.engine, image[None]).probabilities for image in pixels]
    )
    with ThreadPoolExecutor(4) as executor:  # 150 images exceed the largest bucket
        batches = list(
            executor.map(lambda batch: run_cascade(snapshot, engine, batch), np.split(pixels, [1, 4, 10]))
        )
    actual = np.concatenate([batch.probabilities for batch in batches])
    assert np.quantile(np.abs(actual - expected).max(1), 1 if precision == "fp32" else 0.9) < tolerance
    assert batches[-1].used_adapted_pass.any()
    assert batches[-1].used_zoom_pass.any()


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(CUDA_PROVIDER in import_onnxruntime().get_available_providers(), reason="CUDA is usable")
def test_unusable_gpu_raises_instead_of_falling_back(base_stack):
    with pytest.raises(UnavailableError, match="DAP_DEVICE=cpu"):
        create_engine(base_stack.base, device="cuda")


def test_worker_processes_decode_like_threads(images, monkeypatch):
    decode = partial(read_pixels, size=32)
    decode_batch_in_process(decode, images[:1])
    monkeypatch.chdir(images[0].parent)
    sources = [images[0].name, b"invalid", images[1].read_bytes(), images[2]]
    (pixels, errors), (expected_pixels, expected_errors) = (
        decode_sources(decode, sources) for decode_sources in (decode_batch_in_process, decode_batch)
    )
    assert np.array_equal(pixels, expected_pixels)
    assert list(map(repr, errors)) == list(map(repr, expected_errors))
    assert [error is None for error in errors] == [True, False, True, True]


def test_early_exits_keep_labels_and_skip_layers(create_stack, data):
    classifier = Classifier(create_stack("high"))
    snapshot, stage_rows = classifier.get_snapshot(), {0: 0, 1: 0}
    pixels = np.stack([snapshot.read_pixels(path) for path in sorted(data.glob("digits/[5-9]/*"))])

    class CountingEngine:
        exit_count = 1

        def encode(self, pixels, generator):
            def read_queries(stage, rows):
                stage_rows[stage] += len(rows) * (generator is snapshot.base.generator)
                return reader(stage, rows)

            reader = classifier.engine.encode(pixels, generator)
            return read_queries

    with_exits = run_cascade(snapshot, CountingEngine(), pixels)
    full_depth = run_cascade(
        replace(snapshot, router=replace(snapshot.router, exits=[])), classifier.engine, pixels
    )
    exited = with_exits.depths == 1
    assert 0.1 < exited.mean() < 0.9
    assert stage_rows == {0: len(pixels), 1: (~exited).sum() + with_exits.used_zoom_pass.sum()}
    assert (with_exits.probabilities.argmax(1) == full_depth.probabilities.argmax(1))[exited].mean() > 0.98
    assert np.allclose(with_exits.probabilities[~exited], full_depth.probabilities[~exited], atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"precision": "int4"}, {"version": -1}, {"threads": 0}, {"device": "tpu"}]
)
def test_classifier_names_invalid_argument(full_stack, options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Classifier(full_stack, **options)


def test_predict_rejects_image_outside_list(full_stack):
    with pytest.raises(InvalidInputError, match="images is one Image"):
        Classifier(full_stack).predict(Image.new("RGB", (8, 8)))
