"""Opens a timm model by name, directory or weights file, and converts it to a checked `Vit`."""

import importlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from pydantic import ValidationError
from timm.models import VisionTransformer, load_state_dict

from dap_serve.errors import DapError, InvalidInputError, TooLargeError, format_validation_error
from dap_serve.formats.architecture import Architecture
from dap_serve.formats.base import Tensors
from dap_serve.model.conversion import convert_weights
from dap_serve.model.vit import Vit

# Class of a timm model: the module with its `read_config` and `read_weights`.
FAMILIES = {"VisionTransformer": "dap_training.backbones.vit"}

MAX_SIZE = 1024
MAX_PARAMETER_COUNT = 450_000_000  # an exported fp32 file must fit in 2 GB; ViT-L has 304 million
HEAD_WIDTH = 64  # of every standard ViT up to ViT-L; a bare weights file does not record it
MAX_CONVERSION_ERROR = 2e-3


def load_backbone(backbone: str, size: int | None, default_size: int, **fields: Any) -> tuple[Vit, Tensors]:
    """Return the converted model, with an initial generator, and its source weights.

    `backbone` is a timm name, a directory with config.json, or a weights file. `size` defaults to the
    multiple of the patch size nearest to `default_size`. `fields` override those of `Architecture`.
    """
    with _translate_load_errors(backbone), torch.device("meta"):
        skeleton = _create_model(backbone, pretrained=False)  # validates before any download
    if (
        parameter_count := sum(parameter.numel() for parameter in skeleton.parameters())
    ) > MAX_PARAMETER_COUNT:
        raise TooLargeError(
            f"{backbone} has {parameter_count // 10**6} million parameters, but the limit is "
            f"{MAX_PARAMETER_COUNT // 10**6} million. Choose a ViT-L or a smaller --backbone."
        )
    with _translate_conversion_errors(backbone):
        family = importlib.import_module(FAMILIES[type(skeleton).__name__])
        fields = family.read_config(skeleton) | fields
    patch = fields["patch"]
    size = patch * round(default_size / patch) if size is None else size
    if not patch <= size <= MAX_SIZE or size % patch:
        raise InvalidInputError(
            f"--size is {size}, but must be a multiple of the patch size, {patch}, up to {MAX_SIZE}."
        )
    fields = {name: skeleton.pretrained_cfg.get(name) for name in ("mean", "std")} | fields
    if not (fields["mean"] and fields["std"]):
        raise InvalidInputError(
            f"{backbone} has no config.json beside it, so its input normalization is unknown. Give --mean "
            "and --std: 0.5 0.5 0.5 for both with AugReg, or 0.485 0.456 0.406 and 0.229 0.224 0.225 with "
            "DeiT and DINO."
        )
    try:
        config = Architecture(backbone=Path(backbone).name, size=size, **fields)
    except ValidationError as error:
        raise InvalidInputError(
            f"The base's settings are invalid ({format_validation_error(error)})."
        ) from None
    with _translate_load_errors(backbone):
        source = _create_model(backbone, pretrained=True).eval()
    with _translate_conversion_errors(backbone), torch.no_grad():
        weights = family.read_weights(source)
        vit = convert_weights(config, weights)
        unpruned = Architecture.model_validate(config.model_dump() | {"token_pruning": 0})
        _compare_outputs(source, convert_weights(unpruned, weights) if config.token_pruning else vit)
    return vit, weights


def _create_model(backbone: str, *, pretrained: bool) -> Any:
    path = Path(backbone)
    if not path.is_file():
        name = f"local-dir:{path}" if path.is_dir() else backbone
        return timm.create_model(name, pretrained=pretrained, num_classes=0)
    weights = load_state_dict(str(path), weights_only=True)
    config_path = path.with_name("config.json")
    config = json.loads(config_path.read_bytes()) if config_path.is_file() else {}
    if "architecture" in config:
        model = timm.create_model(config["architecture"], num_classes=0, **config.get("model_args", {}))
    else:
        model = _infer_model(weights)
    model.pretrained_cfg = config.get("pretrained_cfg", config)
    if pretrained:
        model.load_state_dict(
            {name: tensor for name, tensor in weights.items() if not name.startswith("head.")}
        )
    return model


def _infer_model(weights: dict[str, torch.Tensor]) -> Any:
    """Return a standard ViT with the shapes of `weights`."""
    width, _, patch, _ = weights["patch_embed.proj.weight"].shape
    if width % HEAD_WIDTH:
        raise ValueError(f"a width of {width} does not determine the number of heads")
    return VisionTransformer(
        img_size=patch * math.isqrt(weights["pos_embed"].shape[1] - 1),
        patch_size=patch,
        embed_dim=width,
        depth=sum(name.endswith("attn.qkv.weight") for name in weights),
        num_heads=width // HEAD_WIDTH,
        mlp_ratio=len(weights["blocks.0.mlp.fc1.weight"]) / width,
        num_classes=0,
    )


def _compare_outputs(source: Any, vit: Vit) -> None:
    """Detects every variant that the conversion does not handle, by its [CLS] token."""
    config = vit.config
    image = 255 * torch.rand(1, config.size, config.size, 3, generator=torch.Generator().manual_seed(0))
    source.set_input_size((config.size, config.size))
    normalized = (image / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)
    expected, actual = (
        source.forward_features(normalized.permute(0, 3, 1, 2))[0, 0],
        vit(image)[-1][0, : config.width],
    )
    if not (error := (actual / actual.norm() - expected / expected.norm()).norm()) < MAX_CONVERSION_ERROR:
        raise RuntimeError(f"the converted model has a relative error of {error:.1%}")


@contextmanager
def _translate_load_errors(backbone: str) -> Iterator[None]:
    try:
        yield
    except DapError:
        raise
    except Exception as error:  # timm, the hub client and the file readers share no base class
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInputError(
            f"Cannot load the backbone {backbone} ({type(error).__name__}: {cause}). "
            "Give a timm name, a timm ViT's weights file, or a directory with its config.json."
        ) from error


@contextmanager
def _translate_conversion_errors(backbone: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, RuntimeError, AssertionError) as error:
        raise InvalidInputError(
            f"{backbone} is not a plain ViT (a [CLS] token, learned positions, pre-norm blocks and a GELU "
            "MLP). Choose a --backbone such as vit_small_patch16_224.augreg_in21k."
        ) from error
