"""Labels and splits from directory names."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from dap_serve.errors import InvalidInputError
from dap_serve.schemas.datasets import Split
from dap_training.data.split_names import SplitNames, extract_words, is_generic_name, merge_splits
from dap_training.data.trees import DirectoryTree, FileTree, get_suffix

MAX_DEPTH = 100
DATE_PATTERN = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")
ANNOTATION_WORDS = frozenset({"mask", "masks", "labels", "annotations", "segmentation"})
# Exact split names that are also ordinary labels: train beside bus, valid beside invalid.
LABEL_LIKE_SPLIT_NAMES = frozenset({"train", "training", "valid", "dev"})

type Assignment = tuple[str, str | None, Split | None]  # an image's path, label and split


@dataclass
class Directory:
    """A directory that has images at some depth."""

    path: str = ""
    images: list[str] = field(default_factory=list)
    children: dict[str, Directory] = field(default_factory=dict)

    @classmethod
    def from_paths(cls, image_paths: Iterable[str]) -> Directory:
        root = cls()
        for path in image_paths:
            directory, names = root, path.split("/")[:-1]
            if len(names) > MAX_DEPTH:
                raise InvalidInputError(f"{path[:80]}… exceeds the limit of {MAX_DEPTH} directory levels.")
            for name in names:
                if name not in directory.children:
                    directory.children[name] = cls(posixpath.join(directory.path, name))
                directory = directory.children[name]
            directory.images.append(path)
        return root

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def level(self) -> int:
        return self.path.count("/") + 1 if self.path else 0

    def walk(self) -> Iterator[Directory]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def has_branches(self) -> bool:
        return any(len(directory.children) > 1 for directory in self.walk())


def find_directory_splits(root: Directory, split_names: SplitNames) -> dict[str, dict[int, Split]]:
    """Map each directory's path to the split directories among it and its ancestors, by level."""
    splits_by_path: dict[str, dict[int, Split]] = {root.path: {}}
    for directory in root.walk():
        inherited, splits = splits_by_path[directory.path], split_names.parse_siblings(directory.children)
        for name, child in directory.children.items():
            splits_by_path[child.path] = (
                inherited | {child.level: splits[name]} if name in splits else inherited
            )
    return splits_by_path


def assign_by_level(image_paths: list[str], level: int, split_names: SplitNames) -> Iterator[Assignment]:
    """Take each label from the directory at `level`: 1 is the top, and -1 the image's parent."""
    if level == 0:
        raise InvalidInputError(
            "--label-level must not be 0: 1 is the top directory, and -1 an image's parent."
        )
    root = Directory.from_paths(image_paths)
    splits_by_path = find_directory_splits(root, split_names)
    for directory in root.walk():
        label_level = level if level > 0 else directory.level + 1 + level
        label = directory.path.split("/")[label_level - 1] if 1 <= label_level <= directory.level else None
        splits_by_level = splits_by_path[directory.path]
        splits = [split for split_level, split in splits_by_level.items() if split_level != label_level]
        yield from ((path, label, merge_splits(*splits)) for path in directory.images)


class LayoutReader:
    """Infers the level of the labels, by descending through wrapper and split directories."""

    def __init__(self, tree: FileTree, image_paths: list[str], split_names: SplitNames) -> None:
        self._tree, self._split_names = tree, split_names
        self._root = Directory.from_paths(image_paths)
        self._splits_by_path = find_directory_splits(self._root, split_names)

    def assign(self) -> list[Assignment]:
        assignments = list(self._descend(self._root, None, frozenset()))
        labels = {label for _, label, _ in assignments if label}
        if labels and all(map(self._is_unlikely_label, labels)):
            path, label = next((path, label) for path, label, _ in assignments if label)
            self._refuse_unlabelled(sorted(labels), path.split("/").index(label) + 1)
        return assignments

    def _descend(
        self, directory: Directory, split: Split | None, known_labels: frozenset[str]
    ) -> Iterator[Assignment]:
        yield from ((path, None, split) for path in directory.images)
        children = list(directory.children.values())
        splits = self._split_names.parse_siblings(directory.children)
        nested_splits = {splits[child.name] for child in children if child.name in splits and child.children}
        if len(children) == 1 and not splits and self._is_wrapper(children[0], split, known_labels):
            yield from self._descend(children[0], split, known_labels)
        elif (nested_splits and len(splits) == len(children)) or ("train" in nested_splits and not split):
            yield from self._descend_splits(directory, splits, split)
        elif split and len(children) == 1 and splits and children[0].name not in known_labels:
            yield from ((path, None, split) for path in children[0].images)  # test/test/1.jpg
        else:
            yield from self._assign_labels(directory, splits, split)

    def _is_wrapper(self, directory: Directory, split: Split | None, known_labels: frozenset[str]) -> bool:
        """Whether an only child contains the labels, or is the only label."""
        if not directory.children or directory.name in known_labels:
            return False
        if directory.has_branches():
            if all(map(DATE_PATTERN.fullmatch, directory.children)) and not is_generic_name(directory.name):
                if split:
                    return False
                if isinstance(self._tree, DirectoryTree):
                    self._refuse_level(directory, "holds directories that are named as dates")
            if 2 * len(directory.images) >= sum(len(child.images) for child in directory.walk()):
                self._refuse_level(directory, "holds as many images as its subdirectories")
            return True
        if directory.images:
            return False
        # A chain of only children. An archive has its own directory at the top; a directory does not.
        return (
            not (split or isinstance(self._tree, DirectoryTree))
            or self._is_unlikely_label(directory.name)
            or self._split_names.parse_loose(directory.name) is not None
            or directory.name in directory.children
        )

    def _descend_splits(
        self, directory: Directory, splits: dict[str, Split], outer_split: Split | None
    ) -> Iterator[Assignment]:
        known_labels = frozenset(
            label
            for name in splits
            if len(directory.children[name].children) > 1
            for label in directory.children[name].children
        )
        for name, child in directory.children.items():
            # Beside an exact split, test_hard/LABEL is a split too.
            if split := splits.get(name) or (self._split_names.parse_loose(name) if child.children else None):
                yield from self._descend(child, merge_splits(split, outer_split), known_labels)
            elif len(set(splits.values())) > 1 and not child.has_branches():
                yield from ((path, None, None) for inner in child.walk() for path in inner.images)
            else:
                raise InvalidInputError(
                    f"{self._tree.name} has {child.path!r} beside the split {next(iter(splits))!r}, but it "
                    f"is not a split. Pass --exclude {child.path!r} or --map-split '{name}=test', or "
                    f"--label-level {child.level} if both are labels."
                )

    def _assign_labels(
        self, directory: Directory, splits: dict[str, Split], split: Split | None
    ) -> Iterator[Assignment]:
        children = directory.children
        if splits and len(splits) == len(children) and not split:
            self._refuse_unlabelled(list(children), directory.level + 1)
        loose_splits = {self._split_names.parse_loose(name) for name in children}
        if not split and None not in loose_splits and len(loose_splits) > 1 and not splits:
            first_child = next(iter(children.values()))
            if all(child.children for child in children.values()):
                self._refuse_level(first_child, "and its siblings may be splits (see --map-split) or labels")
        for name, child in children.items():
            if name in splits and child.children and child.children.keys() <= children.keys() - {name}:
                yield from self._descend(child, merge_splits(split, splits[name]), frozenset(children))
                continue
            if name in splits and not split and name.lower() not in LABEL_LIKE_SPLIT_NAMES:
                raise InvalidInputError(
                    f"{child.path!r} in {self._tree.name} may be a split or a label. Pass --exclude "
                    f"{child.path!r} if it is a split, or --label-level {child.level} if it is a label."
                )
            self._check_label_directory(child)
            for inner in child.walk():
                splits_by_level = self._splits_by_path[inner.path]
                inner_splits = [splits_by_level[level] for level in splits_by_level if level > child.level]
                yield from ((path, name, merge_splits(split, *inner_splits)) for path in inner.images)

    def _check_label_directory(self, directory: Directory) -> None:
        if re.fullmatch("images?|imgs?|data(set)?", directory.name.lower()) and len(directory.children) > 1:
            self._refuse_level(directory, "may be a label or contain the labels (--exclude its siblings)")
        for name in self._split_names.parse_siblings(directory.children):
            if len(directory.children[name].children) > 1:
                self._refuse_level(directory, "may be a label or a data set with its own splits", step=2)

    def _is_unlikely_label(self, name: str) -> bool:
        if re.fullmatch(r"(part|batch)[\W_]*\d*", name.lower()):  # may be a manufactured part
            return False
        words = set(extract_words(name))
        return is_generic_name(name) or (bool(words) and words <= ANNOTATION_WORDS)

    def _refuse_level(self, directory: Directory, cause: str, step: int = 1) -> NoReturn:
        raise InvalidInputError(
            f"The labels of {self._tree.name} are ambiguous: {directory.path!r} {cause}. Pass --label-level "
            f"{directory.level} if it is a label, or --label-level {directory.level + step} if the labels "
            "are inside it."
        )

    def _refuse_unlabelled(self, names: list[str], level: int) -> NoReturn:
        sidecar_count = sum(get_suffix(path) in (".txt", ".xml", ".json") for path in self._tree.paths)
        cause = "has no label file and no label directories"
        if any("mask" in name.lower() for name in names):
            cause = "is a segmentation data set, with masks and no labels for whole images"
        elif sidecar_count > 1 and 2 * sidecar_count >= sum(len(d.images) for d in self._root.walk()):
            cause = "has an annotation file for each image, as a YOLO or Pascal VOC detection data set does"
        raise InvalidInputError(
            f"{self._tree.name} {cause}: its images are in {', '.join(map(repr, names[:3]))}. Add a CSV with "
            f"the columns path and label, or pass --label-level {level} if those directories are the labels."
        )
