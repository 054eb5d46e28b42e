"""Which directory names, file names and cell values name a split."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from dap_serve.errors import InvalidInputError
from dap_serve.schemas.datasets import DatasetOptions, Split

SPLIT_PRECEDENCE: tuple[Split | None, ...] = (None, "train", "validation", "test")
SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "eval", "evaluation"), "test"),
}
# In a path, `holdout` is a test split. A split column must be exact, so it needs --map-split.
PATH_SPLIT_WORDS: dict[str, Split] = SPLIT_WORDS | {"holdout": "test", "heldout": "test"}
# Words that say nothing about an image's class.
GENERIC_WORDS = frozenset(
    [
        "data",
        "dataset",
        "datasets",
        "set",
        "sets",
        "split",
        "subset",
        "part",
        "batch",
        "fold",
        "image",
        "images",
        "img",
        "imgs",
        "jpeg",
        "jpg",
        "png",
        "jpegimages",
        "photos",
        "pictures",
        "files",
    ]
)
NEGATIONS = frozenset({"no", "not", "non"})
JOINED_WORDS_PATTERN = re.compile(f"({'|'.join(PATH_SPLIT_WORDS)})({'|'.join(sorted(GENERIC_WORDS))})\\b")


@lru_cache(maxsize=4096)
def extract_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words that are not generic: ("seg", "train") for `segTrain_set2`."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", unicodedata.normalize("NFKC", name)).lower()
    text = JOINED_WORDS_PATTERN.sub(r"\1", re.sub(r"\b(hold|held) out\b", r"\1out", text))
    return tuple(word for word in text.split() if word not in GENERIC_WORDS)


def is_generic_name(name: str) -> bool:
    """True for `images` and `data_part2`, but not for a number, which may be a label."""
    return not extract_words(name) and any(map(str.isalpha, name))


def merge_splits(*splits: Split | None) -> Split | None:
    """Return the most held-out split, so that an image with any claim to be a test image is one."""
    return max(splits, key=SPLIT_PRECEDENCE.index, default=None)


class SplitNames:
    """Recognizes split names, including those of `options.map_split`."""

    def __init__(self, options: DatasetOptions) -> None:
        self._mapping: dict[str, Split] = {}
        for assignment in options.map_split:
            name, _, split = assignment.rpartition("=")
            if split.lower() not in SPLIT_WORDS:
                raise InvalidInputError(
                    f"--map-split {assignment!r} must end in =train, =validation or =test."
                )
            self._mapping[name.casefold()] = SPLIT_WORDS[split.lower()]

    def parse_exact(self, name: str) -> Split | None:
        """Parse a name that is nothing but a split, such as `val`, `Test Set` or `train2017`."""
        return self.parse_loose(name) if len(extract_words(name)) == 1 else self._mapping.get(name.casefold())

    def parse_loose(self, name: str, split_words: dict[str, Split] = PATH_SPLIT_WORDS) -> Split | None:
        """Parse a name that contains one split among other words, such as `seg_train`."""
        if mapped_split := self._mapping.get(name.casefold()):
            return mapped_split
        words = extract_words(name)
        splits = {self._mapping.get(word, split_words[word]) for word in words if word in split_words}
        return splits.pop() if len(splits) == 1 and NEGATIONS.isdisjoint(words) else None

    def parse_cell(self, value: str) -> Split | None:
        return self.parse_loose(value, SPLIT_WORDS)

    def parse_siblings(self, names: Iterable[str]) -> dict[str, Split]:
        """Return the sibling directories that are splits.

        A name with other words is one only beside a different split with the same other words:
        `seg_train` beside `seg_test`, but not `freight_train` beside `passenger_train` or `test_tube`.
        """
        splits: dict[str, Split] = {}
        groups: dict[tuple[str, ...], dict[str, Split]] = {}
        for name in names:
            if split := self.parse_exact(name):
                splits[name] = split
            elif split := self.parse_loose(name):
                other_words = tuple(word for word in extract_words(name) if word not in PATH_SPLIT_WORDS)
                groups.setdefault(other_words, {})[name] = split
        for group in groups.values():
            if len(set(group.values())) > 1:
                splits |= group
        return splits
