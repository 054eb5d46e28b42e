"""Pillow's resizing of one image, with its choice of pass order, as ONNX control flow."""

import onnx_ir as ir
import torch
from onnxscript import GraphBuilder, OpBuilder

from dap_export.graphs.inlining import InlinedModel, Values, build_if
from dap_export.graphs.tracing import trace_module
from dap_serve.model.resampling import BicubicResize

SWAPPED_AXES = [0, 2, 1, 3]


class ResizeGraph:
    def __init__(self, builder: GraphBuilder, size: int) -> None:
        example, axes = torch.zeros(1, 7, 9, 3, dtype=torch.uint8), {1: "height", 2: "width"}
        model = trace_module(BicubicResize(size), {"image": example}, ["resized"], {"image": axes})
        self.size, self.resize = size, InlinedModel(builder, "resize", model)

    def build(self, op: OpBuilder, image: ir.Value) -> ir.Value:
        """uint8 [1, H, W, 3] → [1, size, size, 3]."""
        excess_height, excess_width = (
            op.Sub(op.Shape(image, start=axis, end=axis + 1), [self.size]) for axis in (1, 2)
        )
        # The condition of `dap_serve.images.rendering`, for a size that is known only at run time.
        is_vertical_first = op.Greater(excess_height, op.Max(op.Mul(excess_width, [2]), [0]))
        # OpenVINO fails on the shorter form of this, with Abs.
        has_other_size = op.Not(op.And(op.Equal(excess_height, [0]), op.Equal(excess_width, [0])))

        def resize_vertical_first(op: OpBuilder) -> Values:
            (resized,) = self.resize(op, op.Transpose(image, perm=SWAPPED_AXES))
            return [op.Transpose(resized, perm=SWAPPED_AXES)]

        # The second branch runs only if the first did not.
        (result,) = build_if(op, is_vertical_first, resize_vertical_first, [image])
        needs_resize = op.And(has_other_size, op.Not(is_vertical_first))
        (result,) = build_if(op, needs_resize, lambda op: self.resize(op, image), [result])
        return op.Reshape(result, [1, self.size, self.size, 3])
