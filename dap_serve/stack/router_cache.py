"""The cache of router states under `folds/`. Every entry can be rebuilt from the checkpoints."""

import zipfile
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from dap_serve.decision.label_index import LabelIndex
from dap_serve.decision.router import build_router, sum_scatters
from dap_serve.decision.router_state import ROUTER_CACHE_VERSION, RouterState
from dap_serve.errors import DapError
from dap_serve.formats.base import Base, pack_tensors, unpack_tensors
from dap_serve.formats.manifest import StackState
from dap_serve.storage.store import compute_digest

# What reading a missing, truncated or corrupt entry can raise.
_CACHE_MISS_ERRORS = (
    DapError,
    OSError,
    ValueError,
    KeyError,
    TypeError,
    EOFError,
    NotImplementedError,
    zipfile.BadZipFile,
)


class RouterCache:
    """Holds two entries for a stack state: its router, and the sum of its tasks' scatter matrices."""

    def __init__(self, base: Base, get_label_index: Callable[[StackState], LabelIndex]) -> None:
        self._base, self._get_label_index = base, get_label_index
        self._last_built: tuple[StackState, RouterState] | None = None  # kept until the next `get`

    def get(self, state: StackState) -> RouterState:
        """Return the router of `state`. On a cache miss, build it, and store it if the store is writable."""
        last_built, self._last_built = self._last_built, None
        if last_built and last_built[0] == state:
            return last_built[1]
        with suppress(*_CACHE_MISS_ERRORS):
            return RouterState.from_bytes(self._base.store.get(_get_router_key(state)))
        router, scatter_sum = self._compute(state, self._get_label_index(state), None)
        with suppress(DapError):
            self._save(state, router, scatter_sum)
        return router

    def build(
        self, state: StackState, label_index: LabelIndex, previous_state: StackState | None, *, save: bool
    ) -> RouterState:
        """Build the router of `state`, reading only the scatters that differ from `previous_state`."""
        router, scatter_sum = self._compute(state, label_index, previous_state)
        if save:
            self._save(state, router, scatter_sum)
            self._last_built = state, router
        return router

    def evict(self, state: StackState) -> None:
        for key in get_cache_keys(state):
            self._base.store.delete(key)

    def _compute(
        self, state: StackState, label_index: LabelIndex, previous_state: StackState | None
    ) -> tuple[RouterState, np.ndarray]:
        scatter_sum = None
        if previous_state is not None:
            with suppress(*_CACHE_MISS_ERRORS):
                scatter_sum = self._update_scatter_sum(label_index, previous_state)
        if scatter_sum is None:
            scatter_sum = sum_scatters(self._base.architecture, label_index.tasks)
        router = build_router(label_index, scatter_sum, self._base.architecture, state.unknown_rate)
        return router, scatter_sum

    def _update_scatter_sum(self, label_index: LabelIndex, previous_state: StackState) -> np.ndarray:
        previous_sum = unpack_tensors(self._base.store.get(_get_scatter_key(previous_state)))["pooled"]
        new_tasks = {task.id: task for task in label_index.tasks}
        old_tasks = {task.id: task for task in self._get_label_index(previous_state).tasks}
        added = (task for digest, task in new_tasks.items() if digest not in old_tasks)
        removed = (task for digest, task in old_tasks.items() if digest not in new_tasks)
        return sum_scatters(self._base.architecture, added, removed, previous_sum)

    def _save(self, state: StackState, router: RouterState, scatter_sum: np.ndarray) -> None:
        store = self._base.store
        store.put(_get_scatter_key(state), pack_tensors({"pooled": scatter_sum}), replace=True, durable=False)
        store.put(_get_router_key(state), router.to_bytes(), replace=True, durable=False)


def get_cache_keys(state: StackState) -> list[str]:
    return [_get_router_key(state), _get_scatter_key(state)]


def _get_router_key(state: StackState) -> str:
    return f"folds/{_compute_state_digest(state)}.fold{ROUTER_CACHE_VERSION}.npz"


def _get_scatter_key(state: StackState) -> str:
    return f"folds/{_compute_state_digest(state)}.pool{ROUTER_CACHE_VERSION}.npz"


def _compute_state_digest(state: StackState) -> str:
    return compute_digest(state.model_dump_json().encode())
