"""Assembles the exported model: a loop that resizes and classifies each image by itself."""

import json
from importlib.metadata import version

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import GraphBuilder, OpBuilder

from dap_export.graphs.cascade import CascadeGraph
from dap_export.graphs.inlining import Values
from dap_export.graphs.resize import ResizeGraph
from dap_export.graphs.tracing import OPSET
from dap_export.quantization.int8 import CONTRIB_DOMAIN
from dap_serve.errors import TooLargeError
from dap_serve.formats.base import Precision
from dap_serve.inference.snapshot import Snapshot

MAX_WEIGHT_BYTES = 2**31 - 2**24  # the limit of a protobuf message, less 16 MB for the nodes
IR_VERSION = 11


def assemble_model(snapshot: Snapshot, precision: Precision) -> ir.Model:
    """Return the model that docs/export.md describes under "An exported file"."""
    index, size = snapshot.label_index, snapshot.base.architecture.size
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, CONTRIB_DOMAIN: 1}, name="dap")
    builder = GraphBuilder(graph)
    images = builder.input("image", ir.DataType.UINT8, ["N", "height", "width", 3])
    resize, cascade = ResizeGraph(builder, size), CascadeGraph(builder, snapshot, precision)

    def build_iteration(op: OpBuilder, position: ir.Value, condition: ir.Value) -> Values:
        image = resize.build(op, op.Gather(images, op.Unsqueeze(position, [0])))
        probabilities, task, is_unknown = cascade.build(op, image)
        return op.Identity(condition), probabilities, op.Squeeze(task), op.Squeeze(is_unknown)

    outputs = {
        "probabilities": (ir.DataType.FLOAT, [len(index.label_names)]),
        "task": (ir.DataType.INT64, []),
        "unknown": (ir.DataType.BOOL, []),
    }
    body = builder.subgraph(
        build_iteration,
        [ir.val("position", ir.DataType.INT64, []), ir.val("condition", ir.DataType.BOOL, [])],
        [
            ir.val("next_condition", ir.DataType.BOOL, []),
            *(ir.val(f"{name}_row", *specification) for name, specification in outputs.items()),
        ],
    )
    image_count = builder.op.Squeeze(builder.op.Shape(images, end=1))
    results = builder.op.Loop(image_count, True, body=body, _outputs=len(outputs))
    for result, (name, (dtype, shape)) in zip(results, outputs.items(), strict=True):
        result.dtype, result.shape = dtype, ir.Shape(["N", *shape])
        builder.add_output(result, name)
    if (
        sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value)
        > MAX_WEIGHT_BYTES
    ):
        raise TooLargeError(
            "The tasks exceed an ONNX file's 2 GB. Use --precision int8, or export fewer with --only."
        )
    metadata = {
        "labels": json.dumps(index.label_names),
        "tasks": json.dumps(index.task_names),
        "size": str(size),
        "precision": precision,
        "base": snapshot.base.id,
    }
    model = ir.Model(
        graph,
        ir_version=IR_VERSION,
        producer_name="dap-serve",
        producer_version=version("dap-serve"),
        metadata_props=metadata,
    )
    cleanup = passes.RemoveUnusedNodesPass(), passes.ClearMetadataAndDocStringPass(), passes.NameFixPass()
    model = ir.passes.Sequential(*cleanup)(model).model
    # The pass keeps an initializer that only an `InlinedModel` refers to, and ONNX Runtime warns about it.
    used_values = {value for node in model.graph.all_nodes() for value in node.inputs}
    for name in [name for name, value in model.graph.initializers.items() if value not in used_values]:
        del model.graph.initializers[name]
    return model
