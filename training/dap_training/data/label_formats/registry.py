"""The label formats, in the order in which they are tried."""

from dap_serve.errors import InvalidInputError
from dap_training.data.label_formats import coco, csv_file, cvat, json_file, label_studio, parquet, split_list
from dap_training.data.label_formats.interface import (
    SPREADSHEET_SUFFIXES,
    AnnotationSet,
    LabelFile,
    LabelReader,
)


def _refuse_spreadsheet(file: LabelFile) -> None:
    if file.is_expected_to_hold_labels:
        raise InvalidInputError(
            f"{file.path} is a spreadsheet. Save it as CSV in UTF-8, and delete it or pass --exclude for it."
        )


_CSV_READERS = (csv_file.read_roboflow, label_studio.read_csv_export, csv_file.read_csv)
_JSON_LINES_READERS = (json_file.read_json_lines,)
READERS_BY_SUFFIX: dict[str, tuple[LabelReader, ...]] = {
    ".csv": _CSV_READERS,
    ".tsv": _CSV_READERS,
    ".txt": (split_list.read_split_list, *_CSV_READERS),
    ".json": (coco.read_coco, label_studio.read_json_export, json_file.read_json),
    ".jsonl": _JSON_LINES_READERS,
    ".ndjson": _JSON_LINES_READERS,
    ".xml": (cvat.read_cvat,),
    ".parquet": (parquet.read_parquet,),
    **dict.fromkeys(SPREADSHEET_SUFFIXES, (_refuse_spreadsheet,)),
}


def read_label_file(file: LabelFile) -> AnnotationSet | None:
    """Return the result of the first reader that recognizes `file`. An unknown suffix is read as CSV."""
    try:
        readers = READERS_BY_SUFFIX.get(file.suffix, _CSV_READERS)
        return next(filter(None, (read(file) for read in readers)), None)
    except OSError as error:
        raise InvalidInputError(f"{file.path} cannot be read: {error.strerror or error}.") from None
