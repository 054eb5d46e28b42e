"""Split a data set into the tasks of a continual-learning run."""

import itertools
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from dap_serve.errors import InvalidInputError
from dap_training.data.index import DatasetIndex, Example

TEST_STRIDE = 5  # without a test or validation split, every fifth image of a label is a test image


@dataclass(frozen=True)
class Preset:
    """How many labels a benchmark uses, and into how many tasks it divides them."""

    label_count: int
    task_count: int
    paper_epochs: int = 5
    excluded_labels: tuple[str, ...] = ()


PRESETS = {
    "cifar100": Preset(100, 10),
    "pets": Preset(35, 7, 30),
    "eurosat": Preset(10, 5),
    "resisc45": Preset(45, 9, 30),
    "cropdiseases": Preset(35, 7),
    "isic": Preset(6, 3, 30, excluded_labels=("df",)),
    "chestx": Preset(6, 2, 30),
    "imagenet-r": Preset(200, 10),
    "domainnet": Preset(345, 15),
    "domainnet69": Preset(345, 69),
}


def split_tasks(index: DatasetIndex, preset: Preset, seed: int) -> list[DatasetIndex]:
    """Return one index for each task, each with a test split. `seed=0` sorts the labels; others shuffle."""
    labels = [label for label in index.select_splits("train").labels if label not in preset.excluded_labels]
    if not preset.task_count <= preset.label_count <= len(labels):
        raise InvalidInputError(
            f"{index.name} has {len(labels)} labels, too few to divide {preset.label_count} labels into "
            f"{preset.task_count} tasks. Lower --tasks, or choose another --preset."
        )
    ordered_labels = np.array(labels[: preset.label_count], object)
    if seed:
        ordered_labels = np.random.default_rng(seed).permutation(ordered_labels)
    examples = index.examples if index.select_splits("test").examples else _assign_test_split(index)
    return [
        DatasetIndex(f"task{number:03d}", [example for example in examples if example.label in task_labels])
        for number, task_labels in enumerate(map(set, np.array_split(ordered_labels, preset.task_count)), 1)
    ]


def _assign_test_split(index: DatasetIndex) -> list[Example]:
    """Use the validation split as the test split, else hold out images by content hash."""
    if index.select_splits("validation").examples:
        return [
            replace(example, split="test") if example.split == "validation" else example
            for example in index.examples
        ]
    # Keyed by content, so that copies of a file get the same split.
    keys = [(example.label, example.hash_content()) for example in index.examples]
    test_keys = {
        key
        for _, label_keys in itertools.groupby(sorted(set(keys)), itemgetter(0))
        for key in list(label_keys)[TEST_STRIDE - 1 :: TEST_STRIDE]
    }
    return [
        replace(example, split="test") if key in test_keys else example
        for example, key in zip(index.examples, keys, strict=True)
    ]
