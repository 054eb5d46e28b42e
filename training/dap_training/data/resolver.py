"""Find the file that a label file refers to by a path, a file name, an id or a URL. No URL is fetched."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from urllib.parse import parse_qs, unquote

from dap_serve.errors import InvalidInputError
from dap_serve.schemas.datasets import Split
from dap_training.data.label_formats.interface import Annotation
from dap_training.data.layouts import MAX_DEPTH, Directory, find_directory_splits
from dap_training.data.split_names import SplitNames, merge_splits
from dap_training.data.trees import DATA_SUFFIXES, FileTree, get_suffix

URL_PATTERN = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://|/data/(upload|local-files)/")
UPLOAD_PREFIX_PATTERN = re.compile(r"[0-9a-f]{8}-")  # Label Studio prepends it to an uploaded file's name

type PathKey = tuple[str, ...]
type NameConverter = Callable[[str], str]


def _create_key(path: str) -> PathKey:
    """Return the components, without what differs between systems: case, Unicode form, escaped spaces."""
    text = unicodedata.normalize("NFC", path).casefold().replace(" ", "_")
    return tuple(part for part in text.split("/") if part not in ("", ".", ".."))


def _remove_extension(name: str) -> str:
    return posixpath.splitext(name)[0]


def _convert_to_number(name: str) -> str:
    """A spreadsheet saves the id 007 as 7, and pandas may write 7.0."""
    stem = _remove_extension(name)
    return (stem.lstrip("0") or "0") if stem.isdecimal() else ""


def _convert_to_path(reference: str) -> str:
    if not URL_PATTERN.match(reference):
        return reference.replace("\\", "/")
    location, _, query = reference.partition("?")
    # Label Studio serves local storage as /data/local-files/?d=PATH.
    return parse_qs(query).get("d", [unquote(location)])[0].replace("\\", "/")


class PathResolver:
    def __init__(self, tree: FileTree, split_names: SplitNames) -> None:
        self._tree, self._split_names = tree, split_names
        self._suffix_indices: dict[tuple[int, NameConverter], dict[PathKey, list[str]]] = {}
        self._parse_loose = cache(split_names.parse_loose)

    def resolve(self, annotation: Annotation, base_directory: str, split: Split | None) -> str | None:
        """Return the tree's path for `annotation`, or None if the file is missing.

        The exact path from `base_directory` wins, then the longest common path suffix. Ties are settled by
        a parent directory named as the label, by `base_directory` and by `split`, or else refused.
        """
        reference = _convert_to_path(annotation.path)
        for spelling in (annotation.path, reference):
            if path := self._tree.find_file(posixpath.join(base_directory, spelling)):
                return path
        if not (key := _create_key(reference)[-MAX_DEPTH:]):
            return None
        candidates = self._match(key, annotation)
        if not candidates and (prefix := UPLOAD_PREFIX_PATTERN.match(key[-1])) and "upload" in key:
            candidates = self._match((key[-1][prefix.end() :],), annotation)
        if len(candidates) > 1:
            candidates = [path for path in candidates if path.startswith(f"{base_directory}/")] or candidates
            candidates = [path for path in candidates if self.get_split(path) == split] or candidates
        if len(candidates) > 1:
            raise InvalidInputError(
                f"{annotation.location}: {annotation.path!r} matches both {candidates[0]} and "
                f"{candidates[1]}. Write the full path, or pass --exclude for one of the directories."
            )
        return candidates[0] if candidates else None

    def get_split(self, path: str, label: str | None = None) -> Split | None:
        """Return the split that the directories of `path` name. A directory named `label` is no split."""
        if path.startswith("/") or ":" in path[:2]:  # outside the tree
            return None
        directory = posixpath.dirname(path)
        names = directory.split("/")
        splits = {level: split for level, name in enumerate(names, 1) if (split := self._parse_loose(name))}
        if not all(self._split_names.parse_exact(names[level - 1]) for level in splits):
            splits = self._directory_splits.get(directory, {})  # depends on siblings, so it lists the tree
        return merge_splits(*(split for level, split in splits.items() if names[level - 1] != label))

    def _match(self, key: PathKey, annotation: Annotation) -> list[str]:
        convert: NameConverter = str
        if key[-1:] not in self._get_suffix_index(1, convert):
            convert = _remove_extension
            if key[-1:] not in self._get_suffix_index(1, convert) and re.fullmatch(r"\d+(\.0+)?", key[-1]):
                convert, key = _convert_to_number, (*key[:-1], _convert_to_number(key[-1]))
        candidates = self._get_suffix_index(1, convert).get(key[-1:], [])
        for length in range(2, len(key) + 1):
            if not (longer_matches := self._get_suffix_index(length, convert).get(key[-length:])):
                # cat/1.jpg is missing if cat/ exists, whatever other directory has a 1.jpg.
                if length == 2 and key[-2] in self._directory_names:
                    return []
                break
            candidates = longer_matches
            if len(candidates) == 1:
                break
        if len(candidates) > 1 and len(key) == 1 and annotation.labels:
            label_key = (*_create_key(annotation.labels[0])[-1:], *key)
            return self._get_suffix_index(2, convert).get(label_key, candidates)
        return candidates

    def _get_suffix_index(self, length: int, convert: NameConverter) -> dict[PathKey, list[str]]:
        """Group the paths by their last `length` components; `convert` is applied to the file name."""
        if (length, convert) not in self._suffix_indices:
            index = self._suffix_indices[length, convert] = defaultdict(list)
            for path, key in self._keys.items():
                index[(*key[-length:-1], convert(key[-1]))].append(path)
        return self._suffix_indices[length, convert]

    @cached_property
    def _keys(self) -> dict[str, PathKey]:
        return {path: _create_key(path) for path in self._tree.paths if get_suffix(path) not in DATA_SUFFIXES}

    @cached_property
    def _directory_names(self) -> set[str]:
        return {key[-2] for key in self._keys.values() if len(key) > 1}

    @cached_property
    def _directory_splits(self) -> dict[str, dict[int, Split]]:
        return find_directory_splits(Directory.from_paths(self._tree.paths), self._split_names)
