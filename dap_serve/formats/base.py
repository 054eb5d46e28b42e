"""A base: the backbone's weights, the architecture and the base generator, with its compiled graphs."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Literal, Self, get_args

import numpy as np
import safetensors.numpy
from pydantic import Field, model_validator

from dap_serve.errors import ConflictError, InvalidInputError, UnavailableError
from dap_serve.formats.architecture import Architecture
from dap_serve.formats.record import Digest, Record
from dap_serve.formats.stored_names import BASE_FILES, FORMAT1_BASE_FILES
from dap_serve.storage.store import Store, compute_digest

BASE_KEY = "base.json"
COMPILER_VERSION = 2  # increment it whenever compilation gives different graphs; format 1 embeds version 1

Precision = Literal["int8", "fp16", "fp32"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
Tensors = dict[str, np.ndarray]


class BaseInfo(Record, frozen=True):
    """The content of base.json, whose SHA-256 is the base's id."""

    FORMAT: ClassVar[int] = 2
    architecture: Architecture
    files: dict[str, Digest]
    dataset: Digest | None = None  # fingerprint of the data set that the generator was trained on

    @property
    def file_names(self) -> dict[str, str]:
        return FORMAT1_BASE_FILES if self.format == 1 else BASE_FILES

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        if self.files.keys() != set(self.file_names.values()):
            raise ValueError(f"files must be {', '.join(self.file_names.values())}")
        return self

    def describe_differences(self, other: BaseInfo) -> list[str]:
        """Return a phrase for each property that differs, with this base's value first."""
        if self.format != other.format:
            return [f"base format {self.format}, not {other.format}"]
        other_fields = other.architecture.model_dump()
        differences = [
            f"{name} {value}, not {other_fields[name]}"
            for name, value in self.architecture.model_dump().items()
            if value != other_fields[name]
        ]
        # A different architecture implies different files.
        return differences or [
            f"different {role} data"
            for role, name in self.file_names.items()
            if self.files[name] != other.files[name]
        ]


class CompiledGraphs(Record, frozen=True):
    """The graphs that one compiler version derived from a base: for each precision, one blob per stage."""

    base: Digest
    graphs: dict[Precision, list[Digest]] = Field(min_length=len(PRECISIONS))


@dataclass(frozen=True)
class Base:
    id: str
    info: BaseInfo
    store: Store

    @classmethod
    def open(cls, store: Store) -> Self:
        data = store.get(BASE_KEY)
        return cls(compute_digest(data), BaseInfo.from_stored(data, BASE_KEY), store)

    @classmethod
    def create(
        cls,
        store: Store,
        architecture: Architecture,
        weights: Tensors,
        generator: Tensors,
        graphs: Iterable[dict[Precision, bytes]],
        dataset: str | None = None,
    ) -> Self:
        """Store a base, with base.json last so that a failure leaves the stack without one.

        `weights` are the backbone's source weights, and `graphs` has one item per stage.
        """
        files = {
            BASE_FILES[role]: store.put_blob(safetensors.numpy.save(tensors))
            for role, tensors in {"weights": weights, "generator": generator}.items()
        }
        info = BaseInfo(format=BaseInfo.FORMAT, architecture=architecture, files=files, dataset=dataset)
        record = info.to_stored()
        base = cls(compute_digest(record), info, store)
        base.write_graphs(graphs)
        if not store.put(BASE_KEY, record, replace=False) and store.get(BASE_KEY) != record:
            raise ConflictError("A concurrent command gave the stack another base. Run this command again.")
        return base

    @property
    def architecture(self) -> Architecture:
        return self.info.architecture

    @cached_property
    def generator(self) -> Tensors:
        data = self.read_file("generator")
        return unpack_tensors(data) if self.info.format == 1 else safetensors.numpy.load(data)

    def read_file(self, role: str) -> bytes:
        """Return the file with this key in `BaseInfo.file_names`."""
        return self.store.get_cached_blob(self.info.files[self.info.file_names[role]])

    @property
    def compiled_key(self) -> str:
        return f"compiled/{self.id}.{COMPILER_VERSION}.json"

    @property
    def compiler_version(self) -> int | None:
        """The version of the graphs that engines use, or None if this release's are not stored."""
        return COMPILER_VERSION if self.store.exists(self.compiled_key) else None

    def get_graph_digests(self, precision: Precision) -> list[str]:
        """Return the blobs of the stage graphs. An uncompiled format-1 base has one, without early exits."""
        validate_precision(precision)
        if self.compiler_version:
            return self._read_compiled(self.compiled_key).graphs[precision]
        if self.info.format == 1:
            return [self.info.files[FORMAT1_BASE_FILES[precision]]]
        raise UnavailableError(
            f"The stack has no graphs of compiler version {COMPILER_VERSION}. Run `dap stack compile`."
        )

    def read_graphs(self, precision: Precision) -> Iterable[bytes]:
        """Return the serialized ONNX graph of each stage, lazily."""
        return map(self.store.get_cached_blob, self.get_graph_digests(precision))

    def write_graphs(self, graphs: Iterable[dict[Precision, bytes]]) -> None:
        """Store the graphs of each stage, replacing those of this compiler version."""
        stages = list(graphs)
        digests = {
            precision: [self.store.put_blob(stage[precision]) for stage in stages] for precision in PRECISIONS
        }
        record = CompiledGraphs(format=CompiledGraphs.FORMAT, base=self.id, graphs=digests)
        self.store.put(self.compiled_key, record.to_stored(), replace=True)
        for precision in PRECISIONS:
            for stage, digest in zip(stages, digests[precision], strict=True):
                self.store.restore_blob(digest, partial(stage.__getitem__, precision))

    def list_record_keys(self) -> list[str]:
        """Return the keys of the compiled-graph records of every compiler version, and then base.json."""
        names = sorted(name for name in self.store.list_names("compiled") if name.startswith(self.id))
        return [*(f"compiled/{name}" for name in names if name.endswith(".json")), BASE_KEY]

    def list_blob_digests(self) -> list[str]:
        """Return the blobs that the records of `list_record_keys` refer to."""
        records = map(self._read_compiled, self.list_record_keys()[:-1])
        graphs = (digest for record in records for stages in record.graphs.values() for digest in stages)
        return list(dict.fromkeys([*self.info.files.values(), *graphs]))

    def _read_compiled(self, key: str) -> CompiledGraphs:
        return CompiledGraphs.from_stored(self.store.get(key), key)

    def __str__(self) -> str:
        return f"{self.id[:8]} ({self.architecture})"


def validate_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InvalidInputError(f"precision is {precision!r}, but must be one of {', '.join(PRECISIONS)}.")


def pack_tensors(tensors: Tensors) -> bytes:
    """Serialize as .npz, whose checksums detect a damaged file."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **tensors)
    return buffer.getvalue()


def unpack_tensors(data: bytes) -> Tensors:
    return dict(np.load(io.BytesIO(data)))
