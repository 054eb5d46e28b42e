"""Converts a backbone's source weights, in the names of timm's VisionTransformer, to those of `Vit`.

A ViT's tokens have a few channels far larger than the rest, which int8 cannot represent. A layer norm is an
RMS norm of the centred stream, and an RMS norm commutes with a rotation. So every map that writes to the
stream is followed by centring and a random rotation R, and every map that reads it is preceded by Rᵀ and by
its norm's scale and shift. The function is unchanged, and the large channels are spread over all others.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dap_serve.formats.architecture import Architecture
from dap_serve.formats.base import Tensors
from dap_serve.model.vit import Vit


def convert_weights(config: Architecture, weights: Tensors, generator: Tensors | None = None) -> Vit:
    """Return the model of the source `weights`, with `generator` or else a newly initialized one."""
    source = {name: torch.from_numpy(values) for name, values in weights.items()}
    with torch.device("meta"):
        vit = Vit(config)
    vit.generator = type(vit.generator)(config)
    # Generators are trained in this basis, so it is part of the base format.
    random = np.random.RandomState(0)
    rotation = _create_rotation(random, config.width)
    into_stream = (torch.eye(config.width) - 1 / config.width) @ rotation
    # Attention averages values, so each head's values can be rotated too.
    into_values = torch.block_diag(*[_create_rotation(random, config.width // config.heads)] * config.heads)
    state = _convert_embedding(config, source, into_stream)

    def convert_reader(target: str, norm: str, weight: Tensor, bias: Tensor) -> None:
        state[f"{target}.weight"] = (weight * source[f"{norm}.weight"]) @ rotation
        state[f"{target}.bias"] = bias + weight @ source[f"{norm}.bias"]

    def convert_writer(target: str, layer_scale: str, weight: Tensor, bias: Tensor) -> None:
        scale = source.get(f"{layer_scale}.gamma", 1)
        state[f"{target}.weight"] = into_stream.T @ (weight.T * scale).T
        state[f"{target}.bias"] = (bias * scale) @ into_stream

    def get_linear(name: str) -> tuple[Tensor, Tensor]:
        weight = source[f"{name}.weight"]
        return weight, source.get(f"{name}.bias", torch.zeros(len(weight)))

    if config.pre_norm:
        convert_reader("pre_norm_proj", "norm_pre", into_stream.T, torch.zeros(config.width))
    for block in (f"blocks.{layer}" for layer in range(config.depth)):
        (q, k, v), (q_bias, k_bias, v_bias) = (tensor.chunk(3) for tensor in get_linear(f"{block}.attn.qkv"))
        out_weight, out_bias = get_linear(f"{block}.attn.proj")
        convert_reader(f"{block}.q_proj", f"{block}.norm1", q, q_bias)
        convert_reader(f"{block}.k_proj", f"{block}.norm1", k, k_bias)
        convert_reader(f"{block}.v_proj", f"{block}.norm1", into_values.T @ v, v_bias @ into_values)
        convert_writer(f"{block}.out_proj", f"{block}.ls1", out_weight @ into_values, out_bias)
        convert_reader(f"{block}.fc1", f"{block}.norm2", *get_linear(f"{block}.mlp.fc1"))
        convert_writer(f"{block}.fc2", f"{block}.ls2", *get_linear(f"{block}.mlp.fc2"))
    convert_reader("final_proj", "norm", torch.eye(config.width), torch.zeros(config.width))
    generator_state = vit.generator.state_dict() | (vit.generator.map_tensors(generator) if generator else {})
    if "rotation" in generator_state:
        generator_state["rotation"] = rotation
    vit.load_state_dict(
        state | {f"generator.{name}": tensor for name, tensor in generator_state.items()}, assign=True
    )
    return vit


def _create_rotation(random: np.random.RandomState, size: int) -> Tensor:
    q, r = np.linalg.qr(random.standard_normal((size, size)))
    return torch.tensor(q * np.sign(r.diagonal()), dtype=torch.float32)  # the signs make the factors unique


def _convert_embedding(
    config: Architecture, source: dict[str, Tensor], into_stream: Tensor
) -> dict[str, Tensor]:
    mean, std = 255 * torch.tensor(config.mean), 255 * torch.tensor(config.std)
    positions, grid = source["pos_embed"][0], config.size // config.patch
    source_grid = math.isqrt(len(positions))
    prefix_positions, patch_positions = positions.tensor_split([len(positions) - source_grid**2])
    planes = patch_positions.T.reshape(1, config.width, source_grid, source_grid)
    if source_grid != grid:
        planes = F.interpolate(planes, (grid, grid), mode="bicubic", antialias=True)
    prefix = torch.cat([source[name][0] for name in ("cls_token", "reg_token") if name in source])
    tokens = [
        prefix + prefix_positions if len(prefix_positions) else prefix,
        planes[0].flatten(1).T + source.get("patch_embed.proj.bias", 0),
    ]
    return {
        "pixel_mean": mean.repeat(config.patch**2),
        "patch_embedding.weight": into_stream.T
        @ (source["patch_embed.proj.weight"].permute(0, 2, 3, 1) / std).flatten(1),
        "position_embedding": torch.cat(tokens) @ into_stream,
    }
