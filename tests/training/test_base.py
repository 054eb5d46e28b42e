import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from dap_serve import Classifier, Stack
from dap_serve.engines.engine import compute_queries, create_engine
from dap_serve.errors import ConflictError, InvalidInputError, TooLargeError, UnavailableError
from dap_serve.formats.architecture import Architecture
from dap_serve.model.conversion import convert_weights
from dap_training import init_base, train_task
from dap_training.backbones import vit as vit_family
from helpers.processes import run_dap


def test_init_gives_same_id_for_any_thread_count_and_instruction_set(base_stack, weights, tmp_path):
    environment = {
        "OMP_NUM_THREADS": "1" if torch.get_num_threads() > 1 else "2",
        "ATEN_CPU_CAPABILITY": "default",
    }
    run_dap("init", "--backbone", weights, "--size", 32, "--seed", 5, cwd=tmp_path, **environment)
    assert Stack(tmp_path / "stack").base.id == base_stack.base.id


def test_base_is_permanent_and_invalid_backbone_creates_no_stack(base_stack, weights, tmp_path):
    with pytest.raises(ConflictError, match="permanent"):
        init_base(base_stack, backbone=str(weights))
    stack, bare_weights = Stack(tmp_path / "stack"), shutil.copy(weights, tmp_path)
    for options, error_type, parameter in [
        ({"backbone": str(weights), "size": 30}, InvalidInputError, "--size"),
        ({"backbone": bare_weights}, InvalidInputError, "--mean"),
        ({"backbone": str(weights), "pixel_range": (9, 1)}, InvalidInputError, "pixel_range"),
        ({"backbone": str(weights), "ablation": "no-mlp"}, InvalidInputError, "--ablation"),
        ({"backbone": "vit_huge_patch14_224"}, TooLargeError, "--backbone"),
        ({"backbone": "resnet18"}, InvalidInputError, "--backbone"),
    ]:
        with pytest.raises(error_type, match=parameter):
            init_base(stack, **options)
    assert not stack.has_base


def test_preprocessing_is_part_of_base_and_mismatch_names_it(weights, checkpoints, data, tmp_path):
    stack, options = (
        Stack(tmp_path / "stack"),
        {"mean": (0.4,) * 3, "std": (0.5,) * 3, "pixel_range": (0, 1020)},
    )
    init_base(stack, backbone=shutil.copy(weights, tmp_path), size=32, **options)
    with pytest.raises(
        InvalidInputError, match=r"mean \(0.5, 0.5, 0.5\), not \(0.4.*pixel_range.*dap stack copy"
    ):
        stack.add(checkpoints["low"])
    stack.add(train_task(data / "low", stack, quick=True))
    image = Image.fromarray(np.full((8, 8), 200, np.uint16))
    assert np.unique(Classifier(stack).get_snapshot().read_pixels(image)).tolist() == [50]


def test_compile_restores_deleted_graphs(create_stack, images):
    stack = create_stack("low")
    expected = Classifier(stack).predict(images)
    shutil.rmtree(stack.store.root / "compiled")
    with pytest.raises(UnavailableError, match="dap stack compile"):
        Classifier(stack).predict(images)
    run_dap("stack", "compile", "--stack", stack.location)
    assert [prediction.label for prediction in Classifier(stack).predict(images)] == [
        prediction.label for prediction in expected
    ]


def test_int8_batches_of_few_tokens_equal_single_images(weights, tmp_path):
    base = init_base(Stack(tmp_path / "stack"), backbone=str(weights), size=16)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    pixels[0] //= 8  # would get a coarser scale from the others
    engine = create_engine(base, "int8")
    batched = compute_queries(engine, pixels, base.generator)
    assert engine.batch_size > 1
    assert np.allclose(batched[:1], compute_queries(engine, pixels[:1], base.generator), atol=1e-5)
    assert (batched * compute_queries(create_engine(base, "fp32"), pixels, base.generator)).sum(
        1
    ).min() / 2 > 0.995


@pytest.mark.parametrize(
    "name",
    [
        "vit_base_patch16_224",
        "vit_small_patch14_reg4_dinov2",
        "vit_base_patch16_clip_224",
        "vit_base_patch16_clip_quickgelu_224",
    ],
)
def test_converted_family_equals_timm(name):
    torch.manual_seed(0)
    source = timm.create_model(
        name, embed_dim=64, depth=6, num_heads=2, patch_size=8, img_size=48, num_classes=0
    ).eval()
    for parameter in source.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    config = Architecture(
        backbone=name, size=32, mean=(0, 0, 0), std=(1, 1, 1), **vit_family.read_config(source)
    )
    vit, image = convert_weights(config, vit_family.read_weights(source)), torch.rand(2, 32, 32, 3)
    source.set_input_size((32, 32))
    expected = torch.nn.functional.normalize(source.forward_features(image.permute(0, 3, 1, 2))[:, 0], dim=1)
    assert torch.allclose(vit(255 * image)[-1][:, :64], expected, atol=1e-4)
