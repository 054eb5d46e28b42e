"""A tiny ViT with random weights, and three tasks of scikit-learn's digits."""

import json
import os
import shutil

import pytest
import torch
from timm.models import VisionTransformer

from dap_serve import Stack
from dap_service.cli.demo import write_digits
from dap_training import init_base, train_task
from dap_training.recipes import default as default_recipe
from helpers.processes import run_service
from helpers.samples import NO_CALIBRATION_SET, modify_checkpoint

TASKS = {"low": ("012", 30), "mid": ("34", 30), "high": ("56789", 120)}


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("DAP_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("BENTOML_HOME", str(home / "bentoml"))
        yield


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    model = VisionTransformer(img_size=32, patch_size=8, embed_dim=128, depth=3, num_heads=2, num_classes=0)
    model.pos_embed.data *= 40  # as they start, the layers would pass on little but the mean colour
    for block in model.blocks:
        for layer in (block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2):
            layer.weight.data *= 3
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("weights") / "tiny.pth")
    path.with_name("config.json").write_text(json.dumps({"mean": [0.5] * 3, "std": [0.5] * 3}))
    return path


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A directory for each task, and `test` with eight other images of every label."""
    root = tmp_path_factory.mktemp("data")
    digits = write_digits(root / "digits")
    for task, (labels, count) in TASKS.items():
        for label in labels:
            images = sorted((digits / label).iterdir())
            for name, selected_images in ((task, images[:count]), ("test", images[-8:])):
                (root / name / label).mkdir(parents=True)
                for image in selected_images:
                    shutil.copy(image, root / name / label)
    return root


@pytest.fixture(scope="session")
def images(data):
    return sorted((data / "test").glob("*/*"))


@pytest.fixture(scope="session")
def base_stack(tmp_path_factory, weights, data):
    stack = Stack(tmp_path_factory.mktemp("first") / "stack")
    init_base(stack, backbone=str(weights), size=32)
    return stack


@pytest.fixture(scope="session")
def checkpoints(base_stack, data):
    """`low` is quick, `mid` has the zoom view, and `high` has a task generator."""
    with pytest.MonkeyPatch.context() as patch:
        # Digits differ from their mirror images, so the zoom view would be omitted.
        patch.setattr(default_recipe, "MIN_ZOOM_HARM", 1e9)
        mid = train_task(data / "mid", base_stack)
    return {
        "low": train_task(data / "low", base_stack, quick=True),
        "mid": mid,
        "high": train_task(data / "high", base_stack),
    }


@pytest.fixture(scope="session")
def create_stack(base_stack, checkpoints, tmp_path_factory):
    def create_with_tasks(*names):
        stack = Stack(shutil.copytree(base_stack.location, tmp_path_factory.mktemp("stack") / "stack"))
        for name in names:
            stack.add(checkpoints[name])
        return stack

    return create_with_tasks


@pytest.fixture(scope="session")
def full_stack(create_stack):
    """All three tasks. Tests share it, so they must not write to it."""
    return create_stack(*TASKS)


@pytest.fixture(scope="session")
def low_confidence_stack(create_stack, checkpoints):
    """The head of `mid` is negated and has no calibration queries, so its images get the zoom pass."""
    stack = create_stack("low", "high")
    negated_head = dict.fromkeys(("head.weight", "head.bias"), lambda tensor: -tensor)
    stack.add(modify_checkpoint(checkpoints["mid"], negated_head | NO_CALIBRATION_SET))
    return stack


@pytest.fixture(scope="session")
def shared_service(create_stack, tmp_path_factory):
    with run_service(create_stack("low"), tmp_path_factory.mktemp("service"), DAP_WORKERS="2") as service:
        yield service


@pytest.fixture(scope="session")
def shared_capture_service(create_stack, tmp_path_factory):
    settings = {"DAP_WORKERS": "2", "DAP_CAPTURE": "unknown,unsure,sample", "DAP_CAPTURE_SAMPLE_RATE": "1"}
    settings["DAP_CAPTURE_DUPLICATE_COSINE"] = "0.9999"  # the random backbone's queries are all similar
    with run_service(create_stack("low"), tmp_path_factory.mktemp("capture"), **settings) as service:
        yield service


@pytest.fixture
def capture_service(shared_capture_service):
    """Like `service`, but it captures every image, and its review queue is empty."""
    stack = shared_capture_service.stack
    stack.rollback(1)
    shutil.rmtree(stack.store.root / "review", ignore_errors=True)
    return shared_capture_service


@pytest.fixture
def service(shared_service):
    """Two workers, on a stack that holds `low`."""
    shared_service.stack.rollback(1)
    return shared_service
