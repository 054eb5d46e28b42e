"""dap-serve, the paper's recipe, its ablations and other continual learners, on a subset of Split EuroSAT."""

import argparse
from functools import partial
from typing import get_args

import numpy as np
import timm
import torch
from torch import Tensor

from continual_learners import DualPrompt, Ewc, FineTuning, L2p, Lwf
from dap_serve.formats.architecture import Ablation
from dap_training.data.index import DatasetIndex
from dap_training.evaluation.experiment import ExperimentSettings, run_experiment
from dap_training.evaluation.metrics import compute_continual_metrics
from dap_training.recipes.trainer import select_device
from datasets import TINY_BACKBONE, add_model_arguments, create_parser, get_result, read_tasks
from frozen_baselines import predict_nearest_mean, predict_ranpac
from stacks import get_cache_directory

type LabelledImages = tuple[Tensor, Tensor]  # [n, 3, size, size] in [-1, 1], and label indices [n]

RECIPES = {
    "default": {},
    "quick": {"quick": True},
    "paper-main": {"recipe": "paper", "paper_variant": "main"},
    "paper-per-image": {"recipe": "paper"},
    **{ablation: {"recipe": "paper", "ablation": ablation} for ablation in get_args(Ablation)},
    **{f"prompts-{count}": {"recipe": "paper", "prompts": count} for count in (1, 5, 20)},
}
FROZEN_BASELINES = {"nearest-mean": predict_nearest_mean, "ranpac": predict_ranpac}
LEARNERS = {
    "joint": FineTuning,  # on all tasks at once
    "fine-tuning": FineTuning,
    "ewc": Ewc,
    "lwf": Lwf,
    "l2p": L2p,
    "dualprompt": DualPrompt,
}


def measure_recipe(arguments: argparse.Namespace, tasks: list[DatasetIndex], name: str) -> dict:
    options = RECIPES[name] | {"backbone": arguments.backbone, "size": arguments.size}
    if is_paper := "recipe" in options:
        options["epochs"] = arguments.paper_epochs
    run = partial(
        run_experiment,
        tasks,
        seed=0,
        work_directory=arguments.work / f"continual-{name}",
        device=arguments.device,
        cache=get_cache_directory(arguments.work),
    )
    result = run(ExperimentSettings(**options))
    report = compute_continual_metrics(result.accuracies)
    report["matching_accuracy"] = result.final.matching_accuracy
    report["task_incremental_accuracy"] = result.task_incremental_accuracy
    if is_paper:
        report["leaky_vote"] = run(ExperimentSettings(**options, leaky_vote=True)).average_accuracy
    return report


def read_tensors(tasks: list[DatasetIndex], split: str, size: int) -> list[LabelledImages]:
    """Return each task's images, on the default device. Label indices increase with the task."""
    label_names, tensors = [label for task in tasks for label in task.labels], []
    for task in tasks:
        examples = task.select_splits(split).examples
        pixels = torch.tensor(np.stack([example.read_pixels(size) for example in examples]))
        labels = torch.tensor([label_names.index(example.label) for example in examples])
        tensors.append((pixels.permute(0, 3, 1, 2) / 127.5 - 1, labels))
    return tensors


def join_tasks(tasks: list[LabelledImages]) -> LabelledImages:
    images, labels = zip(*tasks, strict=True)
    return torch.cat(images), torch.cat(labels)


def measure_baseline(arguments: argparse.Namespace, tasks: list[DatasetIndex], name: str) -> dict:
    device = select_device(arguments.device)
    vit = timm.create_model(arguments.backbone, pretrained=True, num_classes=0, img_size=arguments.size)
    vit = vit.to(device).eval()
    with device:
        train, test = (read_tensors(tasks, split, arguments.size) for split in ("train", "test"))
        if name in FROZEN_BASELINES:
            with torch.no_grad():
                (features, labels), (test_features, expected) = (
                    (vit(images).numpy(force=True), labels.numpy(force=True))
                    for images, labels in map(join_tasks, (train, test))
                )
            predicted = FROZEN_BASELINES[name](features, labels, test_features)
            return {"average_accuracy": np.mean(predicted == expected)}
        if name == "joint":
            train, test = [join_tasks(train)], [join_tasks(test)]
        torch.manual_seed(0)
        learner, accuracies = LEARNERS[name](vit, sum(len(task.labels) for task in tasks), len(train)), []
        for task_count, (images, labels) in enumerate(train, 1):
            learner.train_task(images, labels, arguments.epochs)
            accuracies.append([learner.compute_accuracy(*task) for task in test[:task_count]])
        return compute_continual_metrics(accuracies)


def main() -> None:
    parser = create_parser(__doc__, parts=[*RECIPES, *FROZEN_BASELINES, *LEARNERS])
    add_model_arguments(parser)
    parser.add_argument("--epochs", type=int, default=5, help="of the other learners")
    parser.add_argument("--paper-epochs", type=int, default=20, help="of the paper's recipe")
    parser.set_defaults(backbone=TINY_BACKBONE, size=96, images=80)
    arguments = parser.parse_args()
    tasks = read_tasks(arguments.data, "eurosat", max_images=arguments.images)
    for name in arguments.parts:
        measure = measure_recipe if name in RECIPES else measure_baseline
        get_result(arguments, f"continual-{name}", measure, arguments, tasks, name)


if __name__ == "__main__":
    main()
