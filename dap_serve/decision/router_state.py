"""The parameters of the decision rule for one version. A writer computes them, and workers load them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dap_serve.decision.rule import Prototypes
from dap_serve.formats.base import Tensors, pack_tensors, unpack_tensors

ROUTER_CACHE_VERSION = 9  # part of a cached state's key: increment it whenever `build_router` changes


@dataclass(frozen=True)
class EarlyExit:
    stage: int  # an index into `Architecture.exit_depths`
    prototypes: Prototypes
    logit_scale: float
    min_confidence: float
    min_cosines: np.ndarray  # [T]


@dataclass(frozen=True)
class CalibrationResults:
    """What the version predicts for its tasks' calibration images, with those images held out."""

    entries: np.ndarray  # [P], the true ones, in the order of the tasks and of their calibration sets
    rows: np.ndarray  # [P], each image's index in its task's calibration set
    predicted_entries: np.ndarray  # [P]
    confidences: np.ndarray  # [P]


@dataclass(frozen=True)
class RouterState:
    prototypes: Prototypes
    logit_scale: float
    log_priors: np.ndarray  # [E]
    unknown_thresholds: np.ndarray  # [T]
    head_weights: np.ndarray  # [T]
    exits: list[EarlyExit]
    calibration: CalibrationResults

    def to_bytes(self) -> bytes:
        return pack_tensors(_flatten(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tree: dict = {"exits": {}}
        for path, array in unpack_tensors(data).items():
            *parents, name = path.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = array if array.ndim else array.item()
        for node in (tree, *tree["exits"].values()):
            node["prototypes"] = Prototypes(**node["prototypes"])
        tree["exits"] = [EarlyExit(**node) for node in tree["exits"].values()]
        tree["calibration"] = CalibrationResults(**tree["calibration"])
        return cls(**tree)


def _flatten(value: object, path: str = "") -> Tensors:
    if isinstance(value, np.ndarray | float | int):
        return {path[1:]: np.asarray(value)}
    children = dict(enumerate(value)) if isinstance(value, list) else vars(value)
    return {
        key: array
        for name, child in children.items()
        for key, array in _flatten(child, f"{path}.{name}").items()
    }
