"""Traces torch modules to ONNX graphs."""

import logging
import warnings
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn
from torch.func import functional_call

from dap_serve.formats.stored_names import (
    GENERATOR_TENSORS,
    GRAPH_IMAGE,
    GRAPH_QUERY,
    GRAPH_STATE_INPUTS,
    GRAPH_STATE_OUTPUTS,
)
from dap_serve.model.vit import Vit

OPSET = 23  # the first with Attention and RMSNormalization


def trace_module(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, dict[int, str]] | None = None,
) -> ir.Model:
    """Trace `module` on the example `inputs`. `dynamic_axes` names the axes of each input that can vary."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecations inside torch
        program = torch.onnx.export(
            _VariadicModule(module).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=(tuple(dynamic_axes.get(name, {}) for name in inputs),) if dynamic_axes else None,
            opset_version=OPSET,
            optimize=False,  # it would transpose and rename the weights, which quantization finds by name
            verbose=False,
        )
    assert program is not None
    optimizer.fold_constants(
        program.model, should_fold=lambda node: False if node.op_type == "Transpose" else None
    )
    cleanup = ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.ClearMetadataAndDocStringPass(),  # it holds stack traces with local paths
    )
    return cleanup(program.model).model


def trace_stage(vit: Vit, stage: int) -> ir.Model:
    """Trace one stage, with the generator's parameters as inputs and a dynamic batch size."""
    config, batch_size = vit.config, 2  # a size of 1 would become a constant
    state = {GRAPH_IMAGE: torch.zeros(batch_size, config.size, config.size, 3, dtype=torch.uint8)}
    if stage:
        tokens, pooled = vit.embed(state[GRAPH_IMAGE])
        for layer, count in config.pruned_patch_counts.items():
            if layer < vit.stage_layers[stage].start:
                tokens = tokens[:, : config.prefix_token_count + count].contiguous()
        state = dict(zip(GRAPH_STATE_INPUTS, (tokens, pooled), strict=True))
    generator = {
        GENERATOR_TENSORS[name]: values.detach() for name, values in vit.generator.named_parameters()
    }
    output_names = [GRAPH_QUERY, *(GRAPH_STATE_OUTPUTS if stage < len(config.exit_depths) else ())]
    module = _GeneratorAsInputs(_Stage(vit, stage), len(state))
    return trace_module(module, state | generator, output_names, {name: {0: "N"} for name in state})


class _VariadicModule(nn.Module):
    """Gives every module the same signature, and so the same structure of `dynamic_shapes`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> object:
        return self.module(*inputs)


class _Stage(nn.Module):
    def __init__(self, vit: Vit, stage: int) -> None:
        super().__init__()
        self.vit, self.stage = vit, stage

    def forward(self, *state: Tensor) -> list[Tensor]:
        return self.vit.run_stage(self.stage, *(state if self.stage else self.vit.embed(*state)))


class _GeneratorAsInputs(nn.Module):
    def __init__(self, stage: _Stage, state_count: int) -> None:
        super().__init__()
        self.stage, self.state_count = stage, state_count
        self.names = [f"vit.generator.{name}" for name, _ in stage.vit.generator.named_parameters()]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        parameters = dict(zip(self.names, inputs[self.state_count :], strict=True))
        return functional_call(self.stage, parameters, inputs[: self.state_count])
