"""`dap_serve.decision.rule` for one image, as torch modules that an exported file traces."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dap_serve.decision.label_index import LabelIndex
from dap_serve.decision.rule import DISTANCE_WEIGHT, MIN_DISTANCE, Prototypes
from dap_serve.formats.checkpoint import Head


class TaskMatcher(nn.Module):
    def __init__(
        self, prototypes: Prototypes, logit_scale: float, log_priors: np.ndarray, index: LabelIndex
    ) -> None:
        super().__init__()
        self.logit_scale, self.task_count = logit_scale, len(index.tasks)
        self.centre, self.whitener = _create_buffer(prototypes.centre), _create_buffer(prototypes.whitener)
        self.directions, self.log_priors = _create_buffer(prototypes.directions), _create_buffer(log_priors)
        self.entry_tasks = _create_buffer(index.entry_tasks)

    def forward(self, query: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[1, D] → entry probabilities [E], then the task, its best cosine and its score, each [1]."""
        whitened = (query - self.centre) @ self.whitener
        norm = whitened.norm(dim=1).clamp(min=1e-12)
        cosines = F.linear(whitened / norm, self.directions)[0]
        probabilities = (self.logit_scale * cosines + self.log_priors).softmax(0)
        task = (
            torch.zeros(self.task_count)
            .scatter_add(0, self.entry_tasks, probabilities)
            .argmax(0, keepdim=True)
        )
        best = torch.where(self.entry_tasks == task, cosines, -1.0).amax(0, keepdim=True)
        distance = norm * (1 - best**2).clamp(min=0).sqrt()
        return probabilities, task, best, best - DISTANCE_WEIGHT * distance.clamp(min=MIN_DISTANCE).log()


class HeadMixer(nn.Module):
    """`heads` has a row for each entry. Only the matched task's rows apply, unless the head `is_shared`."""

    def __init__(self, heads: Head, head_weights: np.ndarray, is_shared: bool, index: LabelIndex) -> None:
        super().__init__()
        self.weight, self.bias = _create_buffer(heads.weight), _create_buffer(heads.bias)
        self.head_weights, self.entry_tasks = _create_buffer(head_weights), _create_buffer(index.entry_tasks)
        self.is_shared = is_shared

    def forward(self, query: Tensor, probabilities: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """[1, D], [E] and [1] → entry probabilities [E] and the head's confidence [1]."""
        mask = self.entry_tasks >= 0 if self.is_shared else self.entry_tasks == task
        head = torch.where(mask, F.linear(query, self.weight, self.bias)[0], -1e30).softmax(0)
        total, weight = torch.where(mask, probabilities, 0.0).sum(0, keepdim=True), self.head_weights[task]
        mixed = weight * total * head + (1 - weight) * probabilities
        return torch.where(mask, mixed, probabilities), head.amax(0, keepdim=True)


class LabelScorer(nn.Module):
    def __init__(self, index: LabelIndex) -> None:
        super().__init__()
        self.label_count = len(index.label_names)
        self.entry_labels, self.entry_tasks = (
            _create_buffer(index.entry_labels),
            _create_buffer(index.entry_tasks),
        )

    def forward(self, entry_probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[E] → label probabilities [C], the predicted task [1] and the confidence [1]."""
        totals = (
            torch.zeros(self.label_count).scatter_add(0, self.entry_labels, entry_probabilities).clamp(max=1)
        )
        entry = torch.where(self.entry_labels == totals.argmax(0), entry_probabilities, -1.0).argmax(
            0, keepdim=True
        )
        return totals, self.entry_tasks[entry], totals.amax(0, keepdim=True)


def _create_buffer(values: np.ndarray) -> Tensor:
    return nn.Buffer(torch.tensor(values))
