"""One version of a stack, loaded into memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from dap_serve.decision.label_index import LabelIndex
from dap_serve.decision.router_state import RouterState
from dap_serve.formats.base import Base
from dap_serve.formats.checkpoint import Head
from dap_serve.formats.manifest import create_missing_task_error
from dap_serve.formats.record import require_name
from dap_serve.images import read_pixels
from dap_serve.stack.stack import Stack


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: int
    base: Base
    label_index: LabelIndex
    router: RouterState

    @classmethod
    def from_stack(cls, stack: Stack, version: int) -> Self:
        """Read every tensor that a prediction could need. `version` must have at least one task."""
        state = stack.get_state(version)
        label_index = stack.get_label_index(state)
        for task in label_index.tasks:
            _ = task.head, task.adapted_head, task.checkpoint.generator
        return cls(version, stack.base, label_index, stack.router_cache.get(state))

    @cached_property
    def has_zoom_view(self) -> np.ndarray:
        """[T], whether each task's statistics include zoom views."""
        return np.array([task.checkpoint.info.view_count > 1 for task in self.label_index.tasks])

    @cached_property
    def generator_thresholds(self) -> np.ndarray:
        """[T], with -1 for a task without a generator."""
        thresholds = (task.checkpoint.info.generator_threshold for task in self.label_index.tasks)
        return np.array([-1 if threshold is None else threshold for threshold in thresholds], np.float32)

    @cached_property
    def shared_head(self) -> Head | None:
        """The adapted heads of all tasks as one, for a recipe that shares its head."""
        if not self.base.architecture.traits.shares_head:
            return None
        return concatenate_heads([task.adapted_head or task.head for task in self.label_index.tasks])

    @cached_property
    def read_pixels(self) -> Callable[..., np.ndarray]:
        """A picklable `dap_serve.images.read_pixels(source, name=)` with the base's size and pixel range."""
        config = self.base.architecture
        return partial(read_pixels, size=config.size, pixel_range=config.pixel_range)

    def select_task(self, name: str) -> Snapshot:
        """Return this version restricted to one task, with probabilities that no other task affects.

        So the head alone gives them, at full depth: prototypes and exits depend on the pooled covariance.
        """
        index, router, name = self.label_index, self.router, require_name(name)
        if name not in index.task_names:
            raise create_missing_task_error(name, index.task_names)
        task_index = index.task_names.index(name)
        directions = router.prototypes.directions[index.get_entries(task_index)]
        router = replace(
            router,
            prototypes=replace(router.prototypes, directions=directions),
            # One entry takes all the probability, so that the task's total is exactly 1.
            log_priors=np.where(np.arange(len(directions)) == 0, 0, -np.inf).astype(np.float32),
            unknown_thresholds=router.unknown_thresholds[[task_index]],
            head_weights=np.ones(1, np.float32),
            exits=[],
        )
        return Snapshot(self.version, self.base, LabelIndex([index.tasks[task_index]]), router)


def concatenate_heads(heads: list[Head]) -> Head:
    return Head(
        np.concatenate([head.weight for head in heads]), np.concatenate([head.bias for head in heads])
    )
