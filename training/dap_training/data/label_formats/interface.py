"""What a label format's reader receives and returns."""

import json
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dap_serve.errors import InvalidInputError, TooLargeError
from dap_serve.schemas.datasets import DatasetOptions
from dap_training.data.example import ContentReader
from dap_training.data.trees import FileTree, get_suffix

MAX_LABEL_FILE_BYTES = 256 * 2**20
# Text files and spreadsheets are common beside images, so only the narrower pattern marks them as labels.
LABEL_FILE_NAME_PATTERN = re.compile("label|annot|class|metadata|truth|train", re.IGNORECASE)
STRICT_LABEL_FILE_NAME_PATTERN = re.compile("label|annot", re.IGNORECASE)
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


@dataclass(frozen=True, slots=True)
class Annotation:
    """What a label file states about one image."""

    location: str  # for error messages: the file, and the line or record
    path: str  # as written: a path, a file name, an id or a URL
    labels: tuple[str, ...]
    split: str = ""  # as written
    has_regions: bool = False  # the labels belong to boxes, polygons or masks
    read_content: ContentReader | None = None  # set if the label file embeds the image


@dataclass(frozen=True)
class AnnotationSet:
    """The content of one label file. One that lists images without labels can still assign splits."""

    format: str
    annotations: list[Annotation]
    missing_labels_error: str | None = None  # set if no column is known to hold the labels
    candidate_labels: set[str] = field(default_factory=set)  # the values of the columns that might


@dataclass(frozen=True)
class LabelFile:
    """A candidate label file. Its content is untrusted, and is parsed at most once."""

    tree: FileTree
    path: str
    options: DatasetOptions
    is_explicit: bool  # the user named it, as the source or with --label-file

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        return get_suffix(self.path)

    @property
    def is_expected_to_hold_labels(self) -> bool:
        is_common_type = self.suffix in (".txt", *SPREADSHEET_SUFFIXES)
        pattern = STRICT_LABEL_FILE_NAME_PATTERN if is_common_type else LABEL_FILE_NAME_PATTERN
        return self.is_explicit or pattern.search(self.name) is not None

    @cached_property
    def content(self) -> bytes:
        if self.tree.get_size(self.path) > MAX_LABEL_FILE_BYTES:
            raise TooLargeError(
                f"{self.path} exceeds the limit of {MAX_LABEL_FILE_BYTES >> 20} MB for a label file."
            )
        with self.tree.open(self.path) as file:
            return file.read()

    @cached_property
    def text(self) -> str:
        try:
            return self.content.decode(json.detect_encoding(self.content))  # UTF-8, -16 or -32
        except UnicodeDecodeError as error:
            raise InvalidInputError(
                f"{self.path} is not a zip, a tar or Unicode text (byte {error.start}). "
                "Save a label file as UTF-8."
            ) from None

    @cached_property
    def document(self) -> Any:
        return parse_json(self.text, self.path)


type LabelReader = Callable[[LabelFile], AnnotationSet | None]  # None: the file has another format


def parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{location} is not valid JSON ({error}). Export it again.") from None
