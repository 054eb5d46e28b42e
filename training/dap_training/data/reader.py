"""Read a file tree's examples: from its label files where it has any, else from its directories."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from dap_serve.errors import InvalidInputError
from dap_serve.schemas.datasets import DatasetOptions, Split
from dap_training.data.example import Example
from dap_training.data.label_files import AnnotationMerger, find_label_files
from dap_training.data.label_formats.interface import LabelFile
from dap_training.data.labels import normalize_label, parse_label_mapping
from dap_training.data.layouts import LayoutReader, assign_by_level
from dap_training.data.split_names import SplitNames, is_generic_name, merge_splits
from dap_training.data.trees import FileTree, describe_skipped

DIRECTORY_FORMAT = "label directories"
MAX_LISTED_FILES = 3
PLACEHOLDER_PATTERN = re.compile("unknown|unlabel|unclassified|test", re.IGNORECASE)


@dataclass(frozen=True)
class ReadResult:
    examples: list[Example]
    skipped: list[str]
    format: str
    missing_image_splits: Sequence[Split | None] = ()


def read_named_file(tree: FileTree, path: str, options: DatasetOptions) -> ReadResult:
    """Read the one label file that the user passed as the source."""
    merger = AnnotationMerger(tree, options)
    merger.add_file(LabelFile(tree, path, options, is_explicit=True), use_name_as_split=False)
    examples = merger.build_examples()
    unlabelled_paths = [path for path, image in merger.images.items() if not image.sources]
    skipped = merger.skipped + describe_skipped(unlabelled_paths, "has no label")
    return ReadResult(examples, skipped, merger.formats[path], merger.missing_image_splits)


def read_tree(tree: FileTree, options: DatasetOptions) -> ReadResult:
    """Read a directory, an archive or an upload."""
    merger = AnnotationMerger(tree, options)
    for file in find_label_files(tree, options):
        merger.add_file(file)
    if merger.formats and options.label_level is None:
        return _read_with_label_files(tree, merger, options)
    image_paths, notes = _list_unlabelled_images(tree, merger, labelled_paths=set())
    try:
        examples = _read_directories(tree, image_paths, merger, options)
    except InvalidInputError:
        _check_unusable_files(merger, options, set())  # the likelier cause
        raise
    _check_unusable_files(merger, options, {example.label for example in examples})
    skipped = _describe_unused(image_paths, examples, "is in no label directory")
    return ReadResult(examples, skipped + notes, DIRECTORY_FORMAT)


def _read_with_label_files(tree: FileTree, merger: AnnotationMerger, options: DatasetOptions) -> ReadResult:
    examples, format_name = merger.build_examples(), _describe_formats(merger.formats)
    labelled_paths = {path for path, image in merger.images.items() if image.sources}
    image_paths, notes = _list_unlabelled_images(tree, merger, labelled_paths)
    # A label file for the test images alone leaves the training images to their directories, if any.
    if examples and all(example.split != "train" for example in examples):
        with suppress(InvalidInputError):
            if directory_examples := _read_directories(tree, image_paths, merger, options):
                examples, format_name = examples + directory_examples, f"{format_name} and {DIRECTORY_FORMAT}"
    embedded_paths = [path for path in merger.images if path not in tree.paths and path not in labelled_paths]
    skipped = _describe_unused(image_paths + embedded_paths, examples, "has no label")
    return ReadResult(examples, merger.skipped + skipped + notes, format_name, merger.missing_image_splits)


def _list_unlabelled_images(
    tree: FileTree, merger: AnnotationMerger, labelled_paths: set[str]
) -> tuple[list[str], list[str]]:
    """Return the images outside `labelled_paths`, and the reasons why the other files are skipped."""
    unusable_paths = [file.path for file in merger.unusable_files]
    known_paths = {*labelled_paths, *merger.formats, *unusable_paths}
    is_image_by_path = {path: tree.is_image(path) for path in tree.paths if path not in known_paths}
    other_paths = [path for path, is_image in is_image_by_path.items() if not is_image]
    notes = describe_skipped(unusable_paths, "labels no image") + describe_skipped(
        other_paths, "is not an image"
    )
    return [path for path, is_image in is_image_by_path.items() if is_image], notes + tree.skipped


def _describe_unused(paths: list[str], examples: list[Example], reason: str) -> list[str]:
    used_paths = {example.name for example in examples}
    return describe_skipped([path for path in paths if path not in used_paths], reason)


def _read_directories(
    tree: FileTree, image_paths: list[str], merger: AnnotationMerger, options: DatasetOptions
) -> list[Example]:
    split_names, label_mapping = SplitNames(options), parse_label_mapping(options)
    if options.label_level is None:
        assignments = LayoutReader(tree, image_paths, split_names).assign()
    else:
        assignments = list(assign_by_level(image_paths, options.label_level, split_names))
    labels = {name: normalize_label(name) for name in {name for _, name, _ in assignments} if name}
    train_names = {name for _, name, split in assignments if split in (None, "train")} - {None}
    # torchvision and Keras need a directory such as test/unknown/ even for unlabelled images.
    placeholders = {
        name
        for name in labels.keys() - train_names
        if train_names and (is_generic_name(name) or PLACEHOLDER_PATTERN.search(name))
    }
    examples = []
    for path, name, split in assignments:
        if name and not (split == "test" and name in placeholders):
            listed_split = merger.images[path].split if path in merger.images else None
            label = label_mapping.get(labels[name], labels[name])
            split = merge_splits(split, listed_split) or "train"
            examples.append(Example(path, label, partial(tree.read_content, path), split))
    return examples


def _check_unusable_files(
    merger: AnnotationMerger, options: DatasetOptions, directory_labels: set[str]
) -> None:
    """Refuse to use the directories' labels if a file appears to hold different ones."""
    if options.label_level is not None:
        return
    has_column_option = bool(options.label_column or options.path_column)
    for file in merger.unusable_files:
        disagrees = file.candidate_labels and not (
            directory_labels and directory_labels <= file.candidate_labels
        )
        if disagrees or options.label_column or not (directory_labels or file.path.endswith(".txt")):
            remedy = (
                f" To use the directories' labels, pass --exclude {file.path!r}." if directory_labels else ""
            )
            raise InvalidInputError(file.error + remedy)
    if has_column_option:
        raise InvalidInputError(
            "No label file has the columns of --path-column and --label-column. Name one with --label-file."
        )


def _describe_formats(formats_by_path: dict[str, str]) -> str:
    paths = list(formats_by_path)
    listed_paths = ", ".join(paths[:MAX_LISTED_FILES] + ["…"] * (len(paths) > MAX_LISTED_FILES))
    return f"{', '.join(dict.fromkeys(formats_by_path.values()))} ({listed_paths})"
