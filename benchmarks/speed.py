"""The latency of one image, from file to label, in dap-serve and in other runtimes, measured in turns.

Needs the stacks of accuracy.py. A baseline's accuracy also needs the linear head of frozen_baselines.py,
and is NaN without it. `--prepare` only converts the models of --baselines, which a measurement would
otherwise do first.
"""

import argparse
import math
import random
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np

from dap_serve import Classifier
from dap_serve.decision.statistics import l2_normalize
from dap_serve.formats.architecture import DEFAULT_BACKBONE
from dap_training.data.example import Example
from datasets import create_parser, get_result, print_result, read_joined_tasks
from runtime_baselines import BASELINES, PYTORCH_BASELINE, Baseline, load_baseline, preprocess_image
from stacks import disable_early_exits, get_head_path, open_run_stack
from timing import run_in_turns

CALIBRATION_IMAGES_PER_SET = 10
PRODUCT_NAMES = {True: "dap-serve", False: "dap-serve-no-exits"}  # by whether early exits are enabled


def sample_examples(data: Path, name: str, split: str, count: int) -> list[Example]:
    examples = read_joined_tasks(data, name).select_splits(split).examples
    return random.Random(0).sample(examples, min(count, len(examples)))


def load_baselines(arguments: argparse.Namespace) -> dict[str, Baseline]:
    calibration_paths = [
        example.read_content()
        for name in arguments.sets
        for example in sample_examples(arguments.data, name, "train", CALIBRATION_IMAGES_PER_SET)
    ]
    models = arguments.models or arguments.work / "baselines"
    return {
        name: load_baseline(name, arguments.backbone, models, calibration_paths)
        for name in arguments.baselines
    }


def classify_with_baseline(baseline: Baseline, head: dict[str, np.ndarray] | None, path: Path) -> str | None:
    features = l2_normalize(baseline(preprocess_image(path)))
    return head["labels"][(features @ head["weight"] + head["bias"]).argmax()] if head else None


def create_product(arguments: argparse.Namespace, name: str, has_exits: bool) -> Callable[[Path], str]:
    classifier = Classifier(open_run_stack(arguments.work, name, arguments.kind), device="cpu")
    if not has_exits:
        classifier.loader.snapshot = disable_early_exits(classifier.get_snapshot())
    return lambda path: classifier.predict([path])[0].label


def measure_set(
    arguments: argparse.Namespace, name: str, get_baselines: Callable[[], dict[str, Baseline]]
) -> dict:
    """Return each candidate's mean latency, its accuracy, and the latency ÷ the fastest baseline's."""
    head_path = get_head_path(arguments.work, name)
    head = dict(np.load(head_path)) if head_path.exists() else None
    examples = sample_examples(arguments.data, name, "test", arguments.images)
    candidates = {
        title: create_product(arguments, name, has_exits) for has_exits, title in PRODUCT_NAMES.items()
    } | {title: partial(classify_with_baseline, model, head) for title, model in get_baselines().items()}
    calls = run_in_turns(candidates, [example.read_content() for example in examples])
    results = {}
    for title in candidates:
        latencies, labels = zip(*calls[title], strict=True)
        accuracy = fmean(label == example.label for label, example in zip(labels, examples, strict=True))
        results[title] = {"ms": fmean(latencies), "accuracy": accuracy if all(labels) else math.nan}
    return add_ratios(results)


def add_ratios(results: dict[str, dict]) -> dict[str, dict]:
    baseline_ms = min(result["ms"] for title, result in results.items() if title in BASELINES)
    return {title: result | {"ratio": result["ms"] / baseline_ms} for title, result in results.items()}


def plot_results(results: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    points = sorted((result["ms"], 100 * result["accuracy"], title) for title, result in results.items())
    for rank, (*point, title) in enumerate(entry for entry in points if entry[2] != PYTORCH_BASELINE):
        axes.scatter(*point, s=70, color="#777" if title in BASELINES else "#1d5fd0")
        offset = 0, -16 if rank % 2 else 8  # alternates, so that the labels of neighbours do not overlap
        axes.annotate(title, point, offset, textcoords="offset points", ha="center")
    axes.set(xlabel="latency from file to label, ms", ylabel="mean accuracy, %")
    axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
    axes.margins(y=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = create_parser(__doc__, has_sets=True)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=BASELINES[:1])
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE, help="of the baselines")
    parser.add_argument("--models", type=Path, help="for the converted models; by default WORK/baselines")
    parser.add_argument("--prepare", action="store_true", help="convert the models, and measure nothing")
    parser.add_argument("--kind", choices=["default", "quick"], default="default")
    parser.add_argument("--images", type=int, default=100, help="test images of each set")
    arguments = parser.parse_args()
    get_baselines = cache(partial(load_baselines, arguments))
    if arguments.prepare:
        get_baselines()
        return
    set_results = [
        get_result(arguments, f"speed-{name}", measure_set, arguments, name, get_baselines)
        for name in arguments.sets
    ]
    means = {
        title: {
            metric: fmean(set_result[title][metric] for set_result in set_results)
            for metric in ("ms", "accuracy")
        }
        for title in set_results[0]
    }
    print_result("speed-mean", add_ratios(means))
    plot_results(means, arguments.work / "results/speed.png")


if __name__ == "__main__":
    main()
