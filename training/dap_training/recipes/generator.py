"""Trains the default recipe's generator, with the backbone frozen."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dap_serve.formats.base import Tensors
from dap_serve.model.vit import Vit
from dap_training.cache import compute_fingerprint
from dap_training.data.dataset import Dataset
from dap_training.data.encoder import Encoder
from dap_training.recipes.trainer import Schedule, Trainer

BATCH_SIZE = 16
MICRO_BATCH_SIZE = 8
EPOCH_COUNT = 4  # a task generator overfits in a longer run; see docs/accuracy.md
MAX_EPOCH_COUNT = 30  # when --max-minutes sets the budget
WARM_UP_FRACTION = 0.1
MIN_CROP_AREA = 0.6
LOGIT_SCALE, COSINE_MARGIN = 16, 0.2
HEAD_WEIGHT_RMS = 0.15  # the cosines ignore it, but it sets the relative size of Adam's steps


class CosineMarginLoss(nn.Module):
    """Σ cross-entropy(s · (cos(query - centre, w) - m · [is the label])), with one w for each label.

    Task matching compares cosines too. Each w starts at its label's mean among `queries` [n, D].
    """

    def __init__(self, queries: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.centre = nn.Buffer(queries.mean(0))
        directions = F.normalize(F.one_hot(labels).float().T @ (queries - self.centre))
        self.weight = nn.Parameter(HEAD_WEIGHT_RMS * len(self.centre) ** 0.5 * directions)

    def forward(self, queries: Tensor, labels: Tensor) -> Tensor:
        cosines = F.linear(F.normalize(queries - self.centre), F.normalize(self.weight))
        margins = COSINE_MARGIN * F.one_hot(labels, len(self.weight))
        return F.cross_entropy(LOGIT_SCALE * (cosines - margins), labels, reduction="sum")


def train_generator(
    vit: Vit,
    dataset: Dataset,
    encoder: Encoder,
    trainer: Trainer,
    sample: tuple[np.ndarray, np.ndarray],
    *,
    stage: str,
    step_limits: dict[str, int],
    compute_peak_learning_rate: Callable[[int], float],
    augments: bool,
    rotates: bool = False,
) -> Tensors:
    """Continue training the generator of `vit` on the training images, and return its tensors.

    `sample` is the queries [n, D] and labels [n] of some training images of every label. `step_limits` are by
    device type, and that of "cpu" is the default. `compute_peak_learning_rate` maps the step count to the
    learning rate after the warm-up. `augments` enables random crops and flips, and `rotates` random rotations
    by multiples of 90°.
    """
    rows = np.flatnonzero(~dataset.is_validation)
    step_limit = step_limits.get(trainer.device.type, step_limits["cpu"])
    schedule = Schedule(
        rows,
        BATCH_SIZE,
        MICRO_BATCH_SIZE,
        step_count=min(math.ceil(EPOCH_COUNT * len(rows) / BATCH_SIZE), step_limit),
        max_step_count=math.ceil(MAX_EPOCH_COUNT * len(rows) / BATCH_SIZE),
        compute_learning_rate=lambda step, count: (
            compute_peak_learning_rate(count) * min((step + 1) / (WARM_UP_FRACTION * count), 1 - step / count)
        ),
    )
    run_id = compute_fingerprint(
        dataset.id, sample[0][0], f"{augments} {rotates}", *vit.generator.get_tensors().values()
    )
    vit, load_images = trainer.copy_to_device(vit), trainer.create_image_loader(dataset, encoder)
    labels = torch.tensor(dataset.labels, device=trainer.device)
    criterion = CosineMarginLoss(*map(torch.tensor, sample)).to(trainer.device)

    def compute_loss(rows: list[int]) -> Tensor:
        images = rotate_images(load_images(rows)) if rotates else load_images(rows)
        images = augment_images(images) if augments else images
        with trainer.autocast():
            queries = vit(images)[-1]
        return criterion(queries, labels[rows])

    optimizer = torch.optim.Adam([*vit.generator.parameters(), *criterion.parameters()], betas=(0.9, 0.99))
    trainer.run(stage, run_id, optimizer, schedule, compute_loss)
    return vit.generator.get_tensors()


def rotate_images(images: Tensor) -> Tensor:
    """Rotate each of `images` [N, size, size, 3] by a random multiple of 90°."""
    return torch.stack(list(map(torch.rot90, images, torch.randint(4, [len(images)]).tolist(), strict=True)))


def augment_images(images: Tensor) -> Tensor:
    """Apply a random resized crop and horizontal flip to each of `images` [N, size, size, 3]."""
    area, aspect, x, y, flip = torch.rand(5, len(images))
    sides = (MIN_CROP_AREA + (1 - MIN_CROP_AREA) * area).sqrt()
    width, height = ((sides * (4 / 3) ** (sign * (aspect - 0.5))).clamp(max=1) for sign in (1, -1))
    zeros = torch.zeros(len(images))
    rows = [
        width * (flip - 0.5).sign(),
        zeros,
        (2 * x - 1) * (1 - width),
        zeros,
        height,
        (2 * y - 1) * (1 - height),
    ]
    planes = images.permute(0, 3, 1, 2).float()
    grid = F.affine_grid(
        torch.stack(rows, 1).view(-1, 2, 3).to(images.device), list(planes.shape), align_corners=False
    )
    return (
        F.grid_sample(planes, grid, "bicubic", "border", align_corners=False)
        .clamp(0, 255)
        .permute(0, 2, 3, 1)
    )
