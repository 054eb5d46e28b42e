"""Prompt generators: from a layer's tokens to that image's prompts.

A generator's parameters are inputs of the compiled graphs, so a new task needs no compilation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dap_serve.formats.architecture import Architecture, RecipeName
from dap_serve.formats.base import Tensors
from dap_serve.formats.stored_names import GENERATOR_TENSORS
from dap_serve.model.attention import rms_normalize

TASK_EMBEDDING_WIDTH = 16
KEY_SHIFT_RANGE = 0.35
MASKED_LOGIT = -1e4


@dataclass(frozen=True)
class Prompts:
    """One layer's prompts, each [N, p, d], in either of two forms."""

    keys_and_values: tuple[Tensor, Tensor] | None = None  # attended to in a separate softmax
    tokens: Tensor | None = None  # normalized, and appended to the layer's tokens
    attention_bias: Tensor | None = None  # [1, T + p], with `tokens`


class Generator(nn.Module):
    """The interface: `forward(layer, x, h)` takes the tokens [N, T, d] before and after normalization."""

    def get_tensors(self) -> Tensors:
        """Return a copy of the parameters, by their stored names."""
        return {
            GENERATOR_TENSORS[name]: p.detach().cpu().numpy().copy() for name, p in self.named_parameters()
        }

    def map_tensors(self, tensors: Tensors) -> dict[str, Tensor]:
        """Return stored `tensors` by their parameter names. The inverse of `get_tensors`."""
        return {name: torch.tensor(tensors[GENERATOR_TENSORS[name]]) for name, _ in self.named_parameters()}


class KeyValueGenerator(Generator):
    """Keys and values are scale · MLP(LN(E)ᵀ)ᵀ + shift. The initial values are zero, and have no effect."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        layers, prompts, width = config.depth, config.prompts, config.width
        self.prefix_token_count = config.prefix_token_count
        # RandomState's uniform stream is identical on every machine and release, so the base's id is too.
        key_shift = (
            (np.random.RandomState(0).random_sample((layers, prompts, width)) - 0.5) * 2 * KEY_SHIFT_RANGE
        )
        self.mlp = nn.Parameter(torch.zeros(layers, prompts, config.token_count))
        self.key_scale = nn.Parameter(torch.ones(layers, width))
        self.key_shift = nn.Parameter(torch.tensor(key_shift.astype(np.float32)))
        self.value_scale = nn.Parameter(torch.zeros(layers, width))
        self.value_shift = nn.Parameter(torch.zeros(layers, prompts, width))

    def forward(self, layer: int, x: Tensor, h: Tensor) -> Prompts:
        mlp, prefix_count = self.mlp[layer], self.prefix_token_count
        if h.shape[1] < mlp.shape[1]:  # pruned tokens have lost their positions, so they share one weight
            patch_count = h.shape[1] - prefix_count
            shared = mlp[:, prefix_count:].sum(1, keepdim=True) / patch_count
            mlp = torch.cat([mlp[:, :prefix_count], shared.expand(-1, patch_count)], dim=1)
        mixed = mlp @ h  # [N, p, d]
        keys = mixed * self.key_scale[layer] + self.key_shift[layer]
        return Prompts(keys_and_values=(keys, mixed * self.value_scale[layer] + self.value_shift[layer]))


class PaperGenerator(Generator):
    """Prompt tokens are γ · MLP(LN(E)ᵀ)ᵀ + β, with [γ, β] = ψ(e) for the task embedding e.

    The `main` variant prompts every layer. The others prompt the first half and apply a layer norm to the
    prompts. Scales and shifts act on the backbone's own channels, so the stream's rotation is undone first.
    """

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config, self.normalizes_prompts = config, config.paper_variant != "main"
        self.layer_count = layers = max(config.depth // 2, 1) if self.normalizes_prompts else config.depth
        prompts, width = config.prompts, config.width
        self.rotation = nn.Buffer(torch.eye(width))
        # 0 in the base generator, which masks the prompts in the first pass, and 1 in a task's.
        self.prompts_enabled = nn.Parameter(torch.zeros(1), requires_grad=False)
        if self.normalizes_prompts:
            self.prompt_scale = nn.Parameter(torch.ones(layers, width))
            self.prompt_shift = nn.Parameter(torch.zeros(layers, width))
        if config.ablation != "no-conditioning":
            self.embedding = nn.Parameter(torch.randn(TASK_EMBEDDING_WIDTH))
            self.psi = nn.Parameter(torch.randn(layers, 2, width, TASK_EMBEDDING_WIDTH) / 4)
        # Seeded here, since a base stores only the generator's parameters.
        normal = np.random.RandomState(0).standard_normal
        if config.ablation == "no-mlp":
            self.fixed_matrix = nn.Buffer(torch.tensor(normal((layers, prompts, width))).float())
            return
        if config.ablation != "no-norm":
            self.norm_scale = nn.Parameter(torch.ones(layers, width))
            self.norm_shift = nn.Parameter(torch.zeros(layers, width))
        if config.ablation == "no-transpose":
            matrix = normal((layers, config.token_count, width)) / config.token_count**0.5
            self.fixed_matrix = nn.Buffer(torch.tensor(matrix).float())
        input_width = width if config.ablation == "no-transpose" else config.token_count
        self.mlp = nn.Parameter(torch.zeros(layers, prompts, input_width))
        if config.paper_variant:
            self.mlp_bias = nn.Parameter(torch.zeros(layers, prompts, 1))

    def forward(self, layer: int, x: Tensor, h: Tensor) -> Prompts:
        if layer >= self.layer_count:
            return Prompts()
        prompts = self.apply_mlp(layer, x @ self.rotation.T)  # [N, p, d]
        if self.config.ablation != "no-conditioning":
            conditioning = self.psi[layer] @ self.embedding  # [2, d]
            scale, shift = conditioning / conditioning.norm(dim=-1, keepdim=True).detach()
            prompts = scale * prompts + shift
        if self.normalizes_prompts:
            prompts = _layer_norm(prompts) * self.prompt_scale[layer] + self.prompt_shift[layer]
        prompts = (prompts - prompts.mean(-1, keepdim=True)) @ self.rotation
        mask = ((1 - self.prompts_enabled) * MASKED_LOGIT).expand(1, self.config.prompts)
        return Prompts(
            tokens=rms_normalize(prompts.to(x.dtype), self.config.norm_epsilon),
            attention_bias=F.pad(mask, (self.config.token_count, 0)),
        )

    def apply_mlp(self, layer: int, x: Tensor) -> Tensor:
        if self.config.ablation == "no-mlp":
            return self.fixed_matrix[layer].expand(x.shape[0], -1, -1)
        if self.config.ablation != "no-norm":
            x = _layer_norm(x) * self.norm_scale[layer] + self.norm_shift[layer]
        bias = self.mlp_bias[layer] if self.config.paper_variant else 0
        if (
            self.config.ablation == "no-transpose"
        ):  # the MLP mixes channels; a fixed matrix restores the shape
            return (self.mlp[layer] @ x.transpose(1, 2) + bias) @ self.fixed_matrix[layer]
        return self.mlp[layer] @ x + bias


GENERATORS: dict[RecipeName, Callable[[Architecture], Generator]] = {
    "default": KeyValueGenerator,
    "paper": PaperGenerator,
}


def _layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)
