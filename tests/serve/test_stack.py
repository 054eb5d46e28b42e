import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

from dap_export import export
from dap_serve import Classifier, Stack
from dap_serve.errors import (
    ConflictError,
    CorruptDataError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from dap_serve.maintenance import verify_stack
from dap_serve.stack import stack as stack_module
from dap_serve.stack.router_cache import get_cache_keys
from helpers.samples import NO_CALIBRATION_SET, modify_checkpoint

# Adds a checkpoint, and injects a fault into the Nth system call that changes the disk.
FAULTY_WRITER = """
import errno, os, signal, sys
from dap_serve import DapError, Stack
location, checkpoint_path, fault, remaining_calls = *sys.argv[1:4], int(sys.argv[4])
def inject_fault(function):
    def wrapper(*arguments):
        global remaining_calls
        remaining_calls -= 1
        if remaining_calls == 0 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if remaining_calls == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return function(*arguments)
    return wrapper
os.fsync, os.link, os.replace = map(inject_fault, (os.fsync, os.link, os.replace))
try:
    Stack(location).add(checkpoint_path)
except DapError as error:
    assert "No space left" in str(error)
    sys.exit(3)
"""


def predict_labels(stack, images):
    return [prediction.label for prediction in Classifier(stack).predict(images)]


def list_labels(stack):
    return stack.get_label_index(stack.get_state()).label_names


def test_add_is_idempotent_and_replace_is_explicit(create_stack, checkpoints):
    stack, retrained = create_stack("low"), modify_checkpoint(checkpoints["low"], accuracy=0.5)
    assert not stack.add(checkpoints["low"]).changed
    with pytest.raises(ConflictError, match="--replace"):
        stack.add(retrained)
    with pytest.raises(ConflictError, match="expected 0"):
        stack.add(retrained, replace=True, expect=0)
    assert stack.add(retrained, replace=True, expect=1).change == "replace low"


def test_dry_run_reports_collisions_and_writes_nothing(create_stack, checkpoints):
    stack = create_stack("low", "mid")
    files = set(stack.store.root.rglob("*"))
    duplicate = modify_checkpoint(
        checkpoints["mid"], NO_CALIBRATION_SET, name="duplicate", labels=["three", "4"]
    )
    cost = stack.add(duplicate, dry_run=True).cost
    assert [(task.task, task.share > 0.3) for task in cost.tasks] == [("mid", True), ("low", False)]
    assert (cost.tasks[0].collisions[0].label, cost.tasks[0].collisions[0].taken_by) == ("3", "three")
    assert [(shared.label, shared.tasks) for shared in cost.shared_labels] == [("4", ["mid"])]
    assert set(stack.store.root.rglob("*")) == files


def test_router_ignores_head_that_fails_calibration(create_stack, checkpoints, images):
    inverted = dict.fromkeys(("head.weight", "head.bias"), lambda tensor: -tensor)
    inverted["probes.likelihoods"] = lambda tensor: 1 - tensor
    stack, task_images = create_stack("low"), [image for image in images if image.parent.name in "34"]
    stack.add(modify_checkpoint(checkpoints["mid"], inverted))

    def count_correct(task):
        predictions = zip(Classifier(stack).predict(task_images, task=task), task_images, strict=True)
        return sum(prediction.label == image.parent.name for prediction, image in predictions)

    assert count_correct(task="mid") <= 4
    assert count_correct(task=None) >= 12


def test_rename_label_changes_only_its_name(create_stack, images):
    stack = create_stack("low", "high")
    expected = ["zéro" if label == "0" else label for label in predict_labels(stack, images)]
    stack.rename_label("0", "zéro")
    assert "zéro" in expected
    assert predict_labels(stack, images) == expected


def test_retire_label_removes_it_from_predictions(create_stack, images):
    stack = create_stack("low", "high")
    assert "7" in predict_labels(stack, images)
    stack.retire_label("7")
    for prediction in Classifier(stack).predict(images, top=99):
        assert {score.label for score in prediction.top} == set("0125689")
        assert sum(score.confidence for score in prediction.top) == pytest.approx(1, abs=1e-3)
    with pytest.raises(NotFoundError, match="'7'"):
        stack.rename_label("7", "seven")


def test_unknown_rate_controls_flagged_images_only(create_stack, data):
    stack, images = create_stack("high"), sorted((data / "digits").glob("[5-9]/*"))[::5]
    expected_labels, flagged = predict_labels(stack, images), []
    for rate in (0, 0.05, 0.5):
        stack.set_unknown_rate(rate)
        predictions = Classifier(stack).predict(images)
        assert [prediction.label for prediction in predictions] == expected_labels
        flagged.append({index for index, prediction in enumerate(predictions) if prediction.unknown})
    assert set() == flagged[0] <= flagged[1] < flagged[2]
    assert 0.2 < len(flagged[2]) / len(images) < 0.7
    with pytest.raises(InvalidInputError, match="rate"):
        stack.set_unknown_rate(0.6)


def test_replace_keeps_renames_and_retirements(create_stack, checkpoints, images):
    stack = create_stack("low")
    stack.rename_label("0", "zero")
    stack.retire_label("1")
    expected = predict_labels(stack, images)
    assert not stack.add(checkpoints["low"], replace=True).changed
    assert stack.add(modify_checkpoint(checkpoints["low"], accuracy=0.5), replace=True).changed
    assert predict_labels(stack, images) == expected
    # The retirement also outlasts a checkpoint that lacks the label.
    stack.add(modify_checkpoint(checkpoints["mid"], name="low", labels=["zero", "2"]), replace=True)
    stack.add(modify_checkpoint(checkpoints["low"], labels=["zero", "1", "2"]), replace=True)
    assert list_labels(stack) == ["2", "zero"]


def test_replace_accepts_current_name_of_reused_label(create_stack, checkpoints):
    stack = create_stack("low")
    stack.retire_label("1")
    stack.rename_label("2", "1")
    stack.add(modify_checkpoint(checkpoints["mid"], name="low", labels=["0", "1"]), replace=True)
    assert list_labels(stack) == ["0", "1"]


def test_replace_requires_drop_labels_to_lose_labels(create_stack, checkpoints):
    stack, smaller = create_stack("low"), modify_checkpoint(checkpoints["mid"], name="low", labels=["1", "2"])
    stack.rename_label("0", "zero")
    with pytest.raises(ConflictError, match=r"'zero'.*--drop-labels"):
        stack.add(smaller, replace=True)
    assert stack.version == 2
    assert stack.add(smaller, replace=True, drop_labels=True).dropped_labels == ["zero"]


def test_export_with_replacement_keeps_label_changes(create_stack, checkpoints, tmp_path):
    stack = create_stack("low")
    stack.rename_label("0", "zero")
    stack.retire_label("1")
    export(stack, tmp_path / "model.onnx", [modify_checkpoint(checkpoints["low"], accuracy=0.5)])
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["labels"]) == ["2", "zero"]


def test_name_length_is_checked_after_normalization(create_stack, checkpoints):
    stack, name = create_stack("low"), "\u095b" * 130  # 260 characters in NFC
    with pytest.raises(InvalidInputError, match="name"):
        stack.add(modify_checkpoint(checkpoints["mid"], name=name))
    with pytest.raises(InvalidInputError, match="name"):
        stack.rename_label("0", name)
    assert stack.version == 1


def test_concurrent_writers_all_commit(create_stack, checkpoints):
    stack = create_stack()
    tasks = [modify_checkpoint(checkpoints["low"], name=f"task{index}") for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        versions = pool.map(lambda task: Stack(stack.location).add(task).version, tasks)
    assert sorted(versions) == list(range(1, 9))
    assert len(stack.get_state().tasks) == 8


def test_stale_writer_and_reader_skip_missing_manifest(create_stack, monkeypatch):
    stack = create_stack("low")
    stale_writer, stale_reader = Stack(stack.location), Stack(stack.location)
    assert stale_writer.version == 1
    monkeypatch.setattr(stack_module, "LIST_INTERVAL_SECONDS", 0)
    assert stale_reader.version == 1
    stack.rename_label("0", "zero")
    stack.rename_label("1", "one")
    stack.store.delete("versions/00000002.json")
    assert stale_writer.rename_label("2", "two").version == stale_reader.version == 4
    assert list_labels(stack) == ["one", "two", "zero"]


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_add_is_atomic_under_fault_at_any_step(create_stack, checkpoints, tmp_path, fault):
    checkpoints["mid"].save(path := tmp_path / "mid.pt")
    outcomes = []  # (exit code, version)
    while not outcomes or outcomes[-1][0]:
        stack = create_stack("low")
        command = [sys.executable, "-c", FAULTY_WRITER, stack.location, path, fault, str(len(outcomes) + 1)]
        outcomes.append((subprocess.run(command).returncode, stack.version))
        assert not list(verify_stack(stack))
        assert stack.add(path).version == 2
    failure_code = -9 if fault == "kill" else 3
    assert set(outcomes) == {(failure_code, 1), (failure_code, 2), (0, 2)}


def test_classifier_serves_last_loadable_version_until_rollback(create_stack, checkpoints, images):
    stack = create_stack("low")
    running_classifier = Classifier(stack.location)
    stack.add(checkpoints["mid"])
    (stack.store.root / "versions/00000002.json").write_text("{")
    for classifier in (running_classifier, Classifier(stack.location)):
        assert classifier.predict(images[:1])[0].version == 1
        assert "Version 2" in classifier.load_error
    with pytest.raises(UnavailableError):
        running_classifier.loader.get_snapshot(min_version=2)
    stack.rollback(1)
    assert (running_classifier.predict(images[:1])[0].version, running_classifier.load_error) == (3, None)


def test_classifier_detects_restored_and_deleted_stack(create_stack, images):
    stack, backup = create_stack("low", "high"), create_stack("mid")
    classifier = Classifier(stack)
    shutil.rmtree(stack.location)
    shutil.copytree(backup.location, stack.location)
    assert classifier.predict(images) == Classifier(backup).predict(images)
    shutil.rmtree(stack.location)
    with pytest.raises(UnavailableError):
        classifier.predict(images)


def test_load_task_detects_deleted_blob_of_open_checkpoint(create_stack):
    stack = create_stack("low", "mid")
    stack.store.delete(f"blobs/{stack.get_state().tasks['low'].checkpoint}")
    with pytest.raises(CorruptDataError, match="'low'"):
        list_labels(stack)
    assert stack.remove("low").changed


def test_router_cache_is_rebuilt_and_stored(create_stack, full_stack, images):
    stack = create_stack("low", "mid", "high")
    shutil.rmtree(stack.store.root / "folds")
    assert Classifier(stack.location).predict(images) == Classifier(full_stack).predict(images)
    assert all(map(stack.store.exists, get_cache_keys(stack.get_state())))


def test_writer_loads_same_router_as_other_processes(create_stack):
    stack = create_stack("low", "mid")
    written, stored = (Classifier(source).get_snapshot().router for source in (stack, stack.location))
    assert written.to_bytes() == stored.to_bytes()
    stack.remove("mid")
    assert len(stack.router_cache.get(stack.get_state(2)).head_weights) == 2


def test_add_runs_backbone_only_for_task_generator(create_stack, checkpoints, monkeypatch):
    classifier = Classifier(stack := create_stack("low"))
    engine = classifier.engine
    monkeypatch.setattr(engine, "encode", encode := Mock(wraps=engine.encode))
    stack.add(checkpoints["mid"], engine=engine)
    assert (classifier.get_snapshot().version, encode.call_count) == (2, 0)
    encode.return_value = lambda stage, rows: np.full((1, stack.base.architecture.query_width), np.nan)
    with pytest.raises(InvalidInputError, match="non-finite"):
        stack.add(checkpoints["high"], engine=engine)
    assert stack.version == 2


def test_manifest_of_newer_format_asks_for_upgrade(create_stack):
    stack = create_stack("low")
    (stack.store.root / "versions/00000002.json").write_text('{"format": 99}')
    with pytest.raises(UnavailableError, match=r"99.*Upgrade"):
        stack.remove("low")
