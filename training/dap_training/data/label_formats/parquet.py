"""Parquet, as Hugging Face writes it: embedded images, and ClassLabel names in the schema's metadata."""

import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from dap_serve.errors import InvalidInputError, TooLargeError
from dap_serve.formats.checkpoint import MAX_IMAGES
from dap_serve.utils.imports import require_extra
from dap_training.data.label_formats.interface import AnnotationSet, LabelFile
from dap_training.data.label_formats.table import Table, check_table_size, read_table
from dap_training.data.split_names import is_generic_name
from dap_training.data.trees import RangeReader, check_expansion

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

SHARD_NAME_PATTERN = re.compile(r"(.+)-\d{5}-of-\d{5}")  # the prefix is the split
BATCH_ROW_COUNT = 16


class Feature(BaseModel):
    names: list[str] | None = None  # of a ClassLabel
    feature: Feature | None = None  # of a list's elements


class DatasetInfo(BaseModel):
    features: dict[str, Any] = {}


class SchemaMetadata(BaseModel):
    info: DatasetInfo = DatasetInfo()


def read_parquet(file: LabelFile) -> AnnotationSet | None:
    with _open_parquet(file) as parquet:
        schema, row_count = parquet.schema_arrow, parquet.metadata.num_rows
        if row_count > MAX_IMAGES:
            raise TooLargeError(
                f"{file.path} has {row_count:,} rows, over the limit of {MAX_IMAGES:,} images."
            )
        check_table_size(file, row_count, len(schema))
        binary_columns = [field.name for field in schema if "binary" in str(field.type)]
        image_column = _choose_image_column(file, binary_columns)
        values = parquet.read([name for name in schema.names if name not in binary_columns]).to_pydict()
        class_names = _read_class_names(schema.metadata or {})
        first_batch = next(parquet.iter_batches(1, columns=[image_column]), None) if image_column else None
        first_image = first_batch[0][0].as_py() if first_batch else None
        if image_column and isinstance(first_image, dict) and first_image.get("bytes") is None:
            paths = parquet.read([image_column])[0].to_pylist()  # the images are separate files
            values["path"], image_column = [(image or {}).get("path") for image in paths], None
    label_columns = [name for name in class_names if name in values]
    for name in label_columns:
        values[name] = [_decode_class(file, value, class_names[name]) for value in values[name]]
    locations = [f"{file.path}, row {number}" for number in range(1, row_count + 1)]
    if image_column:
        values = {image_column: locations, **values}
    table = Table(file, list(values), locations, list(zip(*values.values(), strict=True)))
    if not (result := read_table(table, "Parquet", label_columns, path_column=0 if image_column else None)):
        return None
    shard = SHARD_NAME_PATTERN.match(file.name)
    split = shard[1] if shard and not is_generic_name(shard[1]) and file.options.split_column is None else ""
    images = _EmbeddedImages(file, image_column) if image_column else None
    annotations = [
        replace(row, split=row.split or split, read_content=partial(images.read, index) if images else None)
        for index, row in enumerate(result.annotations)
    ]
    return replace(result, annotations=annotations)


@contextmanager
def _open_parquet(file: LabelFile) -> Iterator[ParquetFile]:
    with require_extra("train"):
        import pyarrow
        import pyarrow.parquet
    try:
        with file.tree.open(file.path) as stream:
            parquet = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
            row_groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            expanded_bytes = sum(row_group.total_byte_size for row_group in row_groups)
            check_expansion(file.path, expanded_bytes, file.tree.get_size(file.path))
            yield parquet
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InvalidInputError(
            f"{file.path} cannot be read as Parquet ({error}). If it is a Git LFS pointer, run git lfs pull."
        ) from None


def _choose_image_column(file: LabelFile, binary_columns: list[str]) -> str | None:
    if requested_name := file.options.path_column:
        return requested_name if requested_name in binary_columns else None
    if len(binary_columns) > 1:
        raise InvalidInputError(
            f"{file.path} has several image columns. Pass --path-column with one of {binary_columns}."
        )
    return next(iter(binary_columns), None)


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the names of each column of ClassLabel values, or of lists of them."""
    class_names = {}
    for column, value in SchemaMetadata.model_validate_json(
        metadata.get(b"huggingface", b"{}")
    ).info.features.items():
        try:
            feature = Feature.model_validate(value[0] if isinstance(value, list) and value else value)
        except ValidationError:  # a struct with a field called `names` or `feature`
            continue
        if names := (feature.feature or feature).names:
            class_names[column] = names
    return class_names


def _decode_class(file: LabelFile, value: object, names: list[str]) -> object:
    if isinstance(value, list):
        return [_decode_class(file, element, names) for element in value]
    if not isinstance(value, int):
        return value
    if value >= len(names):
        raise InvalidInputError(f"{file.path} has the class {value}, but only {len(names)} ClassLabel names.")
    return names[value] if value >= 0 else None  # -1 marks an unlabelled image


class _EmbeddedImages:
    """Random access to an image column. Parquet has none, so the first read copies it to a temporary file."""

    def __init__(self, file: LabelFile, column: str) -> None:
        self._file, self._column, self._lock = file, column, threading.Lock()
        self._reader: RangeReader | None = None
        self._offsets: list[int] = []

    def read(self, row_index: int) -> bytes:
        with self._lock:
            reader = self._reader = self._reader or self._copy_column()
        start, end = self._offsets[row_index : row_index + 2]
        return reader.read(start, end - start)

    def _copy_column(self) -> RangeReader:
        reader, self._offsets = RangeReader(tempfile.TemporaryFile()), [0]  # noqa: SIM115
        stored_bytes = self._file.tree.get_size(self._file.path)
        with _open_parquet(self._file) as parquet:
            for batch in parquet.iter_batches(BATCH_ROW_COUNT, columns=[self._column]):
                for image in batch[0].to_pylist():
                    content = image.get("bytes") if isinstance(image, dict) else image
                    reader.file.write(content if isinstance(content, bytes) else b"")
                    self._offsets.append(reader.file.tell())
                check_expansion(self._file.path, self._offsets[-1], stored_bytes)
        return reader
