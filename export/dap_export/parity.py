"""Checks an exported model against the PyTorch backbone and the NumPy decision rule."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.func import functional_call

from dap_export.graphs.base_graphs import load_vit
from dap_serve.decision.statistics import l2_normalize
from dap_serve.engines.engine import Engine, QueryReader, compute_queries, create_engine, read_precomputed
from dap_serve.engines.onnx_runtime import create_session
from dap_serve.errors import DapError
from dap_serve.formats.base import Base, Precision, Tensors
from dap_serve.inference.cascade import run_cascade
from dap_serve.inference.snapshot import Snapshot
from dap_serve.utils.concurrency import get_cpu_count

PROBABILITY_TOLERANCE = 1e-3
MIN_CONFIDENCE = 0.9  # of the fp32 predictions whose labels are compared
MIN_AGREEMENT = 0.99
MIN_COSINE = 0.9  # between int8 and fp32 queries; real images average 0.99


@dataclass(frozen=True)
class Parity:
    image_count: int
    second_pass_count: int
    max_difference: float  # of a probability
    mean_cosine: float  # between the file's queries and PyTorch's
    confident_count: int  # real images that have at least MIN_CONFIDENCE in fp32
    agreed_count: int  # those of them with the same label in the file


class TorchEngine:
    """The reference `Engine`: PyTorch in fp32 on the CPU."""

    provider, batch_size, max_concurrency = "PyTorch", 8, 1
    precision: Precision = "fp32"

    def __init__(self, base: Base) -> None:
        # The exits of the stored graphs: an uncompiled format-1 base has none, although its model has.
        self._vit, self.exit_count = load_vit(base), len(base.get_graph_digests("fp32")) - 1

    @torch.no_grad()
    def encode(self, pixels: np.ndarray, generator: Tensors) -> QueryReader:
        state = {
            f"generator.{name}": tensor for name, tensor in self._vit.generator.map_tensors(generator).items()
        }
        batches = [
            functional_call(self._vit, state, batch) for batch in torch.tensor(pixels).split(self.batch_size)
        ]
        stage_queries = [torch.cat(parts).numpy() for parts in zip(*batches, strict=True)]
        return read_precomputed(stage_queries[-1 - self.exit_count :])


def check_parity(
    model: bytes, snapshot: Snapshot, precision: Precision, real_images: np.ndarray | None
) -> Parity:
    """Raise DapError unless `model` agrees on `real_images` [N, size, size, 3], or else on seeded ones.

    Quantization changes probabilities, so for int8 the queries and the decisions are compared separately.
    """
    base = snapshot.base
    images = create_seeded_images(base.architecture.size) if real_images is None else real_images
    probabilities, tasks, is_unknown = create_session(model, get_cpu_count()).run(None, {"image": images})
    reference = TorchEngine(base)
    engine: Engine = reference if precision == "fp32" else create_engine(base, precision, device="cpu")
    expected, mean_cosine = run_cascade(snapshot, engine, images), 1.0
    fp32_probabilities = expected.probabilities
    if engine is not reference:
        actual, exact = (
            l2_normalize(compute_queries(runtime, images, base.generator)) for runtime in (engine, reference)
        )
        mean_cosine = float((actual * exact).sum(1).mean())
        if real_images is not None:
            fp32_probabilities = run_cascade(snapshot, reference, images).probabilities
    is_confident = (fp32_probabilities.max(1) >= MIN_CONFIDENCE) & (real_images is not None)
    parity = Parity(
        image_count=len(images),
        second_pass_count=int(expected.used_second_pass.sum()),
        max_difference=float(np.abs(probabilities - expected.probabilities).max()),
        mean_cosine=mean_cosine,
        confident_count=int(is_confident.sum()),
        agreed_count=int((fp32_probabilities.argmax(1) == probabilities.argmax(1))[is_confident].sum()),
    )
    has_majority = expected.probabilities.max(1) > 0.5 + PROBABILITY_TOLERANCE
    has_margin = np.abs(expected.unknown_margins) > PROBABILITY_TOLERANCE
    checks = {
        f"probabilities differ by {parity.max_difference:.2g}": parity.max_difference
        <= PROBABILITY_TOLERANCE,
        f"queries have a cosine of {parity.mean_cosine:.2f}": parity.mean_cosine >= MIN_COSINE,
        f"{parity.agreed_count} of {parity.confident_count} confident labels agree": (
            parity.agreed_count >= int(MIN_AGREEMENT * parity.confident_count)
        ),
        "`task` differs": (expected.predicted_tasks == tasks)[has_majority].all(),
        "`unknown` differs": (expected.is_unknown == is_unknown)[has_margin].all(),
    }
    if failures := [description for description, has_passed in checks.items() if not has_passed]:
        remedy = "Please report this." if precision == "fp32" else "Try --precision fp32."
        raise DapError(
            f"The export disagrees with PyTorch ({'; '.join(failures)}) and was not written. {remedy}"
        )
    return parity


def create_seeded_images(size: int, count: int = 8) -> np.ndarray:
    """Return smooth random images, uint8 [count, size, size, 3], of increasing spatial frequency."""
    random = np.random.default_rng(0)
    fields = (random.integers(0, 256, (3 + 2 * n, 3 + 2 * n, 3), np.uint8) for n in range(count))
    return np.stack([np.asarray(Image.fromarray(field).resize((size, size))) for field in fields])
