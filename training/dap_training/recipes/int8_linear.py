"""A frozen linear layer that multiplies in int8 on an x86 CPU, in the forward and the backward pass.

A frozen layer needs only its input's gradient, which is a second product with a constant matrix.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dap_export.quantization.weights import ROTATED_LAYER, quantize_weight, rotate_weight

MAX_INTEGER, ZERO_POINT = 127, 128
MIN_RANGE = 1e-30  # the gradient of a token that no query depends on is zero


def supports_int8() -> bool:
    """Whether oneDNN has vectorized int8 products for this CPU."""
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.backends.mkldnn.is_available()
    )


def quantize_block(block: nn.Module) -> nn.Module:
    """Return a copy of `block`, with an `Int8Linear` for each of its layers."""
    layers = {
        id(layer): Int8Linear(layer, name == ROTATED_LAYER)
        for name, layer in block.named_children()
        if isinstance(layer, nn.Linear)
    }
    return copy.deepcopy(block, layers)


class Int8Matrix:
    """Computes x @ `matrix` [in, out] with oneDNN. Each row of x has its own scale."""

    def __init__(self, matrix: Tensor, rotates_input: bool = False) -> None:
        self._rotation = None
        if rotates_input:
            self._rotation, matrix = map(torch.from_numpy, rotate_weight(matrix.numpy()))
        integers, self._scales = map(torch.from_numpy, quantize_weight(matrix.numpy()))
        self._packed = torch.ops.onednn.qlinear_prepack(integers.T.contiguous(), None)
        self._zero_points = torch.zeros(len(self._scales), dtype=torch.long)

    def multiply(self, x: Tensor) -> Tensor:
        """[..., in] → [..., out]."""
        if self._rotation is not None:
            x = (x.reshape(-1, len(self._rotation)) @ self._rotation).view(x.shape)
        ranges = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
        steps = ranges.clamp(min=MIN_RANGE) / MAX_INTEGER
        integers = torch.addcdiv(torch.tensor(ZERO_POINT + 0.5), x, steps).to(torch.uint8)  # `to` truncates
        product = torch.ops.onednn.qlinear_pointwise(
            integers.flatten(0, -2),
            x_scale=1.0,
            x_zero_point=ZERO_POINT,
            qw=self._packed,
            w_scale=self._scales,
            w_zero_point=self._zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return product.unflatten(0, x.shape[:-1]).mul_(steps)


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, rotates_input: bool) -> None:
        super().__init__()
        self.bias = linear.bias
        self.forward_matrix = Int8Matrix(linear.weight.T, rotates_input)
        self.backward_matrix = Int8Matrix(linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return _Int8LinearFunction.apply(x, self)


class _Int8LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: Int8Linear) -> Tensor:
        context.layer = layer
        return layer.forward_matrix.multiply(x).add_(layer.bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.layer.backward_matrix.multiply(*gradients), None
