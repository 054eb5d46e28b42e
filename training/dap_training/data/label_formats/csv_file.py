"""CSV files: plain ones, Hugging Face's metadata.csv and Roboflow's _classes.csv."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence

from dap_serve.errors import InvalidInputError
from dap_training.data.label_formats.interface import AnnotationSet, LabelFile
from dap_training.data.label_formats.table import (
    ID_COLUMNS,
    LABEL_COLUMNS,
    OTHER_LABEL_COLUMNS,
    PATH_COLUMNS,
    Table,
    check_table_size,
    is_image_name,
    normalize_column_name,
    read_one_hot_table,
    read_table,
)
from dap_training.data.split_names import SplitNames

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROW_COUNT = 20  # title and comment rows may precede the header
PADDING = " \t\xa0\ufeff\x1a"


def read_roboflow(file: LabelFile) -> AnnotationSet | None:
    """Read `_classes.csv`: a file name, then a 0 or 1 for each class."""
    if file.name.lower() != "_classes.csv" or file.options.label_column:
        return None
    return read_one_hot_table(parse_csv(file), "Roboflow CSV", strict=True)


def read_csv(file: LabelFile) -> AnnotationSet | None:
    if file.suffix == ".txt" and not file.is_expected_to_hold_labels:
        return None
    table = parse_csv(file)
    format_name = "Hugging Face metadata.csv" if file.name.lower() == "metadata.csv" else "CSV"
    if not (result := read_table(table, format_name)):
        return None
    if result.missing_labels_error:
        may_be_one_hot = file.is_expected_to_hold_labels and len(table.columns) > 2
        if may_be_one_hot and not file.options.label_column:
            return read_one_hot_table(table, "one-hot CSV") or result
        return result
    split_names = SplitNames(file.options)
    for row in result.annotations:
        if not row.path:
            raise InvalidInputError(f"{row.location} has no path. Fill it in, or delete the row.")
        if not row.labels and split_names.parse_loose(row.split or file.path) != "test":
            raise InvalidInputError(f"{row.location} has no label. Fill it in, or delete the row.")
    return result


def parse_csv(file: LabelFile) -> Table:
    delimiter, header, header_line = find_header(file)
    locations: list[str] = []
    rows: list[Sequence[str]] = []
    for line, cells in _iter_rows(file, delimiter):
        if line <= header_line or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if any(cells[len(header) :]):
            raise InvalidInputError(
                f"{file.path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                f"Quote the cell that contains {delimiter!r}."
            )
        locations.append(f"{file.path}, line {line}")
        rows.append(cells + [""] * (len(header) - len(cells)))
        check_table_size(file, len(rows), len(header))
    return Table(file, header, locations, rows)


def find_header(file: LabelFile) -> tuple[str, list[str], int]:
    """Return the delimiter, the column names and the header's line number, which is 0 without a header."""
    options = file.options
    path_names = {normalize_column_name(options.path_column or "path"), *PATH_COLUMNS, *ID_COLUMNS}
    label_names = {
        normalize_column_name(options.label_column or "label"),
        *LABEL_COLUMNS,
        *OTHER_LABEL_COLUMNS,
    }
    best_rank: tuple[int, ...] = ()
    best_header: tuple[str, list[str], int] = (",", [], 0)
    for delimiter in DELIMITERS + " " * (file.suffix == ".txt"):
        for line, cells in itertools.islice(_iter_rows(file, delimiter), HEADER_SEARCH_ROW_COUNT):
            names, width = set(map(normalize_column_name, cells)), sum(map(bool, cells))
            has_image = any(map(is_image_name, cells))
            if has_image:
                # The first data row. It wins only if no row above it has as many cells.
                rank, cells, line = (0, width), _name_columns(cells), line - 1
            elif delimiter == " ":  # only for ImageNet-style lists, which have no header
                break
            else:
                rank = (bool(names & path_names) + bool(names & label_names) if width > 1 else 0, len(cells))
            if rank > best_rank:
                best_rank, best_header = rank, (delimiter, cells, line)
            if has_image:
                break
    return best_header


def _name_columns(first_row: list[str]) -> list[str]:
    """Name the columns of a CSV without a header: path and label if it has two, else by position."""
    if len(first_row) == 2:
        return ["path", "label"] if is_image_name(first_row[0]) else ["label", "path"]
    return [str(position) for position in range(1, len(first_row) + 1)]


def _iter_rows(file: LabelFile, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(file.text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            if any(cells := [cell.strip(PADDING) for cell in raw_cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InvalidInputError(f"{file.path}, line {reader.line_num} is not valid CSV ({error}).") from None
