"""A checkpoint: one task's class statistics, heads, generator and calibration set. See docs/formats.md."""

from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeInt, field_validator

from dap_serve.errors import ConflictError, InvalidInputError, TooLargeError
from dap_serve.formats.base import Base, BaseInfo, Tensors
from dap_serve.formats.record import Digest, Name, Record
from dap_serve.formats.stored_names import CHECKPOINT_FIELDS, CHECKPOINT_GENERATOR_PREFIX, CHECKPOINT_TENSORS
from dap_serve.formats.torch_file import StoredTensor, TorchFile, UnreadableFileError
from dap_serve.utils.atomic_write import write_atomically

MAX_BYTES = 512 * 2**20
MAX_LABELS = 10_000
MAX_IMAGES = 1_000_000

Fraction = Annotated[float, Field(ge=0, le=1)]
TensorLayout = dict[str, tuple[str, tuple[int, ...]]]  # stored name: dtype and shape


class CheckpointInfo(
    Record,
    frozen=True,
    alias_generator=lambda name: CHECKPOINT_FIELDS.get(name, name),
    validate_by_name=True,
    serialize_by_alias=True,
):
    FORMAT: ClassVar[int] = 2
    name: Name
    labels: Annotated[list[Name], Field(min_length=1, max_length=MAX_LABELS)]
    base: Digest
    backbone: Name
    image_count: Annotated[int, Field(ge=1, le=MAX_IMAGES)]
    view_count: Annotated[int, Field(ge=1, le=2)]  # 2 if the statistics include each image's zoom view
    validation_image_count: Annotated[int, Field(ge=0, le=MAX_IMAGES)]
    accuracy: Fraction | None  # among the task's own labels
    # The head confidence up to which the adapted pass runs. None without a task generator.
    generator_threshold: Fraction | None
    # From format 2.
    generator_weight: Fraction = 1  # of the adapted pass's probabilities, against those before it
    exit_count: NonNegativeInt = 0
    base_info: BaseInfo | None = None  # to report how another base differs

    @field_validator("labels")
    @classmethod
    def _validate_labels(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels):
            raise ValueError("a label appears twice")
        return labels


@dataclass(frozen=True)
class Head:
    weight: np.ndarray  # [L, D]
    bias: np.ndarray  # [L]


@dataclass(frozen=True)
class CalibrationSet:
    """A task's validation images, interleaved by label so that any prefix is a balanced sample."""

    queries: np.ndarray  # [P, views, D]
    labels: np.ndarray  # [P]
    likelihoods: np.ndarray  # [P], of the label, under a head that was fitted without these images
    # None in format 1.
    predictions: np.ndarray | None = None  # [P], the label served among the task's own, by the same head
    confidences: np.ndarray | None = None  # [P], of those predictions
    exit_queries: np.ndarray | None = None  # [P, exits, width]


class Checkpoint:
    """Reads each tensor on first use, so that a serving process never loads a scatter matrix.

    `source` is the content or the path of a .pt file, and `origin` names it in error messages.
    """

    def __init__(self, source: bytes | Path, origin: str = "The checkpoint") -> None:
        self.origin = origin
        try:
            self._file = TorchFile(source)
        except UnreadableFileError as error:
            raise self._create_format_error(error) from None
        content = self._file.content
        tensors = content.pop("tensors", None) if isinstance(content, dict) else None
        if not isinstance(tensors, dict) or not all(
            isinstance(name, str) and isinstance(tensor, StoredTensor) for name, tensor in tensors.items()
        ):
            raise self._create_format_error("it has no `tensors` dictionary")
        self._tensors: dict[str, StoredTensor] = tensors
        self.info = CheckpointInfo.parse(content, origin, InvalidInputError)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read the checkpoint file at `path` into memory."""
        path = Path(path)
        try:
            with path.open("rb") as file:
                if path.stat().st_size > MAX_BYTES:
                    raise TooLargeError(f"{path} exceeds the limit of {MAX_BYTES >> 20} MB for a checkpoint.")
                return cls(file.read(), str(path))
        except OSError as error:
            raise InvalidInputError(f"{path} cannot be read: {error.strerror}.") from None

    def save(self, path: str | PathLike[str]) -> None:
        """Write the checkpoint to `path`. Raise ConflictError if that file exists."""
        if not write_atomically(Path(path), self.data, replace=False):
            raise ConflictError(f"{path} exists already. Choose another name.")

    @property
    def data(self) -> bytes:
        source = self._file.source
        return source if isinstance(source, bytes) else source.read_bytes()

    @property
    def size(self) -> int:
        source = self._file.source
        return len(source) if isinstance(source, bytes) else source.stat().st_size

    @cached_property
    def counts(self) -> np.ndarray:
        """[L], the number of queries of each label."""
        return self.read_tensors("counts")[0]

    @cached_property
    def means(self) -> np.ndarray:
        """[L, D]."""
        return self.read_tensors("means")[0]

    @cached_property
    def head(self) -> Head:
        return Head(*self.read_tensors("head_weight", "head_bias"))

    @cached_property
    def adapted_head(self) -> Head | None:
        """The head for the task generator's queries, or None without a task generator."""
        if self.info.generator_threshold is None:
            return None
        return Head(*self.read_tensors("adapted_head_weight", "adapted_head_bias"))

    @cached_property
    def generator(self) -> Tensors:
        """Empty if the task uses the base generator."""
        return self.read_stored_tensors(CHECKPOINT_GENERATOR_PREFIX)

    def read_calibration_set(self, max_count: int = MAX_IMAGES) -> CalibrationSet:
        """Return the first `max_count` calibration images."""
        stored = {
            name.removeprefix("calibration_"): self._tensors[stored_name]
            for name, stored_name in CHECKPOINT_TENSORS.items()
            if name.startswith("calibration_") and stored_name in self._tensors
        }
        prefixes = (replace(t, shape=(min(max_count, t.shape[0]), *t.shape[1:])) for t in stored.values())
        arrays = (a.astype(np.float32) if a.dtype == np.float16 else a for a in self._read(*prefixes))
        return CalibrationSet(**dict(zip(stored, arrays, strict=True)))

    def read_tensors(self, *names: str) -> list[np.ndarray]:
        """Return the tensors with these keys in `CHECKPOINT_TENSORS`."""
        return self._read(*(self._tensors[CHECKPOINT_TENSORS[name]] for name in names))

    def read_stored_tensors(self, prefix: str = "") -> Tensors:
        """Return the tensors whose stored names start with `prefix`, by the rest of the name."""
        stored = {
            name.removeprefix(prefix): t for name, t in self._tensors.items() if name.startswith(prefix)
        }
        return dict(zip(stored, self._read(*stored.values()), strict=True)) if stored else {}

    @property
    def layout(self) -> TensorLayout:
        return {name: (np.dtype(tensor.dtype).name, tensor.shape) for name, tensor in self._tensors.items()}

    def get_expected_layout(self, base: Base) -> TensorLayout:
        """Return the `layout` that this checkpoint's metadata requires on `base`."""
        info, architecture = self.info, base.architecture
        calibration_labels = self._tensors.get(CHECKPOINT_TENSORS["calibration_labels"])
        rows = (*calibration_labels.shape, 0)[0] if calibration_labels else 0
        labels, width, exit_width = len(info.labels), architecture.query_width, architecture.width
        exits = len(architecture.exit_depths) if info.exit_count else 0
        has_generator = info.generator_threshold is not None or architecture.traits.shares_head
        layout: TensorLayout = {
            "counts": ("int64", (labels,)),
            "means": ("float32", (labels, width)),
            "scatter": ("float32", (width * (width + 1) // 2,)),
            "head_weight": ("float32", (labels, width)),
            "head_bias": ("float32", (labels,)),
            "calibration_queries": ("float16", (rows, info.view_count, width)),
            "calibration_labels": ("int64", (rows,)),
            "calibration_likelihoods": ("float32", (rows,)),
        }
        if info.format >= 2:
            layout |= {
                "calibration_predictions": ("int64", (rows,)),
                "calibration_confidences": ("float32", (rows,)),
                "calibration_exit_queries": ("float16", (rows, exits, exit_width)),
                "exit_means": ("float32", (exits, labels, exit_width)),
                "exit_scatters": ("float32", (exits, exit_width * (exit_width + 1) // 2)),
            }
        if has_generator:
            layout |= {"adapted_head_weight": layout["head_weight"], "adapted_head_bias": layout["head_bias"]}
        generator = base.generator if has_generator else {}
        return {CHECKPOINT_TENSORS[name]: entry for name, entry in layout.items()} | {
            CHECKPOINT_GENERATOR_PREFIX + name: ("float32", value.shape) for name, value in generator.items()
        }

    def _read(self, *tensors: StoredTensor) -> list[np.ndarray]:
        try:
            return self._file.read(*tensors)
        except UnreadableFileError as error:
            raise self._create_format_error(error) from None

    def _create_format_error(self, cause: object) -> InvalidInputError:
        return InvalidInputError(
            f"{self.origin} is not a task checkpoint: {cause}. Give a file that `dap train` wrote."
        )
