"""`dap_serve.inference.cascade` for one image, as ONNX control flow. The parity check compares the two."""

from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnxscript import GraphBuilder, OpBuilder

from dap_export.graphs.inlining import InlinedModel, Values, add_constant, build_if
from dap_export.graphs.tracing import trace_module
from dap_serve.decision.rule import ZOOM_CONFIDENCE_THRESHOLD
from dap_serve.formats.base import Precision
from dap_serve.inference.snapshot import Snapshot, concatenate_heads
from dap_serve.model.decision import HeadMixer, LabelScorer, TaskMatcher
from dap_serve.model.resampling import ZoomView

type Generator = dict[str, ir.Value]


class CascadeGraph:
    """Adds its weights to the root graph of `builder` once, however many passes use them."""

    def __init__(self, builder: GraphBuilder, snapshot: Snapshot, precision: Precision) -> None:
        self.builder, self.snapshot = builder, snapshot
        index, router, config = snapshot.label_index, snapshot.router, snapshot.base.architecture
        self.stages = [
            InlinedModel(builder, f"stage{stage}", ir.from_proto(onnx.load_from_string(graph)))
            for stage, graph in enumerate(snapshot.base.read_graphs(precision))
        ]
        self.base_generator = {
            name: add_constant(builder.op, v) for name, v in snapshot.base.generator.items()
        }
        query, probabilities = torch.zeros(1, config.query_width), torch.zeros(len(index.entry_tasks))
        self.head_inputs = query, probabilities, torch.zeros(1, dtype=torch.int64)
        matcher = TaskMatcher(router.prototypes, router.logit_scale, router.log_priors, index)
        self.match = self.trace("match", matcher, query)
        heads = concatenate_heads([task.head for task in index.tasks])
        self.mix_head = self.trace(
            "head", HeadMixer(heads, router.head_weights, False, index), *self.head_inputs
        )
        self.score_labels = self.trace("labels", LabelScorer(index), probabilities)

    def build(self, op: OpBuilder, image: ir.Value) -> Values:
        """uint8 [1, size, size, 3] → label probabilities [C], the predicted task [1] and `unknown` [1]."""
        entry_probabilities, is_unknown = self.build_first_pass(op, image, 0, [image])
        probabilities, task, _ = self.score_labels(op, entry_probabilities)
        return probabilities, task, is_unknown

    def build_first_pass(self, op: OpBuilder, image: ir.Value, stage: int, state: Values) -> Values:
        """Run from `stage` on, and return the entry probabilities and `unknown`."""
        query, *state = self.call_stage(op, stage, state, self.base_generator)
        if not state:
            return self.build_full_depth_decision(op, image, query)
        router, config = self.snapshot.router, self.snapshot.base.architecture
        build_rest = partial(self.build_first_pass, image=image, stage=stage + 1, state=state)
        early_exit = next((candidate for candidate in router.exits if candidate.stage == stage), None)
        if early_exit is None:
            return build_rest(op)
        matcher = TaskMatcher(
            early_exit.prototypes, early_exit.logit_scale, router.log_priors, self.snapshot.label_index
        )
        probabilities, task, cosine, _ = self.trace(f"exit{stage}", matcher, torch.zeros(1, config.width))(
            op, query
        )
        is_confident = op.GreaterOrEqual(self.score_labels(op, probabilities)[2], early_exit.min_confidence)
        exits = op.And(is_confident, op.GreaterOrEqual(cosine, _look_up(op, early_exit.min_cosines, task)))
        return build_if(op, op.Not(exits), build_rest, [probabilities, op.Not(exits)])

    def build_full_depth_decision(self, op: OpBuilder, image: ir.Value, query: ir.Value) -> Values:
        snapshot = self.snapshot
        probabilities, task, _, score = self.match(op, query)
        is_unknown = op.Less(score, _look_up(op, snapshot.router.unknown_thresholds, task))
        decision: Values = [task, *self.mix_head(op, query, probabilities, task)]
        if snapshot.has_zoom_view.any():
            is_uncertain = op.Less(self.score_labels(op, decision[1])[2], ZOOM_CONFIDENCE_THRESHOLD)
            needs_pass = op.And(is_uncertain, _look_up(op, snapshot.has_zoom_view, task))
            decision = build_if(
                op, needs_pass, partial(self.build_zoom_pass, image, query, decision), decision
            )
        task, probabilities, head_confidence = decision
        if (snapshot.generator_thresholds >= 0).any():
            needs_pass = op.LessOrEqual(head_confidence, _look_up(op, snapshot.generator_thresholds, task))
            build_pass = partial(self.build_adapted_pass, image, probabilities, task)
            (probabilities,) = build_if(op, needs_pass, build_pass, [probabilities])
        return probabilities, is_unknown

    def build_zoom_pass(self, image: ir.Value, query: ir.Value, decision: Values, op: OpBuilder) -> Values:
        size = self.snapshot.base.architecture.size
        (view,) = self.trace("zoom", ZoomView(size), torch.zeros(1, size, size, 3, dtype=torch.uint8))(
            op, image
        )
        query = op.Mean(query, self.build_query(op, view, self.base_generator))
        probabilities, task, *_ = self.match(op, query)
        has_zoom_view = _look_up(op, self.snapshot.has_zoom_view, task)
        return build_if(
            op, has_zoom_view, lambda op: [task, *self.mix_head(op, query, probabilities, task)], decision
        )

    def build_adapted_pass(
        self, image: ir.Value, probabilities: ir.Value, task_index: ir.Value, op: OpBuilder
    ) -> Values:
        index = self.snapshot.label_index
        generators = [task.checkpoint.generator for task in index.tasks]
        position = op.Squeeze(
            _look_up(op, np.cumsum([bool(tensors) for tensors in generators]) - 1, task_index)
        )
        generator = {
            name: _look_up(op, np.stack([tensors[name] for tensors in generators if tensors]), position)
            for name in self.base_generator
        }
        heads = concatenate_heads([task.adapted_head or task.head for task in index.tasks])
        weights = np.array([task.checkpoint.info.generator_weight for task in index.tasks], np.float32)
        mixer = HeadMixer(heads, weights, bool(self.snapshot.shared_head), index)
        query = self.build_query(op, image, generator)
        return self.trace("adapted_head", mixer, *self.head_inputs)(op, query, probabilities, task_index)[:1]

    def build_query(self, op: OpBuilder, image: ir.Value, generator: Generator) -> ir.Value:
        state = [image]
        for stage in range(len(self.stages)):
            query, *state = self.call_stage(op, stage, state, generator)
        return query

    def call_stage(self, op: OpBuilder, stage: int, state: Values, generator: Generator) -> Values:
        names = self.stages[stage].input_names[len(state) :]
        return self.stages[stage](op, *state, *(generator[name] for name in names))

    def trace(self, name: str, module: torch.nn.Module, *inputs: torch.Tensor) -> InlinedModel:
        model = trace_module(module, {f"input{i}": tensor for i, tensor in enumerate(inputs)}, [])
        return InlinedModel(self.builder, name, model)


def _look_up(op: OpBuilder, table: np.ndarray, index: ir.Value) -> ir.Value:
    return op.Gather(add_constant(op, table), index)
