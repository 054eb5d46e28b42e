"""Label text: renaming, joined labels, and spellings that may or may not be one label."""

import re
import unicodedata
from collections.abc import Iterable

from dap_serve.errors import InvalidInputError
from dap_serve.formats.record import require_name
from dap_serve.schemas.datasets import DatasetOptions


def normalize_label(text: str) -> str:
    return require_name(text.strip())


def parse_label_mapping(options: DatasetOptions) -> dict[str, str]:
    pairs = (assignment.rpartition("=") for assignment in options.map_label)
    return {unicodedata.normalize("NFC", old.strip()): normalize_label(new) for old, _, new in pairs}


def split_joined_labels(labels: set[str], single_labels: set[str]) -> dict[str, list[str]]:
    """Return the parts of each label that joins others, such as `cat|dog` beside `cat`.

    Spaces and commas occur in ordinary labels, so they join only where every part is a label by itself.
    """
    joined_labels = {}
    for label in labels - single_labels:
        for separator, quantifier in ((r"\s*[|;]\s*", any), (r"\s*,\s*", all), (r"\s+", all)):
            parts = re.split(separator, label)
            if len(set(parts)) > 1 and quantifier(part in labels for part in parts):
                joined_labels[label] = parts
                break
    return joined_labels


def check_labels_are_distinct(labels: Iterable[str]) -> None:
    labels_by_key: dict[str, str] = {}
    for label in labels:
        text = unicodedata.normalize("NFKC", label).casefold()
        text = "".join(character for character in text if unicodedata.category(character) != "Cf")
        key = re.sub(r"^(\d+)\.0$", r"\1", " ".join(text.split()).rstrip(". 。"))
        if (other := labels_by_key.setdefault(key, label)) != label:
            cause = "case" if other.casefold() == label.casefold() else "character width, spacing or a period"
            raise InvalidInputError(
                f"The labels {other!r} and {label!r} differ only in {cause}. Pass --map-label "
                f"'{label}={other}' to merge them, or map one to a distinct name."
            )
