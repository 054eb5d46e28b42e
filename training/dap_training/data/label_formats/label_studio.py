"""Label Studio's JSON, JSON-MIN and CSV exports. Predictions and cancelled annotations are not labels."""

from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from dap_serve.errors import InvalidInputError, format_validation_error
from dap_training.data.label_formats.csv_file import find_header, parse_csv
from dap_training.data.label_formats.interface import AnnotationSet, LabelFile
from dap_training.data.label_formats.json_file import convert_to_table
from dap_training.data.label_formats.table import LABEL_COLUMNS, Table, normalize_column_name, read_table

BOOKKEEPING_COLUMNS = frozenset(
    map(normalize_column_name, ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"))
)


class Result(BaseModel):
    from_name: str = "label"  # the name of the labelling interface's control
    type: str = "choices"
    value: dict[str, Any] = {}


class TaskAnnotation(BaseModel):
    result: list[Result] = []
    was_cancelled: bool = False


class Task(BaseModel):
    data: dict[str, Any]
    annotations: list[TaskAnnotation] = []


def read_json_export(file: LabelFile) -> AnnotationSet | None:
    document = file.document
    if not (isinstance(document, list) and document and isinstance(document[0], dict)):
        return None
    if not isinstance(document[0].get("data"), dict):
        is_export = any(isinstance(record, dict) and "annotation_id" in record for record in document)
        table = convert_to_table(file, document) if is_export else None
        return _read_flat_export(table, "Label Studio JSON-MIN") if table else None
    try:
        tasks = TypeAdapter(list[Task]).validate_python(document)
    except ValidationError as error:
        raise InvalidInputError(
            f"{file.path} is not a valid Label Studio export ({format_validation_error(error)})."
        ) from None
    records, control_names = [], dict[str, None]()
    for number, task in enumerate(tasks, 1):
        for annotation in [annotation for annotation in task.annotations if not annotation.was_cancelled] or [
            TaskAnnotation()
        ]:
            values: dict[str, list[dict[str, Any]]] = {}
            for result in annotation.result:
                if result.type.endswith(("choices", "labels", "taxonomy")):
                    values.setdefault(result.from_name, []).append(result.value)
            control_names |= dict.fromkeys(values)
            records.append((f"{file.path}, task {number}", task.data, values))
    # An imported field with a control's name is not an annotation.
    empty_values = dict.fromkeys(control_names)
    table = Table.from_records(
        file, [(location, data | empty_values | values) for location, data, values in records]
    )
    return read_table(table, "Label Studio JSON", list(control_names))


def read_csv_export(file: LabelFile) -> AnnotationSet | None:
    if file.suffix == ".txt" or "annotationid" not in map(normalize_column_name, find_header(file)[1]):
        return None
    return _read_flat_export(parse_csv(file), "Label Studio CSV")


def _read_flat_export(table: Table, format_name: str) -> AnnotationSet | None:
    """A flat export has a column for each control, under a name that the project's author chose."""
    path_column = table.find_path_column()
    other_columns = [
        name
        for column, name in enumerate(table.columns)
        if column != path_column and name and normalize_column_name(name) not in BOOKKEEPING_COLUMNS
    ]
    is_unambiguous = len(other_columns) == 1 and table.find_column(LABEL_COLUMNS) is None
    return read_table(table, format_name, other_columns if is_unambiguous else ())
