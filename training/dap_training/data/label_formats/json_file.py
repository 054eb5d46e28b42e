"""JSON records: Hugging Face's metadata.jsonl, an array of objects, or an object of file names."""

import io

from dap_serve.errors import InvalidInputError
from dap_training.data.label_formats.interface import AnnotationSet, LabelFile, parse_json
from dap_training.data.label_formats.table import Table, is_image_name, read_table


def read_json_lines(file: LabelFile) -> AnnotationSet | None:
    records = []
    for line_number, line in enumerate(io.StringIO(file.text, newline=None), 1):
        if line := line.strip().strip("\ufeff\x1a"):
            location = f"{file.path}, line {line_number}"
            if not isinstance(record := parse_json(line, location), dict):
                raise InvalidInputError(f"{location} is not a JSON object. Write one object on each line.")
            records.append((location, record))
    format_name = "Hugging Face metadata.jsonl" if file.name.lower() == "metadata.jsonl" else "JSON Lines"
    return read_table(Table.from_records(file, records), format_name)


def read_json(file: LabelFile) -> AnnotationSet | None:
    records = file.document
    if isinstance(records, dict) and all(map(is_image_name, records)):
        records = [
            {**value, "path": path} if isinstance(value, dict) else {"path": path, "label": value}
            for path, value in records.items()
        ]
    table = convert_to_table(file, records)
    return read_table(table, "JSON") if table else None


def convert_to_table(file: LabelFile, records: object) -> Table | None:
    """Return None unless `records` is an array of objects."""
    if not (isinstance(records, list) and records and all(isinstance(record, dict) for record in records)):
        return None
    return Table.from_records(
        file, [(f"{file.path}, record {number}", record) for number, record in enumerate(records, 1)]
    )
