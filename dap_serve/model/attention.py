"""Multi-head attention on tokens whose heads are concatenated along the last axis."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """softmax(q kᵀ / √(d / heads) + bias) v for each head. [N, Q, d] and [N, K, d] → [N, Q, d]."""
    if torch.onnx.is_in_onnx_export():
        # One node that reads the heads in place. Tracing the code below would add four transposes.
        return torch.onnx.ops.attention(q, k, v, bias, q_num_heads=heads, kv_num_heads=heads)[0]
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2).to(q.dtype) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


def rms_normalize(x: Tensor, epsilon: float) -> Tensor:
    """Equals a layer norm without scale and shift on the residual stream, which is centred."""
    return F.rms_norm(x, x.shape[-1:], x.new_ones(x.shape[-1]), epsilon)  # the ones export as a constant
