"""Token pruning: later layers keep only the patch tokens that [CLS] attends to most."""

import torch
from torch import Tensor

FADE_WIDTH = 0.05  # of the scores, relative to the best dropped token's


def prune_tokens(x: Tensor, q: Tensor, k: Tensor, heads: int, prefix_count: int, kept_count: int) -> Tensor:
    """Return the prefix tokens of `x` [N, T, d] and `kept_count` patch tokens, in order of their score.

    A token's score is the attention of [CLS] to it, from the layer's `q` and `k` [N, T, d]. A kept token
    fades into the mean token as its score nears the best dropped one's. So the result is continuous, and does
    not jump when a rounding error swaps the two.
    """
    patches, count = x[:, prefix_count:], x.shape[1] - prefix_count
    products = (k * (q[:, :1] * (heads / x.shape[2]) ** 0.5)).detach()
    scores = products.unflatten(2, (heads, -1)).sum(3).transpose(1, 2).softmax(2).sum(1)[:, prefix_count:]
    scores, indices = scores.topk(kept_count + 1)
    threshold = scores[:, -1:]
    # In fp16, the scores of unattended tokens can be zero.
    weights = ((scores[:, :-1] - threshold) / (FADE_WIDTH * threshold + 1e-4)).clamp(max=1)[..., None]
    is_selected = indices[:, :-1, None] == torch.arange(count, device=x.device)  # [N, kept_count, count]
    selection = weights * is_selected.to(weights.dtype) + (1 - weights) / count
    return torch.cat([x[:, :prefix_count], selection @ patches], dim=1)
