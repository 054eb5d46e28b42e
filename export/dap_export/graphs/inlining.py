"""Calls one ONNX model from several places in another, with one copy of its weights."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnxscript import GraphBuilder, OpBuilder

type Values = Sequence[ir.Value]


class InlinedModel:
    """Moves the initializers of `model` to the root graph of `builder`, where subgraphs can read them."""

    def __init__(self, builder: GraphBuilder, name: str, model: ir.Model) -> None:
        graph, self.name = model.graph, name
        for initializer in list(graph.initializers.values()):
            del graph.initializers[initializer.name or ""]
            initializer.name = f"{name}/{initializer.name}"
            builder.root.graph.register_initializer(initializer)
        self.input_names = [value.name or "" for value in graph.inputs]
        self.function = ir.Function("dap", name, graph=graph, attributes=[])

    def __call__(self, op: OpBuilder, *inputs: ir.Value) -> Sequence[ir.Value]:
        outputs = op.call_inline(self.function, *inputs)
        return [outputs] if isinstance(outputs, ir.Value) else outputs


def add_constant(op: OpBuilder, values: np.ndarray) -> ir.Value:
    name = f"constant{len(op.builder.root.graph.initializers)}"
    return op.initializer(ir.tensor(values, name=name))


def build_if(
    op: OpBuilder, condition: ir.Value, build_branch: Callable[[OpBuilder], Values], defaults: Values
) -> Values:
    """Return the results of `build_branch`, which runs only under `condition`, or else `defaults`."""

    def build_subgraph(build: Callable[[OpBuilder], Values]) -> ir.Graph:
        outputs = [
            ir.Value(name=f"{value.name}/branch", type=value.type, shape=value.shape) for value in defaults
        ]
        return op.builder.subgraph(lambda op: [op.Identity(value) for value in build(op)], [], outputs)

    branches = {
        "then_branch": build_subgraph(build_branch),
        "else_branch": build_subgraph(lambda op: defaults),
    }
    results = op.If(condition, **branches, _outputs=len(defaults))
    results = [results] if isinstance(results, ir.Value) else results
    for result, default in zip(results, defaults, strict=True):
        result.type, result.shape = default.type, default.shape
    return results
