"""Converts a stage graph to fp16, for GPUs."""

import warnings

import onnx

from dap_serve.engines.onnx_runtime import import_onnxruntime

FP32_OPERATORS = ["ReduceL2", "Clip", "Div"]  # they normalize the query, whose squared norm could overflow


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a converted copy, whose inputs and outputs remain fp32."""
    import_onnxruntime()  # disables telemetry before the import below
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one for each weight that rounds to zero
        return convert_float_to_float16(model, keep_io_types=True, op_block_list=FP32_OPERATORS)
