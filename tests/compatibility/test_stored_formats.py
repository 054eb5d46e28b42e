"""Stored stacks of every format. Never regenerate a fixture; add one for each new format."""

import shutil

import numpy as np
import pytest
from onnxruntime import InferenceSession

from dap_export import compile_base, export
from dap_serve import Checkpoint, Classifier, Stack
from dap_serve.decision.zoom import create_zoom_views
from dap_serve.inference.cascade import run_cascade
from dap_serve.maintenance import collect_garbage, copy_stack, verify_stack
from dap_training import train_task
from helpers.processes import FIXTURES, run_dap

STACK_FIXTURES = ["format1-generator", "format1-paper", "format2", "format2-pruned", "format2-mixture"]


@pytest.fixture
def copy_fixture(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


def assert_recorded_predictions(directory, images):
    recorded = np.load(directory / "predictions.npz")
    for version in (1, 2):
        classifier = Classifier(directory / "stack", version=version, precision="fp32")
        snapshot = classifier.get_snapshot()
        decisions = run_cascade(snapshot, classifier.engine, np.stack([*map(snapshot.read_pixels, images)]))
        tasks = [snapshot.label_index.task_names[index] for index in decisions.predicted_tasks]
        np.testing.assert_allclose(
            decisions.probabilities, recorded[f"version{version}_probabilities"], atol=1e-3
        )
        assert tasks == recorded[f"version{version}_tasks"].tolist()
        assert decisions.used_second_pass.tolist() == recorded[f"version{version}_second_pass"].tolist()


@pytest.mark.parametrize("name", STACK_FIXTURES)
def test_stored_stack_predicts_recorded_probabilities_before_and_after_compile(copy_fixture, images, name):
    directory = copy_fixture(name)
    stack = Stack(directory / "stack")
    base_id = stack.base.id
    assert not list(verify_stack(stack))
    assert_recorded_predictions(directory, images)
    compile_base(stack.base)
    assert Stack(stack.location).base.id == base_id
    assert_recorded_predictions(directory, images)


@pytest.mark.parametrize("name", STACK_FIXTURES)
def test_stored_stack_exports_and_takes_new_task(copy_fixture, data, images, tmp_path, name):
    directory = copy_fixture(name)
    stack = Stack(directory / "stack")
    export(stack, tmp_path / "model.onnx", precision="fp32")
    pixels = np.stack([*map(Classifier(stack).get_snapshot().read_pixels, images)])
    probabilities = InferenceSession(tmp_path / "model.onnx").run(None, {"image": pixels})[0]
    np.testing.assert_allclose(
        probabilities, np.load(directory / "predictions.npz")["version2_probabilities"], atol=1e-3
    )
    assert stack.add(train_task(data / "low", stack)).version == 3
    assert {score.label for score in Classifier(stack).predict(images[:1], top=10)[0].top} == set(
        "0123456789"
    )


def test_format1_base_trains_task_generator_and_gains_exits_by_compile(copy_fixture, data, tmp_path):
    stack = Stack(copy_fixture("format1-generator") / "stack")
    assert train_task(data / "low", stack, quick=True).info.exit_count == 0
    run_dap("stack", "compile", "--stack", stack.location)
    checkpoint = train_task(data / "high", stack, seed=1)
    assert checkpoint.generator
    assert checkpoint.info.exit_count == 1
    stack.add(checkpoint, replace=True)
    assert not Classifier(stack).get_snapshot().router.exits  # `mid` has no exit statistics
    collect_garbage(stack, keep=1, grace_hours=0)
    copy_stack(stack, copy := Stack(tmp_path / "copy"))
    assert Classifier(copy).engine.exit_count == 1


def test_zoom_view_equals_format1_graph():
    base = Stack(FIXTURES / "format1/stack").base
    pixels = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8)
    expected = InferenceSession(base.read_file("zoom")).run(None, {"image": pixels})[0]
    assert np.array_equal(create_zoom_views(pixels), expected)


def test_format1_stack_and_checkpoint_open(copy_fixture, images):
    fixture = copy_fixture("format1")
    stack = Stack(fixture / "stack")
    assert not list(verify_stack(stack))
    assert [manifest.change for manifest in stack.iter_manifests()] == ["rename 0 to zero", "add low"]
    assert stack.get_manifest(2).to_stored() == stack.store.get("versions/00000002.json")
    stack.add(Checkpoint.load(fixture / "task.pt"))
    expected = (fixture / "answers.txt").read_text().split()
    actual = [prediction.label for prediction in Classifier(stack, precision="fp32").predict(images)]
    assert sum(a == b for a, b in zip(actual, expected, strict=True)) >= len(images) - 2
