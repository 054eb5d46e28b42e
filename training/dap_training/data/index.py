"""The entry point for data sets: a source's labelled images and their splits. No image is decoded."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from dap_serve.errors import InvalidInputError, TooLargeError
from dap_serve.formats.checkpoint import MAX_IMAGES, MAX_LABELS
from dap_serve.image_files import has_image_suffix, is_ignored_name
from dap_serve.schemas.datasets import DatasetOptions, DatasetSummary, Split, SplitCounts
from dap_serve.utils.text import escape_surrogates
from dap_training.data.archives import open_archive
from dap_training.data.example import Example
from dap_training.data.label_formats.interface import SPREADSHEET_SUFFIXES
from dap_training.data.labels import check_labels_are_distinct, normalize_label
from dap_training.data.reader import ReadResult, read_named_file, read_tree
from dap_training.data.trees import DirectoryTree, LabelFileDirectory, describe_skipped

__all__ = ["DatasetIndex", "Example", "Source", "build_index", "read_index"]


@dataclass(frozen=True)
class DatasetIndex:
    name: str  # the default name of its task
    examples: list[Example]
    skipped: list[str] = field(default_factory=list)
    format: str = ""
    # For each image that a label file lists and the source lacks: its split, if the file states one.
    missing_image_splits: Sequence[Split | None] = ()

    @property
    def labels(self) -> list[str]:
        return sorted({example.label for example in self.examples})

    def select_splits(self, *splits: Split) -> DatasetIndex:
        return replace(self, examples=[example for example in self.examples if example.split in splits])

    def select_training_data(self) -> DatasetIndex:
        """Return the train and validation splits, without the files that are copies of a test image."""
        index = self.select_splits("train", "validation")
        if self.examples and not index.examples:
            raise InvalidInputError(
                f"{self.name} has only a test split, which is never trained on. Pass a source with "
                "training images, or --map-split test=train."
            )
        test_hashes = {example.hash_content() for example in self.select_splits("test").examples} - {""}
        examples, copied_names = [], []
        for example in index.examples:
            if test_hashes and example.hash_content() in test_hashes:
                copied_names.append(example.name)
            else:
                examples.append(example)
        skipped = self.skipped + describe_skipped(copied_names, "is a copy of a test image")
        return replace(self, examples=examples, skipped=skipped)

    def summarize(self) -> DatasetSummary:
        counts: dict[str, Counter[str]] = {label: Counter() for label in self.labels}
        for example in self.examples:
            counts[example.label][example.split] += 1
        labels = {label: SplitCounts(**split_counts) for label, split_counts in counts.items()}
        name, format_name = escape_surrogates(self.name), escape_surrogates(self.format)
        return DatasetSummary(name=name, format=format_name, labels=labels, skipped=self.skipped)


Source = str | PathLike[str] | DatasetIndex


def read_index(source: Source, options: DatasetOptions | None = None) -> DatasetIndex:
    """List the labelled images of `source`, as docs/datasets.md describes.

    Args:
        source: A directory, a zip, a tar or a label file. A `DatasetIndex` is returned unchanged.
        options: Settles what is ambiguous, such as the label column.

    Raises:
        InvalidInputError: The source is ambiguous, or is not a single-label classification set.
    """
    if isinstance(source, DatasetIndex):
        return source
    path, options = Path(source), options or DatasetOptions()
    if path.is_dir():
        return build_index(path.resolve().name, _read_directory(path, options), str(path))
    if not path.is_file():
        raise InvalidInputError(f"{path} does not exist. Pass a directory, a zip, a tar or a label file.")
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InvalidInputError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    if has_image_suffix(path):
        raise InvalidInputError(f"{path} is one image. Pass a directory, a zip, a tar or a label file.")
    if archive := open_archive(path, options.exclude):
        result = read_tree(archive, options)
    else:
        result = read_named_file(LabelFileDirectory(path.parent, options.exclude), path.name, options)
    return build_index(re.sub(r"\.tar$", "", path.stem), result, path.name)


def _read_directory(directory: Path, options: DatasetOptions) -> ReadResult:
    tree = DirectoryTree(directory, options.exclude)
    result = read_tree(tree, options)
    top_names = {path.partition("/")[0] for path in tree.paths}
    empty_names = [
        path.name
        for path in sorted(directory.iterdir())
        if path.is_dir() and not (path.name in top_names or is_ignored_name(path.name) or options.exclude)
    ]
    return replace(result, skipped=result.skipped + describe_skipped(empty_names, "holds no images"))


def build_index(name: str, result: ReadResult, source_name: str) -> DatasetIndex:
    """Normalize the labels, and apply the checks that every source shares."""
    if not result.examples:
        remedy = "Put each label's images in a directory, or add a CSV with the columns path and label."
        if any(".zip" in reason or ".tar" in reason for reason in result.skipped):
            remedy = "Unpack the archives that it contains."
        raise InvalidInputError(
            " ".join([f"{source_name} holds no labelled images.", *result.skipped[:2], remedy])
        )
    raw_labels = {example.label for example in result.examples}
    if len(raw_labels) > MAX_LABELS or len(result.examples) > MAX_IMAGES:
        raise TooLargeError(
            f"{source_name} has {len(raw_labels):,} labels and {len(result.examples):,} images, but a task's "
            f"limits are {MAX_LABELS:,} and {MAX_IMAGES:,}. Divide it into several tasks."
        )
    labels = {label: normalize_label(label) for label in raw_labels}
    examples = [
        example if labels[example.label] == example.label else replace(example, label=labels[example.label])
        for example in result.examples
    ]
    index = DatasetIndex(name, examples, result.skipped, result.format, result.missing_image_splits)
    check_labels_are_distinct(index.labels)
    train_labels, validation = index.select_splits("train").labels, index.select_splits("validation")
    if train_labels and validation.examples and set(train_labels).isdisjoint(validation.labels):
        example = validation.examples[0]
        raise InvalidInputError(
            f"The validation split of {source_name} has other labels than its train split, such as "
            f"{example.label!r} for {example.name}. Pass --exclude for its directory, or --map-label."
        )
    return index
