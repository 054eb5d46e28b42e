"""An exported file in other runtimes than the one that serves: OpenVINO, and onnxruntime-web in Chromium."""

import json
import os
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from dap_export import export
from dap_serve import Classifier
from dap_serve.inference.cascade import run_cascade
from helpers.processes import CHROMIUM, ROOT
from helpers.samples import modify_checkpoint

# Where .ci/run installs onnxruntime-web. This is read on import, before a fixture isolates $XDG_CACHE_HOME.
NODE_MODULES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dap-tools/npm/node_modules"
NOISE_IMAGE_COUNT = 4
RUN_IN_BROWSER = """async batches => {
    const ort = await import("/node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
    const session = await ort.InferenceSession.create("/model.onnx"), results = [];
    for (const [bytes, shape] of batches) {
        const outputs = await session.run({ image: new ort.Tensor(Uint8Array.fromHex(bytes), shape) });
        results.push(session.outputNames.map(name => Array.from(outputs[name].data, Number)));
    }
    return results;
}"""


@pytest.fixture(scope="module", params=["int8", "fp32"])
def exported(request, create_stack, checkpoints, tmp_path_factory):
    """The path of an exported file that has every branch, and a classifier of its stack and precision."""
    stack, path = create_stack("low", "mid"), tmp_path_factory.mktemp("export") / "model.onnx"
    stack.add(modify_checkpoint(checkpoints["high"], unsure_up_to=0.99, generator_weight=0.7))
    with pytest.MonkeyPatch.context() as patch:
        for module in ("dap_serve.decision.rule", "dap_export.graphs.cascade"):  # `mid` is rarely below 0.6
            patch.setattr(f"{module}.ZOOM_CONFIDENCE_THRESHOLD", 0.95)
        export(stack, path, precision=request.param)
        yield path, Classifier(stack, precision=request.param)


@pytest.fixture(scope="module")
def batches(images):
    """Batches of the base's size and of two that are not square, then one of noise, which is unknown."""
    sizes = (32, 32), (20, 44), (75, 50)
    arrays = [np.stack([Image.open(image).convert("RGB").resize(size) for image in images]) for size in sizes]
    return [
        arrays[0],
        arrays[1][::4],
        arrays[2][1::4],
        np.random.default_rng(0).integers(0, 256, (NOISE_IMAGE_COUNT, 32, 32, 3), np.uint8),
    ]


@pytest.fixture
def example_directory(exported, images, tmp_path):
    """The files that the documented examples read."""
    path, classifier = exported
    (tmp_path / "model.onnx").symlink_to(path)
    (tmp_path / "labels.json").write_text(json.dumps(classifier.get_snapshot().label_index.label_names))
    Image.open(images[-20]).convert("RGB").resize((48, 40)).save(tmp_path / "leaf.jpg", quality=95)
    return tmp_path


@pytest.fixture
def page(example_directory):
    """The documented page in Chromium. A request to another origin fails the test."""
    if not (CHROMIUM and NODE_MODULES.exists()):
        pytest.skip("needs Chromium and onnxruntime-web, which .ci/run installs")
    (example_directory / "node_modules").symlink_to(NODE_MODULES)
    (example_directory / "index.html").write_text(*read_examples("html"))
    handler, urls = partial(SimpleHTTPRequestHandler, directory=example_directory), []
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.goto(origin := f"http://127.0.0.1:{server.server_port}/")
        yield page
        server.shutdown()
    assert all(url.startswith(origin) for url in urls)


def read_examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)


def assert_outputs_match(batch_outputs, classifier, batches):
    """`batch_outputs` holds each batch's probabilities, tasks and `unknown`, in any shape."""
    snapshot = classifier.get_snapshot()
    pixels = np.stack([snapshot.read_pixels(image) for batch in batches for image in batch])
    expected = run_cascade(snapshot, classifier.engine, pixels)
    assert len(set(expected.depths)) > 1
    assert expected.used_adapted_pass.any()
    assert expected.is_unknown.any()
    probabilities, tasks, unknown = (np.concatenate(parts) for parts in zip(*batch_outputs, strict=True))
    probabilities = probabilities.reshape(expected.probabilities.shape)
    differences = np.abs(probabilities - expected.probabilities).max(1)
    if classifier.engine.precision == "fp32":
        assert expected.used_zoom_pass.any()
        assert differences.max() < 1e-3
    assert np.median(differences) < 0.01
    is_confident = expected.probabilities.max(1) > 0.9
    assert is_confident.mean() > 0.5
    assert np.array_equal(
        probabilities.argmax(1)[is_confident], expected.probabilities.argmax(1)[is_confident]
    )
    assert np.array_equal(tasks[is_confident], expected.predicted_tasks[is_confident])
    assert np.array_equal(unknown[-NOISE_IMAGE_COUNT:], expected.is_unknown[-NOISE_IMAGE_COUNT:])
    assert np.mean(unknown == expected.is_unknown) > 0.95


def test_openvino_matches_classifier(exported, batches, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)  # importing the converter sends telemetry
    import openvino

    assert "openvino_telemetry" not in sys.modules
    path, classifier = exported
    model = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_outputs_match([model(batch).to_tuple() for batch in batches], classifier, batches)


def test_onnxruntime_web_matches_classifier(exported, batches, page, example_directory):
    classifier, image = exported[1], example_directory / "leaf.jpg"
    outputs = page.evaluate(RUN_IN_BROWSER, [[batch.tobytes().hex(), batch.shape] for batch in batches])
    assert_outputs_match(outputs, classifier, batches)
    page.get_by_label("Image").set_input_files(image)
    expect(page.locator("output")).to_have_text(classifier.predict([image])[0].label, timeout=30_000)


def test_documented_python_examples_match_classifier(exported, example_directory):
    (prediction,) = exported[1].predict([example_directory / "leaf.jpg"])
    outputs = [
        subprocess.check_output([sys.executable, "-c", code], cwd=example_directory, text=True)
        for code in read_examples("python")
    ]
    assert outputs == [f"{prediction.label}\n"] * 2
