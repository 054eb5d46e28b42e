import json
import shutil
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from platformdirs import user_cache_path

from dap_export import export
from dap_serve import Checkpoint, Classifier, Stack
from dap_serve.engines.engine import create_engine
from dap_serve.inference.cascade import run_cascade
from dap_training import base_builder, evaluate, init_base, task, train_task
from dap_training.cache import open_resume_cache
from dap_training.data.dataset import read_dataset
from dap_training.data.encoder import Encoder
from dap_training.data.index import read_index
from dap_training.recipes import default as default_recipe
from dap_training.recipes import generator
from dap_training.recipes.head import fit_generator_weight
from dap_training.task import run_training
from helpers.processes import BIN, run_dap, wait_until
from helpers.samples import create_labelled_directory, modify_checkpoint


def test_trained_tasks_classify_test_images(full_stack, data):
    metrics = evaluate(data / "test", Classifier(full_stack)).scores
    assert metrics.accuracy > 0.75
    assert 0 < metrics.own_generator_share < 1


def test_training_updates_every_generator_tensor_in_every_layer(base_stack, checkpoints):
    initial, trained = base_stack.base.generator, checkpoints["high"].generator
    assert trained.keys() == initial.keys()
    for name in initial:
        assert not any(map(np.allclose, initial[name], trained[name], strict=True)), name


def test_generator_weight_mixes_adapted_and_first_probabilities(create_stack, checkpoints, images):
    def compute_probabilities(**fields):
        (stack := create_stack()).add(modify_checkpoint(checkpoints["high"], **fields))
        classifier = Classifier(stack)
        snapshot = classifier.get_snapshot()
        snapshot = replace(snapshot, router=replace(snapshot.router, exits=[]))
        pixels = np.stack([*map(snapshot.read_pixels, images)])
        return run_cascade(snapshot, classifier.engine, pixels).probabilities

    first, adapted, mixed = (
        compute_probabilities(unsure_up_to=1.0, generator_weight=weight) for weight in (0.0, 1.0, 0.25)
    )
    assert not np.allclose(first, adapted, atol=0.1)
    assert np.allclose(mixed, 0.75 * first + 0.25 * adapted, atol=1e-5)


@pytest.mark.parametrize("expected", [0.1, 0.5, 0.9])
def test_fit_generator_weight_recovers_true_mixture(expected):
    random = np.random.default_rng(0)
    first, adapted = random.dirichlet([0.3] * 5, (2, 2000))
    labels = random.multinomial(1, expected * adapted + (1 - expected) * first).argmax(1)
    assert fit_generator_weight(first, adapted, labels) == pytest.approx(expected, abs=0.08)


def test_validation_accuracy_counts_images_that_other_tasks_take(create_stack, data, tmp_path):
    stack = create_stack("low")
    directory = create_labelled_directory(tmp_path / "zeros", zero=sorted((data / "digits/0").iterdir())[::3])
    result = run_training(directory, stack.base, name="zeros", quick=True)
    report = result.create_report(stack.add(result.checkpoint).cost.validation)
    assert result.checkpoint.info.accuracy == 1  # among its one label
    assert report.accuracy_interval[0] <= report.accuracy < 1
    assert (report.collisions[0].label, report.collisions[0].taken_by) == ("zero", "0")
    assert len(report.mistakes) == round(report.validation_images * (1 - report.accuracy))
    assert all((directory / mistake.image).is_file() for mistake in report.mistakes)
    listing = json.loads(run_dap("stack", "list", "--json", "--stack", stack.location).stdout)
    assert listing["tasks"][1]["accuracy"] == report.accuracy


def test_device_cpu_selects_cpu_engine_for_base_and_task(weights, data, tmp_path, monkeypatch):
    monkeypatch.setenv("DAP_DEVICE", "cuda")  # unusable here, unless the argument overrides it
    monkeypatch.setattr(base_builder, "create_engine", spy := Mock(wraps=create_engine))
    monkeypatch.setattr(task, "create_engine", spy)
    init_base(stack := Stack(tmp_path / "stack"), data / "mid", backbone=str(weights), size=32, device="cpu")
    train_task(data / "mid", stack, device="cpu", quick=True)
    assert [call.kwargs["device"] for call in spy.call_args_list] == ["cpu", "cpu"]


@pytest.mark.parametrize("counts", [[1], [2], [1, 1], [3, 1]])
def test_train_task_accepts_smallest_tasks(create_stack, data, tmp_path, counts):
    stack = create_stack()
    labels = {str(n): sorted((data / "low" / str(n)).iterdir())[:count] for n, count in enumerate(counts)}
    stack.add(train_task(create_labelled_directory(tmp_path / "small", **labels), stack))
    predictions = Classifier(stack).predict([images[0] for images in labels.values()])
    assert [(prediction.label, prediction.unknown) for prediction in predictions] == [
        (label, False) for label in labels
    ]


def test_noise_is_unknown_unless_rate_is_zero(create_stack, images):
    stack, noise = (
        create_stack("low", "high"),
        list(np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), np.uint8)),
    )
    assert all(prediction.unknown for prediction in Classifier(stack).predict(noise))
    assert np.mean([prediction.unknown for prediction in Classifier(stack).predict(images[:24])]) < 0.2
    stack.set_unknown_rate(0)
    assert not any(prediction.unknown for prediction in Classifier(stack).predict(noise))


def test_mirrored_labels_get_no_zoom_view_and_no_flips(base_stack, weights, data, tmp_path, monkeypatch):
    twos = sorted((data / "digits/2").iterdir())[:60]
    directory = create_labelled_directory(tmp_path / "hands", right=twos, left=[])
    for path in twos:
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(directory / "left" / path.name)
    shades = create_labelled_directory(tmp_path / "shades", dark=[], light=[])
    for shade in range(60):
        Image.new("L", (8, 8), shade).save(shades / f"dark/{shade}.png")
        Image.new("L", (8, 8), 255 - shade).save(shades / f"light/{shade}.png")
    assert [train_task(source, base_stack).info.view_count for source in (directory, shades)] == [1, 2]
    monkeypatch.setattr(generator, "augment_images", spy := Mock(wraps=generator.augment_images))
    for source, expects_augmentation in ((directory, False), (shades, True)):
        init_base(Stack(tmp_path / f"{source.name}-stack"), source, backbone=str(weights), size=32)
        assert spy.called == expects_augmentation


def test_longer_training_does_not_increase_base_generator_update(weights, data, tmp_path, monkeypatch):
    monkeypatch.setattr(default_recipe, "BASE_FULL_RATE_STEP_COUNT", 10)
    max_updates = []
    for step_count in (10, 60):
        monkeypatch.setitem(default_recipe.BASE_STEP_LIMITS, "cpu", step_count)
        stack = Stack(tmp_path / str(step_count))
        base = init_base(stack, data / "high", backbone=str(weights), size=32, device="cpu")
        max_updates.append(np.abs(base.generator["value_shift"]).max())  # its initial value is zero
    assert 0 < max_updates[1] <= max_updates[0]


@pytest.mark.parametrize("has_random_orientation", [False, True])
def test_task_generator_trains_on_rotations_only_without_upright_direction(
    base_stack, data, tmp_path, monkeypatch, has_random_orientation
):
    directory, random = shutil.copytree(data / "high", tmp_path / "digits"), np.random.default_rng(0)
    for path in sorted(directory.rglob("*.png")) if has_random_orientation else []:
        Image.open(path).rotate(90 * int(random.integers(4))).save(path)
    monkeypatch.setattr(generator, "rotate_images", spy := Mock(wraps=generator.rotate_images))
    train_task(directory, base_stack, max_minutes=0.01)
    assert spy.called == has_random_orientation


def test_train_command_creates_base_and_overwrites_no_file(weights, data, tmp_path):
    (tmp_path / "task1.pt").write_text("existing")
    out = run_dap("train", data / "high", "--backbone", weights, "--size", 32, cwd=tmp_path).stdout
    assert all(
        words in out for words in ("permanent", "task2.pt", "Validation accuracy", "Next: dap predict")
    )
    assert (tmp_path / "task1.pt").read_text() == "existing"
    assert Stack(tmp_path / "stack").base.generator["value_shift"].any()
    assert "already has a task" in run_dap("train", data / "high", cwd=tmp_path, code=1).stderr
    assert "permanent" in run_dap("train", data / "low", "--size", 64, cwd=tmp_path, code=1).stderr
    assert (
        "Next: dap stack add x.pt"
        in run_dap("train", data / "low", "--no-add", "--out", "x.pt", cwd=tmp_path).stdout
    )
    assert list(Stack(tmp_path / "stack").get_state().tasks) == ["high"]


@pytest.mark.parametrize("failure", ["killed", "cannot write"])
def test_failed_run_resumes_to_identical_checkpoint(base_stack, checkpoints, data, tmp_path, failure):
    command = ["train", data / "high", "--no-add", "--stack", base_stack.location, "--out"]
    runs = user_cache_path("dap-serve") / "runs"
    before = set(runs.glob("*"))
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen([BIN / "dap", *command, "a/task.pt"], cwd=tmp_path, stderr=log) as run,
    ):
        stage = "Evaluating the task generator" if failure == "killed" else "Training the task generator"
        wait_until(lambda: stage in (tmp_path / "log").read_text(), 120)
        run.kill() if failure == "killed" else (tmp_path / "a").write_text("not a directory")
    assert run.returncode != 0
    assert not (tmp_path / "a/task.pt").exists()
    resumed = run_dap(*command, "b.pt", cwd=tmp_path).stderr
    assert "Training the task generator: 120 of 120" in resumed
    assert "Training the task generator: 0 of 120" not in resumed
    assert Checkpoint.load(tmp_path / "b.pt").data == checkpoints["high"].data
    assert set(runs.glob("*")) <= before


def test_ignored_and_invalid_files_do_not_change_checkpoint(base_stack, checkpoints, data, tmp_path):
    directory = shutil.copytree(data / "low", tmp_path / "low")
    first, second, third = sorted((directory / "0").iterdir())[:3]
    for ignored_name in (
        ".DS_Store",
        "0/._a.png",
        "0/Thumbs.db",
        "__MACOSX/0/a.png",
        "1/.ipynb_checkpoints/a.png",
    ):
        (directory / ignored_name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(first, directory / ignored_name)
    (directory / "empty").mkdir()
    (directory / "0/nested").mkdir()
    (directory / "0/cut.png").write_bytes(first.read_bytes()[:60])
    shutil.copy(first, directory / "0/copy.png")
    second.rename(directory / "0/nested/A.PNG")
    third.rename(directory / "0/no-extension")
    for label in "12":
        shutil.copy(next((data / "mid/3").iterdir()), directory / label / "both.png")
    result = run_training(directory, base_stack.base, name="low", quick=True)
    assert result.checkpoint.data == checkpoints["low"].data
    causes = ("empty holds no images", "cut.png", "is a copy of", "one image under two labels")
    assert [sum(cause in line for line in result.skipped) for cause in causes] == [1] * 4


def test_read_dataset_uses_validation_split(base_stack, data, tmp_path):
    images = {label: sorted((data / "low" / label).iterdir()) for label in "01"}
    create_labelled_directory(
        tmp_path / "set/train", **{label: paths[:10] for label, paths in images.items()}
    )
    # Each label's image 9 is in both splits.
    create_labelled_directory(tmp_path / "set/val", **{label: paths[9:17] for label, paths in images.items()})
    with open_resume_cache(tmp_path / "cache") as resume_cache:
        base = base_stack.base
        encoder = Encoder(create_engine(base), base.architecture, base.id, resume_cache, lambda *_: None)
        dataset, _ = read_dataset(read_index(tmp_path / "set"), encoder, None, 0)
    assert [example.split == "validation" for example in dataset.examples] == dataset.is_validation.tolist()
    assert dataset.is_validation.sum() == 14


@pytest.mark.parametrize("variant", ["main", "per-image"])
def test_paper_recipe_trains_serves_and_exports(weights, data, images, tmp_path, variant):
    stack, options = Stack(tmp_path / "stack"), {"recipe": "paper", "paper_variant": variant, "prompts": 4}
    base = init_base(stack, data / "low", backbone=str(weights), size=32, epochs=10, **options)
    for name in ("low", "mid"):
        stack.add(checkpoint := run_training(data / name, base, name=name, epochs=60).checkpoint)
    assert np.array_equal(checkpoint.generator["mlp"], base.generator["mlp"])
    assert len(base.generator["mlp"]) == {"main": 3, "per-image": 1}[variant]
    predictions = Classifier(stack).predict(images[24:40], task="mid")
    assert (
        np.mean(
            [
                prediction.label == image.parent.name
                for prediction, image in zip(predictions, images[24:40], strict=True)
            ]
        )
        > 0.7
    )
    parity = export(stack, tmp_path / "paper.onnx", precision="fp32")
    assert parity.second_pass_count == parity.image_count
