"""Continual learners that train by gradient descent, each written from its paper's description."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH_SIZE = 16


class FineTuning(nn.Module):
    """Trains every weight on each task in turn. Given one task with all labels, it is joint training."""

    learning_rate = 1e-4

    def __init__(self, vit: nn.Module, label_count: int, task_count: int) -> None:
        super().__init__()
        self.vit, self.head = copy.deepcopy(vit), nn.Linear(vit.embed_dim, label_count)
        self.task_index, self.label_start, self.label_stop = 0, 0, 0  # the current task and its labels

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.vit(images))

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.compute_task_loss(self(images), labels)

    def compute_task_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy over the current task's labels only, so that old labels' logits get no gradient."""
        return F.cross_entropy(logits[:, self.label_start : self.label_stop], labels - self.label_start)

    def train_task(self, images: Tensor, labels: Tensor, epochs: int) -> None:
        self.label_start, self.label_stop = int(labels.min()), int(labels.max()) + 1
        parameters = [parameter for parameter in self.train().parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(parameters, self.learning_rate)
        for _ in range(epochs):
            for rows in torch.randperm(len(labels)).split(BATCH_SIZE):
                with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
                    loss = self.compute_loss(images[rows], labels[rows])
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, 1)
                optimizer.step()
                optimizer.zero_grad()
        self.task_index += 1

    @torch.no_grad()
    def compute_accuracy(self, images: Tensor, labels: Tensor) -> float:
        """All labels that are trained so far compete."""
        return (self.eval()(images)[:, : self.label_stop].argmax(1) == labels).float().mean().item()


class Ewc(FineTuning):
    """Kirkpatrick et al. 2017: penalizes weight changes by their Fisher information, summed over tasks."""

    penalty_weight, fisher_sample_count = 1000, 32
    fisher: tuple[Tensor, ...] = ()
    old_parameters: tuple[Tensor, ...] = ()

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        terms = zip(self.fisher, self.old_parameters, self.parameters(), strict=False)
        penalty = sum((fisher * (new - old) ** 2).sum() for fisher, old, new in terms)
        return super().compute_loss(images, labels) + self.penalty_weight / 2 * penalty

    def train_task(self, images: Tensor, labels: Tensor, epochs: int) -> None:
        super().train_task(images, labels, epochs)
        self.fisher = self.fisher or tuple(map(torch.zeros_like, self.parameters()))
        for row in torch.randperm(len(labels))[: self.fisher_sample_count]:
            distribution = torch.distributions.Categorical(
                logits=self(images[row, None])[:, : self.label_stop]
            )
            gradients = torch.autograd.grad(
                distribution.log_prob(distribution.sample()), [*self.parameters()]
            )
            for total, gradient in zip(self.fisher, gradients, strict=True):
                total += gradient**2 / self.fisher_sample_count
        self.old_parameters = tuple(parameter.detach().clone() for parameter in self.parameters())


class Lwf(FineTuning):
    """Li and Hoiem 2017: distils the previous model's outputs for old labels on the new images."""

    temperature = 2

    def train_task(self, images: Tensor, labels: Tensor, epochs: int) -> None:
        self.teacher = copy.deepcopy(nn.Sequential(self.vit, self.head)).requires_grad_(False)
        super().train_task(images, labels, epochs)

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self(images)
        loss = self.compute_task_loss(logits, labels)
        if not self.label_start:
            return loss
        student, teacher = (
            outputs[:, : self.label_start] / self.temperature for outputs in (logits, self.teacher(images))
        )
        return loss + F.cross_entropy(student, teacher.softmax(1))


class L2p(FineTuning):
    """Wang et al. 2022: each image takes the 5 of 10 prompts whose keys are nearest to its query."""

    learning_rate = 5e-3

    def __init__(self, vit: nn.Module, label_count: int, task_count: int) -> None:
        super().__init__(vit, label_count, task_count)
        self.vit.requires_grad_(False)
        self.keys, self.prompts = (
            _create_parameter(10, vit.embed_dim),
            _create_parameter(10, 5, vit.embed_dim),
        )

    def compute_cosines(self, images: Tensor) -> Tensor:
        return F.normalize(self.vit(images)) @ F.normalize(self.keys).T

    def forward(self, images: Tensor) -> Tensor:
        self.selected_cosines, indices = self.compute_cosines(images).topk(5)
        prompts = self.prompts[indices].flatten(1, 2)
        tokens = torch.cat([prompts, self.vit._pos_embed(self.vit.patch_embed(images))], 1)
        return self.head(self.vit.norm(self.vit.blocks(tokens))[:, : prompts.shape[1]].mean(1))

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return super().compute_loss(images, labels) - 0.5 * self.selected_cosines.mean()


class DualPrompt(L2p):
    """Wang et al. 2022: shared prefixes in layers 1 and 2, and the nearest task's in layers 3 to 5."""

    def __init__(self, vit: nn.Module, label_count: int, task_count: int) -> None:
        super().__init__(vit, label_count, task_count)
        self.keys = _create_parameter(task_count, vit.embed_dim)
        self.shared_prompts = _create_parameter(2, 2, 5, vit.embed_dim)  # [layers, key and value, tokens, d]
        self.prompts = _create_parameter(task_count, 3, 2, 20, vit.embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        cosines = self.compute_cosines(images)
        if self.training:
            tasks = torch.full((len(images),), self.task_index)
        else:
            tasks = cosines[:, : self.task_index].argmax(1)
        self.selected_cosines = cosines.gather(1, tasks[:, None])
        prefixes = [
            *self.shared_prompts.expand(len(images), -1, -1, -1, -1).unbind(1),
            *self.prompts[tasks].unbind(1),
        ]
        x = self.vit._pos_embed(self.vit.patch_embed(images))
        for block, prefix in zip(self.vit.blocks, prefixes, strict=False):
            q, k, v = block.attn.qkv(block.norm1(x)).chunk(3, -1)
            inputs = q, torch.cat([prefix[:, 0], k], 1), torch.cat([prefix[:, 1], v], 1)
            heads = (
                tensor.to(q.dtype).unflatten(-1, (block.attn.num_heads, -1)).transpose(1, 2)
                for tensor in inputs
            )
            x = x + block.attn.proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
            x = x + block.mlp(block.norm2(x))
        return self.head(self.vit.norm(self.vit.blocks[len(prefixes) :](x))[:, 0])


def _create_parameter(*shape: int) -> nn.Parameter:
    """Uniform in [-1, 1]."""
    return nn.Parameter(2 * torch.rand(shape) - 1)
