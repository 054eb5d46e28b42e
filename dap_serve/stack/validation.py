"""The checks that a checkpoint must pass before a stack serves it."""

import numpy as np

from dap_serve.decision.rule import apply_head
from dap_serve.decision.statistics import ClassStatistics, unpack_triangle
from dap_serve.engines.engine import Engine, compute_queries
from dap_serve.errors import InvalidInputError
from dap_serve.formats.base import Base
from dap_serve.formats.checkpoint import CalibrationSet, Checkpoint
from dap_serve.formats.stored_names import CHECKPOINT_TENSORS

MAX_MAGNITUDE = 1e5  # trained weights stay below a hundredth of this, and far larger ones overflow
_SUM_TENSORS = {CHECKPOINT_TENSORS[name] for name in ("counts", "scatter", "exit_scatters")}


def validate_checkpoint(checkpoint: Checkpoint, base: Base) -> None:
    """Read the whole checkpoint, and raise InvalidInputError unless a stack on `base` can serve it."""
    _validate_base(checkpoint, base)
    try:
        _validate_tensors(checkpoint, base)
        calibration = checkpoint.read_calibration_set()
        _validate_counts(checkpoint, calibration)
        if base.architecture.traits.whitens_queries:
            _validate_scatters(checkpoint, calibration)
    except _InvalidCheckpointError as error:
        raise InvalidInputError(
            f"{checkpoint.origin} cannot be served: {error}. Train the task again."
        ) from None


def smoke_test_checkpoint(checkpoint: Checkpoint, base: Base, engine: Engine) -> None:
    """Run one prediction with the task generator, whose finite weights can overflow in the backbone."""
    size = base.architecture.size
    pixels = np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)
    queries = compute_queries(engine, pixels, checkpoint.generator)
    if not np.isfinite(apply_head(queries, checkpoint.adapted_head or checkpoint.head)).all():
        raise InvalidInputError(f"{checkpoint.origin} gives non-finite probabilities. Train the task again.")


class _InvalidCheckpointError(Exception):
    pass


def _validate_base(checkpoint: Checkpoint, base: Base) -> None:
    info = checkpoint.info
    if info.base != base.id:
        differences = info.base_info.describe_differences(base.info) if info.base_info else []
        details = f" The checkpoint's base has {'; '.join(differences)}." if differences else ""
        raise InvalidInputError(
            f"{checkpoint.origin} was trained on base {info.base[:8]} ({info.backbone}), but the stack "
            f"has base {base}.{details} Train on this stack's base: use --server URL, or --stack with a copy "
            "from `dap stack copy`."
        )


def _validate_tensors(checkpoint: Checkpoint, base: Base) -> None:
    actual, expected = checkpoint.layout, checkpoint.get_expected_layout(base)
    exit_count = len(base.architecture.exit_depths) if checkpoint.info.format >= 2 else 0
    if checkpoint.info.exit_count not in (0, exit_count):
        raise _InvalidCheckpointError(f"exit_count is {checkpoint.info.exit_count}, not {exit_count}")
    for name in sorted(actual.keys() | expected.keys()):
        if actual.get(name) != expected.get(name):
            raise _InvalidCheckpointError(
                f"{name[:80]!r} is {actual.get(name, 'missing')}, but must be {expected.get(name, 'absent')}"
            )
    for name, values in checkpoint.read_stored_tensors().items():
        if not np.isfinite(values).all():
            raise _InvalidCheckpointError(f"{name} has values that are not finite")
        if name not in _SUM_TENSORS and float(np.abs(values).max(initial=0)) > MAX_MAGNITUDE:
            raise _InvalidCheckpointError(f"{name} has values too large for a trained task")


def _validate_counts(checkpoint: Checkpoint, calibration: CalibrationSet) -> None:
    counts, info = checkpoint.counts, checkpoint.info
    if (
        counts.min() < 1
        or (counts % info.view_count).any()
        or sum(counts.tolist()) != info.image_count * info.view_count
    ):
        raise _InvalidCheckpointError(
            f"key.counts does not sum to {info.image_count} images × {info.view_count} views"
        )
    for indices in (calibration.labels, calibration.predictions):
        if indices is not None and not np.isin(indices, np.arange(len(counts))).all():
            raise _InvalidCheckpointError("probes.labels or probes.predictions is out of range")
    if (info.view_count * np.bincount(calibration.labels, minlength=len(counts)) >= counts).any():
        raise _InvalidCheckpointError("probes.labels leaves a label of key.counts without images")
    for probabilities in (calibration.likelihoods, calibration.confidences):
        if probabilities is not None and (np.abs(probabilities - 0.5) > 0.5).any():
            raise _InvalidCheckpointError("probes.likelihoods or probes.confidences is not between 0 and 1")


def _validate_scatters(checkpoint: Checkpoint, calibration: CalibrationSet) -> None:
    """Scatters are pooled across tasks, so an invalid one would corrupt the matching of all tasks."""
    info = checkpoint.info
    statistics = ClassStatistics(
        checkpoint.counts, checkpoint.means, unpack_triangle(*checkpoint.read_tensors("scatter"))
    )
    _validate_scatter("key.scatter", statistics, 2, calibration.queries, calibration.labels)
    if calibration.exit_queries is not None:
        for stage, (means, triangle) in enumerate(
            zip(*checkpoint.read_tensors("exit_means", "exit_scatters"), strict=True)
        ):
            statistics = ClassStatistics(
                checkpoint.counts // info.view_count, means, unpack_triangle(triangle)
            )
            _validate_scatter(
                "exits.scatters", statistics, 1, calibration.exit_queries[:, stage], calibration.labels
            )


def _validate_scatter(
    name: str, statistics: ClassStatistics, squared_norm: int, queries: np.ndarray, labels: np.ndarray
) -> None:
    """Every query has the same `squared_norm`, which determines the scatter's trace."""
    from scipy.linalg import LinAlgError, cholesky  # slow to import

    query_count = statistics.counts.sum()
    variances = squared_norm - np.square(statistics.means).sum(1)
    if (
        variances.min() < -0.01
        or abs(np.trace(statistics.scatter) - statistics.counts @ variances) > 0.01 * query_count
    ):
        raise _InvalidCheckpointError(f"the trace of {name} does not match the counts and means")
    remainder = statistics.subtract(queries, labels).scatter
    remainder[np.diag_indices(len(remainder))] += 0.002 + 1e-6 * query_count  # rounding error
    try:
        cholesky(remainder, check_finite=False)
    except LinAlgError:
        raise _InvalidCheckpointError(
            f"{name} is not positive semidefinite after subtracting the calibration queries"
        ) from None
