"""Rows and columns, whichever format they come from: which columns hold the path, label and split."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dap_serve.errors import InvalidInputError
from dap_serve.image_files import has_image_suffix
from dap_training.data.label_formats.interface import Annotation, AnnotationSet, LabelFile
from dap_training.data.split_names import SplitNames

# Normalized column names. In a tuple the earlier name wins; a set must match exactly one column.
PATH_COLUMNS = (
    "path",
    "filepath",
    "imagepath",
    "file",
    "filename",
    "image",
    "paths",
    "filepaths",
    "filenames",
)
ID_COLUMNS = (
    *("imageid", "imagename", "imagefilename", "imagefile", "imageurl", "images", "img", "imgid", "imgname"),
    *("imgpath", "fileid", "fname", "photo", "idcode", "id", "name", "url"),
)
LABEL_COLUMNS = ("label", "class", "category", "classname", "labelname", "labels")
OTHER_LABEL_COLUMNS = frozenset(
    [
        "classes",
        "classid",
        "classlabel",
        "categories",
        "categoryid",
        "categoryname",
        "labelid",
        "target",
        "tag",
        "tags",
        "choice",
        "species",
        "breed",
        "diagnosis",
        "dx",
    ]
)
SPLIT_COLUMNS = ("split", "splits", "subset", "partition", "datasplit")
# These often mean something else, so they count only if some value is a split.
POSSIBLE_SPLIT_COLUMNS = ("set", "dataset", "usage", "phase", "stage", "mode", "fold", "type", "group")
BOOLEAN_SPLIT_COLUMNS = {  # the splits for true and for false
    "istest": ("test", "train"),
    "isvalid": ("validation", "train"),
    "istrain": ("train", "test"),
    "istrainingimage": ("train", "test"),
}
REGION_COLUMNS = frozenset({"xmin", "bbox", "bboxes", "boxes", "objects", "encodedpixels", "segmentation"})
BOOLEANS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
SAMPLE_ROW_COUNT = 100
MAX_COLUMN_COUNT = 20_000
MAX_CELL_COUNT = 50_000_000
MAX_STRUCTURED_CELL_LENGTH = 100_000


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def is_image_name(text: str) -> bool:
    return has_image_suffix(PurePosixPath(text.partition("?")[0]))


def format_cell(cell: object) -> str:
    if isinstance(cell, float):  # pandas converts an integer column with gaps to floats and NaN
        return "" if cell != cell else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else str(cell).strip()


def parse_label_cell(cell: Any) -> tuple[tuple[str, ...], bool]:
    """Return a cell's labels and whether they belong to regions. It may hold a list or a JSON result."""
    if isinstance(cell, str) and cell[:1] in ("[", "{") and len(cell) < MAX_STRUCTURED_CELL_LENGTH:
        for parse in (json.loads, ast.literal_eval):  # pandas writes a list as its repr
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    labels: dict[str, None] = {}
    has_regions, pending = False, [cell]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):  # a Label Studio result, or a Hugging Face `objects` struct
            has_regions |= not {"x", "points", "rle", "bbox"}.isdisjoint(value)
            pending += [v for key, v in value.items() if re.search("choices|labels?$|category", str(key))]
            if isinstance(paths := value.get("taxonomy"), list):
                pending += [path[-1:] for path in paths if isinstance(path, list)]
        elif label := format_cell(value):
            labels[label] = None
    return tuple(labels), has_regions


@dataclass(frozen=True)
class Table:
    file: LabelFile
    columns: list[str]
    locations: list[str]
    rows: list[Sequence[Any]]  # each has one cell for each column

    @classmethod
    def from_records(cls, file: LabelFile, records: Sequence[tuple[str, dict[str, Any]]]) -> Table:
        """Build a table from (location, record) pairs, with the union of the records' keys as columns."""
        columns = list({key: None for _, record in records for key in record})
        check_table_size(file, len(records), len(columns))
        rows: list[Sequence[Any]] = [[record.get(column) for column in columns] for _, record in records]
        return cls(file, columns, [location for location, _ in records], rows)

    def get_values(self, column: int, row_count: int | None = None) -> list[str]:
        return [format_cell(row[column]) for row in self.rows[:row_count]]

    def find_column(self, names: Iterable[str]) -> int | None:
        """Return the index of the column with the first of `names` that the table has."""
        columns = list(map(normalize_column_name, self.columns))
        for name in names:
            if columns.count(key := normalize_column_name(name)) > 1:
                raise InvalidInputError(f"{self.file.path} has two columns named {name!r}. Rename one.")
            if key in columns:
                return columns.index(key)
        return None

    def describe_missing_column(self, flag: str) -> str:
        if not self.columns:
            return f"{self.file.path} is empty. Start it with the line: path,label"
        value = getattr(self.file.options, f"{flag}_column")
        cause = f"has no column {value!r}" if value else f"has no single {flag} column"
        return f"{self.file.path} {cause}. Pass --{flag}-column with one of {self.columns[:20]}."

    def find_path_column(self) -> int | None:
        if self.file.options.path_column:
            return self.find_column([self.file.options.path_column])
        image_columns = [
            column
            for column in range(len(self.columns))
            if any(map(is_image_name, self.get_values(column, SAMPLE_ROW_COUNT)))
        ]
        if (column := self.find_column(PATH_COLUMNS)) is not None:
            # `path` may be only the directory, beside `filename`.
            return image_columns[0] if len(image_columns) == 1 else column
        return image_columns[0] if len(image_columns) == 1 else self.find_column(ID_COLUMNS)

    def find_label_column(self, default_columns: Sequence[str] = ()) -> int | None:
        """`default_columns` are those that the format itself marks as labels."""
        if self.file.options.label_column:
            return self.find_column([self.file.options.label_column])
        if len(default_columns) == 1:
            return self.columns.index(default_columns[0])
        if (column := self.find_column(LABEL_COLUMNS)) is not None or default_columns:
            return column
        names = [name for name in self.columns if normalize_column_name(name) in OTHER_LABEL_COLUMNS]
        return self.find_column(names) if len(names) == 1 else None

    def read_splits(self, label_column: int | None = None) -> list[str]:
        """Return each row's split as written, or "" where it has none."""
        requested_name, split_names = self.file.options.split_column, SplitNames(self.file.options)
        if requested_name == "":
            return [""] * len(self.rows)
        names = [requested_name] if requested_name else [*SPLIT_COLUMNS, *POSSIBLE_SPLIT_COLUMNS]
        for name in names if requested_name else [*names, *BOOLEAN_SPLIT_COLUMNS]:
            if (column := self.find_column([name])) is None or column == label_column:
                continue
            values = self.get_values(column)
            if splits := BOOLEAN_SPLIT_COLUMNS.get(normalize_column_name(name)):
                return [splits[not BOOLEANS[v.lower()]] if v.lower() in BOOLEANS else v for v in values]
            if requested_name or name in SPLIT_COLUMNS or any(map(split_names.parse_exact, set(values))):
                return values
        if requested_name and label_column is not None:
            raise InvalidInputError(self.describe_missing_column("split"))
        return [""] * len(self.rows)


def check_table_size(file: LabelFile, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT or row_count * column_count > MAX_CELL_COUNT:
        raise InvalidInputError(
            f"{file.path} exceeds the limit of {MAX_COLUMN_COUNT:,} columns or {MAX_CELL_COUNT:,} cells. "
            "Keep only the path, label and split columns."
        )


def read_table(
    table: Table, format_name: str, default_label_columns: Sequence[str] = (), path_column: int | None = None
) -> AnnotationSet | None:
    """Return one annotation for each row, or None for a table that does not list images."""
    if path_column is None and (path_column := table.find_path_column()) is None:
        if table.file.is_explicit:
            raise InvalidInputError(table.describe_missing_column("path"))
        return None
    label_column = table.find_label_column(default_label_columns)
    has_region_columns = not REGION_COLUMNS.isdisjoint(map(normalize_column_name, table.columns))
    if label_column is None and not table.file.options.label_column:
        label_column = table.find_column(["objects"])
    annotations = []
    for location, row, split in zip(
        table.locations, table.rows, table.read_splits(label_column), strict=True
    ):
        labels, has_regions = parse_label_cell(None if label_column is None else row[label_column])
        path = format_cell(row[path_column])
        annotations.append(Annotation(location, path, labels, split, has_regions or has_region_columns))
    if label_column is not None:
        return AnnotationSet(format_name, annotations)
    return AnnotationSet(
        format_name,
        annotations,
        table.describe_missing_column("label"),
        _find_candidate_labels(table, path_column),
    )


def _find_candidate_labels(table: Table, path_column: int) -> set[str]:
    """Return the values of the columns that could be labels: few distinct values, and not splits."""
    split_names, candidates = SplitNames(table.file.options), set()
    for column, name in enumerate(table.columns):
        values = set(table.get_values(column)) - {""}
        is_numeric = all(re.fullmatch(r"[\d.,:/ -]+", value) for value in values)
        if (
            column != path_column
            and 1 < len(values) <= max(2, len(table.rows) // 2)
            and not any(map(split_names.parse_exact, values))
            and normalize_column_name(name) not in ("width", "height", "size", *BOOLEAN_SPLIT_COLUMNS)
            and (table.file.is_expected_to_hold_labels or not is_numeric)
        ):
            candidates |= values
    return candidates


def read_one_hot_table(table: Table, format_name: str, *, strict: bool = False) -> AnnotationSet | None:
    """Read a table with a 0-or-1 column for each label. Other cells give None, or raise if `strict`."""
    if (path_column := table.find_path_column()) is None:
        return None
    split_columns = {*SPLIT_COLUMNS, *BOOLEAN_SPLIT_COLUMNS}
    label_columns = [
        column
        for column, name in enumerate(table.columns)
        if column != path_column and name and normalize_column_name(name) not in split_columns
    ]
    labels_by_row = []
    for location, row in zip(table.locations, table.rows, strict=True):
        flags = {table.columns[c]: BOOLEANS.get(format_cell(row[c]).lower() or "0") for c in label_columns}
        if strict and (column := next((name for name, flag in flags.items() if flag is None), None)):
            raise InvalidInputError(
                f"{location} has a value other than 0 or 1 in {column!r}. Correct or delete it."
            )
        if None in flags.values() or not flags:
            return None
        # Roboflow marks an image without a label in the column `Unlabeled`.
        labels_by_row.append(tuple(label for label, flag in flags.items() if flag and label != "Unlabeled"))
    fields = table.locations, table.get_values(path_column), labels_by_row, table.read_splits()
    return AnnotationSet(format_name, list(map(Annotation, *fields, strict=True)))
