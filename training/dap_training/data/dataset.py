"""A task's usable images: deduplicated, ordered by a hash of their pixels, and split for validation."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from dap_serve.errors import InvalidInputError
from dap_serve.formats.base import Tensors
from dap_training.cache import compute_fingerprint
from dap_training.data.encoder import Encoder
from dap_training.data.index import DatasetIndex, Example

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_IMAGES = 1000


@dataclass(frozen=True)
class Dataset:
    id: str
    label_names: list[str]
    examples: list[Example]
    labels: np.ndarray  # [n]
    is_validation: np.ndarray  # [n]
    skipped: list[str]

    def select_examples(self, rows: np.ndarray) -> list[Example]:
        return [self.examples[row] for row in rows]

    def interleave_labels(self, mask: np.ndarray) -> np.ndarray:
        """Return the rows in `mask` in round-robin order of their labels, so that any prefix is balanced."""
        rows = np.flatnonzero(mask)
        ranks = np.zeros(len(rows), int)
        for label in np.unique(self.labels[rows]):
            has_label = self.labels[rows] == label
            ranks[has_label] = np.arange(has_label.sum())
        return rows[np.argsort(ranks, kind="stable")]


def read_dataset(
    index: DatasetIndex, encoder: Encoder, generator: Tensors | None, seed: int
) -> tuple[Dataset, np.ndarray]:
    """Decode each image once. Return the data set and its features under `generator`, empty without one."""

    def process(pixels: np.ndarray) -> list[tuple[str, np.ndarray]]:
        features = encoder.compute_features(pixels, generator) if generator else np.empty((len(pixels), 0))
        return list(zip(map(compute_fingerprint, pixels), features, strict=True))

    duplicates: dict[str, list[Example]] = defaultdict(list)  # by the fingerprint of the pixels
    features, skipped = {}, list(index.skipped)
    for result, example in zip(
        encoder.map_images(index.examples, "Reading images", process), index.examples, strict=True
    ):
        if isinstance(result, InvalidInputError):
            skipped.append(str(result))
        else:
            duplicates[result[0]].append(example)
            features[result[0]] = result[1]

    unique: dict[str, Example] = {}
    for fingerprint in sorted(
        duplicates, key=lambda fingerprint: compute_fingerprint(str(seed), fingerprint)
    ):
        first, *others = sorted(duplicates[fingerprint], key=lambda example: example.split != "train")
        if conflicting := next((example for example in others if example.label != first.label), None):
            skipped.append(f"{first.name} and {conflicting.name} are one image under two labels.")
        else:
            skipped += [f"{example.name} is a copy of {first.name}." for example in others]
            unique[fingerprint] = first
    if not unique:
        cause = skipped[-1] if skipped else "It has only a test split."
        raise InvalidInputError(f"{index.name} has no usable image. {cause}")
    examples = list(unique.values())
    label_indices = {
        name: position for position, name in enumerate(sorted({example.label for example in examples}))
    }
    skipped += [
        f"The label {label!r} has no usable image." for label in index.labels if label not in label_indices
    ]
    labels = np.array([label_indices[example.label] for example in examples])
    is_validation = _choose_validation_images(
        labels, np.array([example.split == "validation" for example in examples])
    )
    dataset_id = compute_fingerprint(str(seed), *unique, labels, is_validation)
    dataset = Dataset(dataset_id, list(label_indices), examples, labels, is_validation, skipped)
    return dataset, np.stack([features[fingerprint] for fingerprint in unique])


def _choose_validation_images(labels: np.ndarray, in_validation_split: np.ndarray) -> np.ndarray:
    """Use the source's validation split, else a fraction of each label. Each keeps training images."""
    is_validation, max_count = (
        np.zeros(len(labels), bool),
        max(MAX_VALIDATION_IMAGES // (labels.max() + 1), 2),
    )
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        if 0 < in_validation_split[rows].sum() < len(rows):
            is_validation[rows] = in_validation_split[rows]
        else:
            is_validation[rows[: min(round(VALIDATION_FRACTION * len(rows)), max_count)]] = True
    return is_validation
