"""A version as it would be with more checkpoints, built in memory without writing to the stack."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from dap_serve.decision.label_index import LabelIndex, Task
from dap_serve.decision.router import build_router, sum_scatters
from dap_serve.errors import CorruptDataError, InvalidInputError
from dap_serve.formats.base import Base
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.formats.manifest import StackState, TaskReference
from dap_serve.inference.snapshot import Snapshot
from dap_serve.stack.label_changes import format_labels, plan_replacement
from dap_serve.stack.validation import validate_checkpoint
from dap_serve.storage.store import compute_digest

type TaskLoader = Callable[[str, TaskReference], Task]

logger = logging.getLogger(__name__)


def create_candidate_snapshot(
    base: Base,
    version: int,
    state: StackState,
    load_task: TaskLoader,
    checkpoints: Sequence[Checkpoint],
    *,
    only: bool = False,
) -> Snapshot:
    """Return the snapshot that adding `checkpoints` to `state`, with replacement, would give.

    Args:
        version: The version that has `state`.
        load_task: Reads a task of `state`, as `Stack.load_task` does.
        checkpoints: Each replaces the task of the same name, and inherits its renames and retirements.
        only: Omit the other tasks of `state`.
    """
    tasks: dict[str, Task] = {}
    for checkpoint in checkpoints:
        validate_checkpoint(checkpoint, base)
        task = _create_task(checkpoint, state.tasks.get(checkpoint.info.name), load_task)
        if (other := tasks.setdefault(task.name, task)).id != task.id:
            origins = f"{other.checkpoint.origin} and {checkpoint.origin}"
            raise InvalidInputError(f"{origins} both hold a task named {task.name!r}. Give one of them.")
    if not only:
        tasks |= {
            name: load_task(name, reference) for name, reference in state.tasks.items() if name not in tasks
        }
    if not tasks:
        raise InvalidInputError("There is no task. Give --ckpt FILE, or train one with `dap train`.")
    index, config = LabelIndex(tasks.values()), base.architecture
    router = build_router(index, sum_scatters(config, index.tasks), config, state.unknown_rate)
    return Snapshot(version, base, index, router)


def _create_task(checkpoint: Checkpoint, replaced: TaskReference | None, load_task: TaskLoader) -> Task:
    info, digest = checkpoint.info, compute_digest(checkpoint.data)
    if replaced is None or replaced.checkpoint == digest:
        return Task(checkpoint, digest, replaced.relabelled if replaced else {})
    old_labels = []
    with suppress(CorruptDataError):  # a lost task can be replaced
        old_labels = load_task(info.name, replaced).labels
    replacement = plan_replacement(info.name, old_labels, replaced.relabelled, info.labels, drop_labels=True)
    if replacement.dropped_labels:
        logger.warning(
            "%s lacks the labels %s.", checkpoint.origin, format_labels(replacement.dropped_labels)
        )
    return Task(checkpoint, digest, replacement.label_changes)
