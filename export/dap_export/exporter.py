"""Exports a stack's tasks, and any other checkpoints, as one ONNX file."""

import logging
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import onnx_ir as ir

from dap_export.graphs.assembly import assemble_model
from dap_export.parity import Parity, check_parity
from dap_serve.errors import ConflictError, InvalidInputError
from dap_serve.formats.base import Precision
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.image_files import find_images
from dap_serve.inference.candidate import create_candidate_snapshot
from dap_serve.inference.snapshot import Snapshot
from dap_serve.stack.stack import Stack
from dap_serve.utils.atomic_write import write_atomically

MAX_CHECKED_IMAGES = 200

logger = logging.getLogger(__name__)


def export(
    stack: Stack,
    out: str | PathLike[str],
    checkpoints: Sequence[Checkpoint | str | PathLike[str]] = (),
    *,
    version: int | None = None,
    only: bool = False,
    precision: Precision = "int8",
    images: str | PathLike[str] | None = None,
) -> Parity:
    """Write the file `out`, but only if it agrees with PyTorch.

    Args:
        checkpoints: Tasks to include. Each replaces the stack's task of the same name.
        version: The stack's version. By default, the current one.
        only: Omit the stack's tasks.
        precision: int8 or fp32.
        images: A directory of images to check the file on, in place of seeded inputs.
    """
    output_path = Path(out)
    if output_path.exists() and output_path.suffix != ".onnx":
        raise ConflictError(f"{out} exists and is not an .onnx file. Choose another --out.")
    loaded = [source if isinstance(source, Checkpoint) else Checkpoint.load(source) for source in checkpoints]
    version = stack.version if version is None else version
    snapshot = create_candidate_snapshot(
        stack.base, version, stack.get_state(version), stack.load_task, loaded, only=only
    )
    real_images = None if images is None else _sample_images(Path(images), snapshot)
    model = ir.to_proto(assemble_model(snapshot, precision)).SerializeToString()
    parity = check_parity(model, snapshot, precision, real_images)
    write_atomically(output_path, model, replace=True)
    return parity


def _sample_images(directory: Path, snapshot: Snapshot) -> np.ndarray:
    paths, images = list(find_images([directory])), []
    for path in paths[:: math.ceil(len(paths) / MAX_CHECKED_IMAGES)]:
        try:
            images.append(snapshot.read_pixels(path))
        except InvalidInputError as error:
            logger.warning("Skipped: %s", error)
    if not images:
        raise InvalidInputError(f"{directory} holds no readable image.")
    return np.stack(images)
