"""The frozen ViT, with a generator's prompts at each layer: pixels in, one query per stage out.

Without token pruning it computes what the source model does,
 with the weights that `dap_serve.model.conversion` derives.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dap_serve.formats.architecture import Architecture
from dap_serve.model.attention import compute_attention, rms_normalize
from dap_serve.model.generator import GENERATORS, Generator
from dap_serve.model.pruning import prune_tokens

ACTIVATIONS = {"gelu": F.gelu, "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x)}


class Block(nn.Module):
    def __init__(self, config: Architecture, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(config.width, config.width) for _ in range(4)
        )
        self.fc1 = nn.Linear(config.width, config.hidden)
        self.fc2 = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor, generator: Generator) -> Tensor:
        """[N, T, d] → [N, T, d], or fewer tokens after pruning. The last layer returns only [CLS]."""
        config = self.config
        h = context = rms_normalize(x, config.norm_epsilon)
        prompts = generator(self.layer, x, h)
        if self.layer == config.depth - 1:
            x, h = x[:, :1], h[:, :1]
        q, bias = self.q_proj(h), None
        if prompts.tokens is not None:
            context = torch.cat([context, prompts.tokens], dim=1)
            bias = prompts.attention_bias.expand(q.shape[1], -1)
        k = self.k_proj(context)
        attended = compute_attention(q, k, self.v_proj(context), config.heads, bias)
        if prompts.keys_and_values:
            keys, values = prompts.keys_and_values
            attended = attended + compute_attention(q, keys, values, config.heads)
        x = x + self.out_proj(attended)
        if kept_count := config.pruned_patch_counts.get(self.layer):
            x = prune_tokens(x, q, k, config.heads, config.prefix_token_count, kept_count)
        return x + self.fc2(ACTIVATIONS[config.activation](self.fc1(rms_normalize(x, config.norm_epsilon))))


class Vit(nn.Module):
    """A stage is the layers up to the next early exit, or to the end."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        self.stage_layers = [
            range(*bounds) for bounds in itertools.pairwise([0, *config.exit_depths, config.depth])
        ]
        self.pixel_mean = nn.Buffer(torch.zeros(3 * config.patch**2))
        self.patch_embedding = nn.Linear(3 * config.patch**2, config.width, bias=False)
        # Includes the values of the prefix tokens, [CLS] and then the registers.
        self.position_embedding = nn.Buffer(torch.zeros(config.token_count, config.width))
        if config.pre_norm:
            self.pre_norm_proj = nn.Linear(config.width, config.width)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.depth))
        self.final_proj = nn.Linear(config.width, config.width)
        self.requires_grad_(False)
        self.generator = GENERATORS[config.recipe](config)

    def forward(self, image: Tensor) -> list[Tensor]:
        """[N, size, size, 3] in 0..255 → each exit's query [N, d], then the full-depth query [N, D]."""
        state, queries = self.embed(image), []
        for stage in range(len(self.stage_layers)):
            query, *state = self.run_stage(stage, *state)
            queries.append(query)
        return queries

    def embed(self, image: Tensor) -> list[Tensor]:
        """Return the first stage's state: the tokens [N, T, d] and the sum of the pooled tokens [N, d]."""
        config, grid = self.config, self.config.size // self.config.patch
        patches = image.reshape(-1, grid, config.patch, grid, config.patch * 3).transpose(2, 3)
        patches = patches.reshape(-1, grid**2, 3 * config.patch**2).float() - self.pixel_mean
        x = (
            F.pad(self.patch_embedding(patches), (0, 0, config.prefix_token_count, 0))
            + self.position_embedding
        )
        if config.pre_norm:
            x = self.pre_norm_proj(rms_normalize(x, config.norm_epsilon)).float()
        return [x, self.pool_patch_tokens(x) if 0 in config.pooled_depths else x[:, 0] * 0]

    def run_stage(self, stage: int, x: Tensor, pooled: Tensor) -> list[Tensor]:
        """Return the stage's query, followed by the next stage's state if there is one."""
        for layer in self.stage_layers[stage]:
            x = self.blocks[layer](x, self.generator)
            if layer + 1 in self.config.pooled_depths:
                pooled = pooled + self.pool_patch_tokens(x)
        if stage < len(self.stage_layers) - 1:
            return [_l2_normalize(pooled), x, pooled]
        cls_token = self.final_proj(rms_normalize(x[:, 0], self.config.norm_epsilon)).float()
        if not self.config.traits.pools_patch_tokens:
            return [cls_token]
        return [torch.cat([_l2_normalize(cls_token), _l2_normalize(pooled)], dim=-1)]

    def pool_patch_tokens(self, x: Tensor) -> Tensor:
        return rms_normalize(x, self.config.norm_epsilon)[:, self.config.prefix_token_count :].mean(1).float()


def _l2_normalize(x: Tensor) -> Tensor:
    return x / x.norm(dim=-1, keepdim=True).clamp(min=1e-12)
