import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from PIL import Image

from dap_export import export, exporter
from dap_export.parity import TorchEngine
from dap_export.quantization.weights import quantize_weight
from dap_serve import Classifier, DapError
from dap_serve.images import read_pixels
from dap_serve.inference.cascade import run_cascade
from helpers.processes import BIN, run_dap
from helpers.samples import modify_checkpoint

PRINT_INT8_QUERY = """
import sys, numpy as np
from dap_serve import Stack
from dap_serve.engines.engine import compute_queries, create_engine
base = Stack(sys.argv[1]).base
pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
print(compute_queries(create_engine(base, "int8", 1), pixels, base.generator)[0].tolist())
"""


@pytest.fixture(scope="module")
def pixels(images):
    return np.stack([read_pixels(image, 32) for image in images])


@pytest.fixture(scope="module", params=["int8", "fp32"])
def exported(request, low_confidence_stack, tmp_path_factory):
    """The path of an exported file, and a classifier of the same stack and precision."""
    export(
        low_confidence_stack,
        path := tmp_path_factory.mktemp("export") / "model.onnx",
        precision=request.param,
    )
    return path, Classifier(low_confidence_stack, precision=request.param)


def open_model(path):
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    return session, {name: json.loads(metadata[name]) for name in ("labels", "tasks")}


def test_exported_file_equals_classifier_in_any_batch(exported, images, pixels):
    path, classifier = exported
    session, names = open_model(path)
    probabilities, tasks, unknown = session.run(["probabilities", "task", "unknown"], {"image": pixels})
    expected = classifier.predict(images)
    assert [names["labels"][index] for index in probabilities.argmax(1)] == [
        prediction.label for prediction in expected
    ]
    assert [names["tasks"][index] for index in tasks] == [prediction.task for prediction in expected]
    assert unknown.tolist() == [prediction.unknown for prediction in expected]
    assert np.allclose(probabilities.max(1), [prediction.confidence for prediction in expected], atol=1e-3)
    assert np.array_equal(
        np.concatenate([session.run(None, {"image": image[None]})[0] for image in pixels]), probabilities
    )


def test_exported_file_holds_backbone_once_and_opens_without_warning(exported, capfd):
    path, classifier = exported
    assert path.stat().st_size < 1.9 * sum(
        map(len, classifier.stack.base.read_graphs(classifier.engine.precision))
    )
    open_model(path)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("size", [(8, 8), (75, 50), (32, 200), (45, 58), (45, 59), (32, 20)])
def test_exported_file_resizes_as_classifier_does(exported, images, size):
    path, classifier = exported
    arrays = np.stack([np.asarray(Image.open(image).convert("RGB").resize(size)) for image in images])
    probabilities = open_model(path)[0].run(None, {"image": arrays})[0]
    differences = np.abs(
        probabilities.max(1) - [prediction.confidence for prediction in classifier.predict(list(arrays))]
    )
    assert differences.max() < 1e-3


def test_pytorch_fp32_and_int8_agree(low_confidence_stack, pixels):
    snapshot = Classifier(low_confidence_stack).get_snapshot()
    engines = [Classifier(low_confidence_stack, precision=precision).engine for precision in ("fp32", "int8")]
    exact, fp32, int8 = (
        run_cascade(snapshot, engine, pixels) for engine in (TorchEngine(snapshot.base), *engines)
    )
    assert np.abs(exact.probabilities - fp32.probabilities).max() < 1e-3
    assert fp32.used_zoom_pass.any()
    is_confident = exact.probabilities.max(1) > 0.9
    assert is_confident.sum() > 20
    assert np.array_equal(
        exact.probabilities[is_confident].argmax(1), int8.probabilities[is_confident].argmax(1)
    )


def test_task_generator_and_early_exits_are_exported(create_stack, checkpoints, images, pixels, tmp_path):
    confidences = []
    for tensors in ({}, {"generator.value_shift": lambda tensor: -tensor}):
        stack = create_stack()
        stack.add(modify_checkpoint(checkpoints["high"], tensors, unsure_up_to=1.0))
        predictions = Classifier(stack, precision="fp32").predict(images)
        confidences.append([prediction.confidence for prediction in predictions])
    assert not np.allclose(*confidences, atol=0.05)
    assert {(prediction.early_exit, prediction.second_pass) for prediction in predictions} == {
        (True, False),
        (False, True),
    }
    export(stack, tmp_path / "model.onnx", precision="fp32")
    actual = open_model(tmp_path / "model.onnx")[0].run(None, {"image": pixels})[0].max(1)
    assert np.allclose(actual, confidences[-1], atol=1e-3)


def test_export_command_adds_checkpoint_to_stack_or_exports_it_alone(
    create_stack, checkpoints, data, tmp_path, capfd
):
    stack = create_stack("low", "high")
    checkpoints["mid"].save(tmp_path / "task7.pt")
    for flags, tasks in ((["--version", 1], ["low", "mid"]), (["--only", "--images", data / "mid"], ["mid"])):
        run_dap(
            "--ckpt", "task7.pt", *flags, program=BIN / "dap-export", cwd=tmp_path, DAP_STACK=stack.location
        )
        assert open_model(tmp_path / "task7.onnx")[1]["tasks"] == tasks
        assert not capfd.readouterr().err


def test_export_writes_nothing_if_parity_fails(full_stack, tmp_path, monkeypatch):
    def assemble_corrupt_model(*arguments, assemble_model=exporter.assemble_model):
        model = assemble_model(*arguments)
        whitener = next(
            initializer
            for initializer in model.graph.initializers.values()
            if initializer.shape == [256, 256]
        )
        whitener.const_value = ir.tensor(np.eye(256, dtype=np.float32), name=whitener.name)
        return model

    monkeypatch.setattr(exporter, "assemble_model", assemble_corrupt_model)
    with pytest.raises(DapError, match="disagrees"):
        export(full_stack, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(5))
def test_quantized_weight_pairs_cannot_saturate_16_bits(seed):
    weight = np.random.default_rng(seed).standard_t(3, (64, 32)).astype(np.float32)
    integers, scales = quantize_weight(weight)
    pairs = integers.astype(int).reshape(32, 2, 32)
    assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) < 2**15
    assert (np.abs(integers * scales - weight) <= 0.51 * scales).all()


@pytest.mark.skipif(
    not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86"
)
def test_int8_is_correct_without_vnni(base_stack):
    """Valgrind emulates a processor with AVX2 and no VNNI."""
    command = [sys.executable, "-c", PRINT_INT8_QUERY, base_stack.location]
    native, emulated = (
        json.loads(subprocess.check_output([*prefix, *command]))
        for prefix in ([], ["valgrind", "-q", "--tool=none"])
    )
    assert np.dot(native, emulated) / 2 > 0.9999
