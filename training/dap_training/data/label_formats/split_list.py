"""Text files that list one split's images, such as Food-101's meta/test.txt. They assign no labels."""

import re

from dap_training.data.label_formats.interface import Annotation, AnnotationSet, LabelFile
from dap_training.data.split_names import SplitNames


def read_split_list(file: LabelFile) -> AnnotationSet | None:
    """Read a path or an id from each line, without the class numbers that may follow it."""
    if file.is_explicit or SplitNames(file.options).parse_loose(file.name) not in ("validation", "test"):
        return None
    annotations = [
        Annotation(f"{file.path}, line {number}", re.split(r"\t| -?\d+(?= |$)", line.strip())[0], ())
        for number, line in enumerate(file.text.splitlines(), 1)
    ]
    return AnnotationSet("split list", annotations, f"{file.path} has no labels.")
