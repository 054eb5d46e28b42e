"""A pass that runs the backbone one stage at a time, on the images that are still undecided."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dap_serve.formats.stored_names import GRAPH_IMAGE, GRAPH_STATE_INPUTS

type State = dict[str, Any]  # a stage graph's inputs without the generator, as arrays or device values


class StagedPass:
    """A `QueryReader` for `pixels` [N, size, size, 3], which holds `run_slot` while it computes.

    `run_stage(stage, state)` returns the queries and then the next state's values. `select_rows(state, rows)`
    returns those rows of each value.
    """

    def __init__(
        self,
        pixels: np.ndarray,
        run_stage: Callable[[int, State], list[Any]],
        select_rows: Callable[[State, np.ndarray], list[Any]],
        run_slot: AbstractContextManager[object],
    ) -> None:
        self._run_stage, self._select_rows, self._run_slot = run_stage, select_rows, run_slot
        self._pixels, self._rows, self._next_stage = pixels, np.arange(len(pixels)), 0
        self._state: State = {}

    def __call__(self, stage: int, rows: np.ndarray) -> np.ndarray:
        state, has_all_rows = self._state, len(rows) == len(self._rows)
        with self._run_slot:
            if not self._next_stage:
                state = {GRAPH_IMAGE: self._pixels if has_all_rows else self._pixels[rows]}
            elif not has_all_rows:
                state = dict(zip(state, self._select_rows(state, self._rows.searchsorted(rows)), strict=True))
            for index in range(self._next_stage, stage + 1):
                queries, *outputs = self._run_stage(index, state)
                state = dict(zip(GRAPH_STATE_INPUTS, outputs, strict=False))
        self._state, self._rows, self._next_stage = state, rows, stage + 1
        return queries
