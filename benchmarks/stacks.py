"""The stacks in a work directory, and their evaluation with cached queries."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dap_serve import Checkpoint, Stack
from dap_serve.engines.engine import Engine
from dap_serve.formats.architecture import DEFAULT_BACKBONE
from dap_serve.formats.base import Base
from dap_serve.inference.snapshot import Snapshot
from dap_serve.storage.local import LocalStore
from dap_serve.utils.progress import ignore_progress
from dap_training.cache import open_resume_cache
from dap_training.data.encoder import Encoder
from dap_training.data.index import DatasetIndex
from dap_training.evaluation.evaluator import evaluate_examples
from dap_training.evaluation.metrics import ExampleResult

DEFAULT_SIZE = 160


def get_run_directory(work: Path, name: str, kind: str = "default", seed: int = 0) -> Path:
    """Return the directory in which accuracy.py leaves a run's stack."""
    return work / f"{name}-{kind}-seed{seed}"


def open_run_stack(work: Path, name: str, kind: str = "default") -> Stack:
    stack = Stack(get_run_directory(work, name, kind) / "stack")
    if not stack.has_base:
        raise SystemExit(f"{stack.location} is empty. Run accuracy.py --sets {name} --kind {kind} first.")
    return stack


def get_cache_directory(work: Path) -> Path:
    """Return the cache that all runs share. Its keys cover the model, the generator and the pixels."""
    return work / "cache"


def get_head_path(work: Path, name: str) -> Path:
    """Return the file of a linear head: `weight` [d, L], `bias` [L] and `labels` [L]."""
    return work / "results" / f"linear-head-{name}.npz"


def get_frozen_base(work: Path, backbone: str = DEFAULT_BACKBONE, size: int | None = None) -> Base:
    """Return a base without a generator, which the first call creates in `work`."""
    size = size or DEFAULT_SIZE
    stack = Stack(work / f"frozen-{Path(backbone).name}-{size}")
    if not stack.has_base:
        from dap_training import init_base  # imports torch

        init_base(stack, backbone=backbone, size=size)
    return stack.base


def link_base(base: Base, directory: Path) -> Stack:
    """Give the stack in `directory` a local `base`, with hard links to its blobs."""
    source, target = base.store, LocalStore(directory)
    assert isinstance(source, LocalStore)
    for digest in base.list_blob_digests():
        if not (path := target.get_blob_path(digest)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(source.get_blob_path(digest))
    for key in base.list_record_keys():
        target.put(key, source.get(key), replace=False)
    return Stack(directory)


@contextmanager
def create_temporary_stack(base: Base, work: Path) -> Iterator[Stack]:
    """Yield a stack with `base` and no task, in `work` so that hard links reach it."""
    directory = Path(tempfile.mkdtemp(prefix="stack-", dir=work)).absolute()
    try:
        yield link_base(base, directory)
    finally:
        shutil.rmtree(directory)


def list_checkpoints(stack: Stack) -> list[Checkpoint]:
    return [task.checkpoint for task in stack.get_label_index(stack.get_state()).tasks]


def disable_early_exits(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, router=replace(snapshot.router, exits=[]))


@contextmanager
def open_encoder(base: Base, engine: Engine, work: Path) -> Iterator[Encoder]:
    with open_resume_cache(get_cache_directory(work)) as cache:
        yield Encoder(engine, base.architecture, base.id, cache, ignore_progress)


def evaluate_test_split(index: DatasetIndex, snapshot: Snapshot, engine: Engine) -> list[ExampleResult]:
    return evaluate_examples(index.select_splits("test").examples, snapshot, engine)[0]
