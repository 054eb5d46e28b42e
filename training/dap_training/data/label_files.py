"""Find a tree's label files, and merge their annotations into one label and split for each image."""

import posixpath
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from dap_serve.errors import InvalidInputError
from dap_serve.schemas.datasets import DatasetOptions, Split
from dap_training.data.example import ContentReader, Example
from dap_training.data.label_formats.interface import Annotation, AnnotationSet, LabelFile
from dap_training.data.label_formats.registry import READERS_BY_SUFFIX, read_label_file
from dap_training.data.label_formats.table import is_image_name
from dap_training.data.labels import parse_label_mapping, split_joined_labels
from dap_training.data.resolver import PathResolver
from dap_training.data.split_names import SplitNames, merge_splits
from dap_training.data.trees import DATA_SUFFIXES, FileTree, describe_skipped, get_suffix

MAX_FILES_PER_DIRECTORY = 100  # more JSON, XML or text files than this describe single images
IGNORED_NAME_PATTERN = re.compile(r"submission|^predictions?\b|^~\$", re.IGNORECASE)
# An image's file name anywhere, or a label column in a CSV's first line
LABEL_CONTENT_PATTERN = re.compile(
    rb"\.(jpe?g|png|bmp|tiff?|webp|heic)\b|\A[^\n{<]*\b(label|class)", re.IGNORECASE
)
MISSING_VALUE_PATTERN = re.compile(r"#N/A|#[A-Z/0]+[!?]|NaN|nan")  # from spreadsheets and pandas
SIDECAR_SUFFIXES = (".json", ".xml", ".txt")


def find_label_files(tree: FileTree, options: DatasetOptions) -> list[LabelFile]:
    """Return the files of `options.label_file`, else every file that may be a label file."""
    if options.label_file:
        return [LabelFile(tree, _find_named_file(tree, name), options, True) for name in options.label_file]
    paths = [path for path in tree.paths if get_suffix(path) in READERS_BY_SUFFIX]
    sidecar_counts = Counter(
        posixpath.dirname(path) for path in paths if get_suffix(path) in SIDECAR_SUFFIXES
    )
    return [
        LabelFile(tree, path, options, is_explicit=False)
        for path in paths
        if not IGNORED_NAME_PATTERN.search(posixpath.basename(path))
        and not (
            get_suffix(path) in SIDECAR_SUFFIXES
            and sidecar_counts[posixpath.dirname(path)] > MAX_FILES_PER_DIRECTORY
        )
    ]


def _find_named_file(tree: FileTree, name: str) -> str:
    name = posixpath.normpath(name.replace("\\", "/"))
    matches = [name] if name in tree.paths else [path for path in tree.paths if path.endswith(f"/{name}")]
    if len(matches) != 1:
        raise InvalidInputError(
            f"--label-file {name!r} matches {len(matches)} files. Pass one file's path within {tree.name}."
        )
    return matches[0]


@dataclass(slots=True)
class ListedImage:
    """Everything that the label files state about one image."""

    read_content: ContentReader
    split: Split | None = None
    sources: dict[str, tuple[LabelFile, Annotation]] = field(default_factory=dict)  # by label


@dataclass(frozen=True)
class UnusableFile:
    """A file that lists images, but whose labels or images were not found."""

    path: str
    error: str
    candidate_labels: set[str]


class AnnotationMerger:
    """Collects the annotations of several label files by image."""

    def __init__(self, tree: FileTree, options: DatasetOptions) -> None:
        self._tree, self._options, self._split_names = tree, options, SplitNames(options)
        self._resolver = PathResolver(tree, self._split_names)
        self._label_mapping = parse_label_mapping(options)
        self.images: dict[str, ListedImage] = {}
        self.formats: dict[str, str] = {}  # by path, of the files that were used
        self.unusable_files: list[UnusableFile] = []
        self.skipped: list[str] = []
        self.missing_image_splits: list[Split | None] = []

    def add_file(self, file: LabelFile, *, use_name_as_split: bool = True) -> None:
        """Read `file`. One that the user did not name is ignored unless it is about the tree's images."""
        try:
            content = read_label_file(file)
        except InvalidInputError:
            if self._options.label_level is None and _may_hold_labels(file):
                raise
            return
        if file.is_explicit and (not content or content.missing_labels_error):
            raise InvalidInputError(
                (content and content.missing_labels_error)
                or f"{file.path} is in no known label format. Pass a CSV with the columns path and label."
            )
        if content and (file.is_explicit or not self._is_class_list(content)):
            self._add_annotations(file, content, use_name_as_split)

    def _is_class_list(self, content: AnnotationSet) -> bool:
        """True for a table of class ids and names, whose ids could match images such as 1.jpg."""
        rows = content.annotations
        return (
            not any(is_image_name(row.path) or row.read_content for row in rows)
            and len({row.labels for row in rows}) == len(rows)
            and 2 * len(rows) < sum(get_suffix(path) not in DATA_SUFFIXES for path in self._tree.paths)
        )

    def _add_annotations(self, file: LabelFile, content: AnnotationSet, use_name_as_split: bool) -> None:
        directory = posixpath.dirname(file.path)
        name_split = self._split_names.parse_loose(posixpath.splitext(file.name)[0])
        file_split = merge_splits(name_split, self._resolver.get_split(file.path))
        missing_paths, missing_splits = [], []
        for row in content.annotations:
            row_split = self._split_names.parse_cell(row.split) if row.split else None
            path = (
                row.path
                if row.read_content
                else self._resolver.resolve(row, directory, row_split or file_split)
            )
            if path is None:
                missing_paths.append(row.path or row.location)
                missing_splits.append(row_split or (file_split if use_name_as_split else None))
                continue
            if row.split and not row_split:
                raise InvalidInputError(
                    f"{row.location} has the unknown split {row.split!r}. Pass --map-split "
                    f"'{row.split}=test' (or =validation, or =train), or --split-column '' to ignore splits."
                )
            inferred_split = merge_splits(
                file_split if use_name_as_split else None,
                None if row.read_content else self._resolver.get_split(path, next(iter(row.labels), None)),
            )
            if path not in self.images:
                self.images[path] = ListedImage(row.read_content or partial(self._tree.read_content, path))
            image = self.images[path]
            image.split = merge_splits(image.split, row_split or inferred_split)
            for label in row.labels:
                image.sources.setdefault(self._map_label(label, row), (file, row))

        if len(missing_paths) == len(content.annotations):
            self._add_file_without_images(file, content)
        elif content.missing_labels_error:
            self.unusable_files.append(
                UnusableFile(file.path, content.missing_labels_error, content.candidate_labels)
            )
        else:
            self.formats[file.path] = content.format
            self.skipped += describe_skipped(missing_paths, f"is listed in {file.path}, but is missing")
            self.missing_image_splits += missing_splits

    def _map_label(self, label: str, row: Annotation) -> str:
        label = unicodedata.normalize("NFC", label)
        if label not in self._label_mapping and MISSING_VALUE_PATTERN.fullmatch(label):
            raise InvalidInputError(
                f"{row.location} has the missing value {label!r} as its label. Fill it in, delete the row, "
                f"or pass --map-label '{label}={label}' if it is a label."
            )
        return self._label_mapping.get(label, label)

    def _add_file_without_images(self, file: LabelFile, content: AnnotationSet) -> None:
        first_path = next((row.path for row in content.annotations), None)
        error = (
            f"None of the images in {file.path} exists, such as {first_path!r}. They must be in the data "
            "set's directory or archive; URLs are not fetched. If the column is wrong, pass --path-column."
            if first_path is not None
            else f"{file.path} lists no images."
        )
        if file.is_explicit:
            raise InvalidInputError(error)
        labels = {label for row in content.annotations for label in row.labels}
        if labels and (file.is_expected_to_hold_labels or is_image_name(first_path or "")):
            self.unusable_files.append(UnusableFile(file.path, error, labels))

    def build_examples(self) -> list[Example]:
        """Return the images that have one label. Refuse detection and multi-label sets."""
        all_labels = {label for image in self.images.values() for label in image.sources}
        joined_labels = split_joined_labels(all_labels, set(self._label_mapping.values()))
        self._check_splits_are_complete()
        examples, multi_label_paths = [], []
        for path, image in self.images.items():
            self._check_no_regions(image)
            labels = [part for label in image.sources for part in joined_labels.get(label, [label])]
            if len(labels) == 1:
                examples.append(Example(path, labels[0], image.read_content, image.split or "train"))
            elif labels and self._options.skip_multi_label:
                multi_label_paths.append(path)
            elif labels:
                raise _create_multi_label_error(path, image, labels)
        self.skipped += describe_skipped(multi_label_paths, "has several labels")
        return examples

    def _check_no_regions(self, image: ListedImage) -> None:
        for _, row in image.sources.values():
            if row.has_regions and not self._options.ignore_regions:
                raise InvalidInputError(
                    f"{row.location} labels a box or a mask: this is a detection or segmentation data set, "
                    "not a classification one. Pass --ignore-regions to apply such labels to whole images."
                )

    def _check_splits_are_complete(self) -> None:
        """Beside train.csv, the images of a file such as extra.csv may well be held out."""
        splits_by_file: dict[str, set[Split | None]] = {}
        for image in self.images.values():
            for file, _ in image.sources.values():
                splits_by_file.setdefault(file.path, set()).add(image.split)
        train_file = next((path for path, splits in splits_by_file.items() if "train" in splits), None)
        for path, splits in splits_by_file.items():
            if train_file and splits == {None}:
                name = posixpath.dirname(path).rpartition("/")[2] if "metadata" in path else ""
                name = name or posixpath.splitext(posixpath.basename(path))[0]
                raise InvalidInputError(
                    f"{path} names no split, but {train_file} does. Pass --map-split '{name}=train' "
                    f"(or =validation, or =test), or --exclude {path!r}."
                )


def _may_hold_labels(file: LabelFile) -> bool:
    """Whether an unreadable file is an error in the data set, rather than an unrelated file beside it."""
    if file.is_expected_to_hold_labels or file.suffix == ".parquet":
        return True
    try:  # without NUL bytes, the pattern matches UTF-16 too
        return LABEL_CONTENT_PATTERN.search(file.content.replace(b"\0", b"")) is not None
    except InvalidInputError, OSError:
        return False


def _create_multi_label_error(path: str, image: ListedImage, labels: list[str]) -> InvalidInputError:
    files, rows = zip(*image.sources.values(), strict=True)
    remedy = "Pass --skip-multi-label to skip such images"
    if len({file.path for file in files}) > 1:
        remedy += ", or --label-file to choose one file"
    elif len(image.sources) == 1:
        label = next(iter(image.sources))
        remedy += f", or --map-label '{label}={label}' if that is one label"
    locations = "; ".join(dict.fromkeys(row.location for row in rows[:2]))
    return InvalidInputError(
        f"{path} has several labels, {labels[:5]} ({locations}), but a task needs one for each image. "
        f"{remedy}."
    )
