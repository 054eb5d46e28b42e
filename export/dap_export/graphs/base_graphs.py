"""Loads a base's model, and compiles it to the graphs that engines run."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
import safetensors.numpy
import torch

from dap_export.graphs.tracing import trace_stage
from dap_export.quantization.fp16 import convert_to_fp16
from dap_export.quantization.int8 import quantize_to_int8
from dap_serve.formats.base import Base, Precision
from dap_serve.formats.stored_names import FORMAT1_WEIGHT_PREFIX, FORMAT1_WEIGHTS
from dap_serve.model.conversion import convert_weights
from dap_serve.model.vit import Vit
from dap_serve.utils.progress import Progress, ignore_progress, track_progress


def compile_base(base: Base, progress: Progress = ignore_progress) -> None:
    """Rebuild and store the graphs of `base` from its weights. Its id and its tasks are unaffected."""
    base.write_graphs(compile_graphs(load_vit(base), progress))


def compile_graphs(vit: Vit, progress: Progress = ignore_progress) -> Iterator[dict[Precision, bytes]]:
    """Yield each stage's serialized graph in every precision. No generator's weights are in them."""
    stage_count = len(vit.stage_layers)
    for stage in track_progress(range(stage_count), progress, "Compiling graphs", stage_count):
        model = trace_stage(vit, stage)
        fp32 = ir.to_proto(model)
        quantize_to_int8(model, per_token=vit.config.is_memory_bound)
        yield {
            "fp32": fp32.SerializeToString(),
            "fp16": convert_to_fp16(fp32).SerializeToString(),
            "int8": ir.to_proto(model).SerializeToString(),
        }


def load_vit(base: Base) -> Vit:
    """Return the model of `base`, with the base generator."""
    if base.info.format == 1:
        return _load_format1_vit(base)
    return convert_weights(
        base.architecture, safetensors.numpy.load(base.read_file("weights")), base.generator
    )


def _load_format1_vit(base: Base) -> Vit:
    with torch.device("meta"):
        vit = Vit(base.architecture)
    initializers = {
        tensor.name: tensor for tensor in onnx.load_from_string(base.read_file("fp32")).graph.initializer
    }
    state = {
        f"generator.{name}": values for name, values in vit.generator.map_tensors(base.generator).items()
    }
    for name in vit.state_dict().keys() - state.keys():
        stored_name = FORMAT1_WEIGHT_PREFIX + ".".join(
            FORMAT1_WEIGHTS.get(part, part) for part in name.split(".")
        )
        state[name] = torch.tensor(onnx.numpy_helper.to_array(initializers[stored_name]))
    vit.load_state_dict(state, assign=True)
    return vit
