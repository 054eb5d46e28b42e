"""The benchmarks' data sets and their continual splits, and the arguments and result files of a script.

docs/accuracy.md gives the sources of the data sets.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from dap_serve.formats.architecture import DEFAULT_BACKBONE
from dap_training.data.index import DatasetIndex, read_index
from dap_training.data.task_splits import PRESETS, Preset, split_tasks

SPLITS = {
    "cifar100": PRESETS["cifar100"],
    "eurosat": PRESETS["eurosat"],
    "plantvillage15": Preset(15, 3),
    "pets": PRESETS["pets"],
    "isic2018": PRESETS["isic"],
}
TINY_BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# These select which results to compute, and do not affect their values.
SELECTION_ARGUMENTS = {"data", "work", "sets", "seeds", "parts", "force"}


def read_tasks(data: Path, name: str, seed: int = 0, max_images: int | None = None) -> list[DatasetIndex]:
    """Return the tasks of the set `name`, with at most `max_images` training images per label."""
    tasks = split_tasks(read_index(data / name), SPLITS[name], seed)
    return [limit_images(task, max_images, unlimited_split="test") for task in tasks]


def read_joined_tasks(data: Path, name: str, max_images: int | None = None) -> DatasetIndex:
    """Return all tasks of the set `name` as one task."""
    tasks = read_tasks(data, name, max_images=max_images)
    return DatasetIndex(name, [example for task in tasks for example in task.examples])


def limit_images(index: DatasetIndex, max_images: int | None, unlimited_split: str = "") -> DatasetIndex:
    """Keep the first `max_images` of each label in each split, or all if it is None."""
    groups = defaultdict(list)
    for example in index.examples:
        groups[example.split, example.label].append(example)
    kept = (group if split == unlimited_split else group[:max_images] for (split, _), group in groups.items())
    return replace(index, examples=[example for group in kept for example in group])


def select_labels(index: DatasetIndex, labels: Collection[str]) -> DatasetIndex:
    return replace(index, examples=[example for example in index.examples if example.label in labels])


def create_parser(
    description: str | None, *, parts: Collection[str] = (), has_sets: bool = False
) -> argparse.ArgumentParser:
    """Return a parser with `--parts` to choose among `parts`, and with `--sets` if `has_sets`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds <set>/{train,test}/<label>/<image>")
    parser.add_argument("work", type=Path, help="for stacks, caches and results; a second run resumes")
    parser.add_argument("--force", action="store_true", help="measure again where a result is saved")
    if parts:
        parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    if has_sets:
        parser.add_argument("--sets", nargs="+", choices=list(SPLITS), default=list(SPLITS))
    return parser


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE, help="a timm model")
    parser.add_argument("--size", type=int, help="of the input, in pixels")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default a GPU, if there is one")
    parser.add_argument("--images", type=int, help="the maximum training images per label; by default all")


def get_result(arguments: argparse.Namespace, name: str, measure: Callable[..., Any], *inputs: Any) -> Any:
    """Print and return `measure(*inputs)`, which WORK/results/`name`.json caches for these `arguments`."""
    path = arguments.work / "results" / f"{name}.json"
    options = {key: str(value) for key, value in vars(arguments).items() if key not in SELECTION_ARGUMENTS}
    saved = json.loads(path.read_text()) if path.exists() and not arguments.force else {}
    if saved.get("options") != options:
        path.parent.mkdir(parents=True, exist_ok=True)
        saved = {"options": options, "result": measure(*inputs)}
        path.write_text(json.dumps(saved, indent=1, default=float))
    print_result(name, saved["result"])
    return saved["result"]


def print_result(name: str, result: Any) -> None:
    """Print `result` as one line of JSON, with 4 decimals."""
    rounded = json.loads(json.dumps(result, default=float), parse_float=lambda text: round(float(text), 4))
    print(name, json.dumps(rounded, ensure_ascii=False), flush=True)
