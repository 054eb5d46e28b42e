"""Rewrites the linear layers of a stage graph's blocks in int8. It needs no calibration images."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.rewriter import pattern

from dap_export.quantization.weights import ROTATED_LAYER, quantize_weight, rotate_weight

CONTRIB_DOMAIN = "com.microsoft"


def quantize_to_int8(model: ir.Model, per_token: bool) -> None:
    """Rewrite `model` in place.

    With one activation scale per call, images in a batch would affect each other, so the batch size becomes
    1. With `per_token`, each token has its own scale, which allows batches and costs about 5% more.
    """
    pattern.RewriteRuleSet([_QuantizeLinear.rule(per_token=per_token)]).apply_to_model(model)
    model.opset_imports[CONTRIB_DOMAIN] = 1
    passes.RemoveUnusedNodesPass()(model)
    if not per_token:
        for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape([1 if str(size) == "N" else size for size in value.shape])


class _QuantizeLinear(pattern.RewriteRuleClassBase):
    def __init__(self, per_token: bool) -> None:
        super().__init__()
        self.per_token = per_token

    def pattern(self, op: Any, x: Any, weight: Any, bias: Any) -> Any:
        return op.Add(op.MatMul(x, op.Transpose(weight)), bias)

    def check(self, op: Any, *_: Any, **values: Any) -> Any:
        return ".blocks." in values["weight"].name

    def rewrite(self, op: Any, x: Any, weight: Any, bias: Any) -> Any:
        def add_constant(name: str, values: Any) -> ir.Value:
            return op.initializer(ir.tensor(np.asarray(values), name=f"{weight.name}.{name}"))

        matrix = weight.const_value.numpy().T  # [in, out]
        if weight.name.endswith(f"{ROTATED_LAYER}.weight"):
            rotation, matrix = rotate_weight(matrix)
            groups = op.Reshape(x, add_constant("group_shape", [-1, len(rotation)]))
            rotated = op.MatMul(groups, add_constant("rotation", rotation))
            x = op.Reshape(rotated, add_constant("shape", [-1, x.shape[1], len(matrix)]))
        integers, scales = map(add_constant, ("integers", "scales"), quantize_weight(matrix), strict=True)
        if not self.per_token:
            return op.DynamicQuantizeMatMul(x, integers, scales, None, bias, _domain=CONTRIB_DOMAIN)
        step, zero_point = (
            add_constant("step", np.float32(1 / 127)),
            add_constant("zero_point", np.uint8(128)),
        )
        ranges = op.Max(
            op.ReduceMax(op.Abs(x), add_constant("axes", [-1])), add_constant("min_range", np.float32(1e-12))
        )
        quantized = op.QuantizeLinear(op.Div(x, ranges), step, zero_point)
        product = op.MatMulIntegerToFloat(
            quantized, integers, step, scales, zero_point, _domain=CONTRIB_DOMAIN
        )
        return op.Add(op.Mul(product, ranges), bias)
