"""The plots of an experiment."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from dap_export.graphs.base_graphs import load_vit
from dap_serve.errors import InvalidInputError
from dap_serve.model.generator import Prompts
from dap_serve.stack.stack import Stack
from dap_training.cache import compute_fingerprint
from dap_training.data.index import DatasetIndex
from dap_training.evaluation.experiment import ExperimentResults

MAX_PLOTTED_IMAGES = 300


def plot_accuracy(results: ExperimentResults, path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    curve, grid = figure.subplots(1, 2)
    task_count = len(results.runs[0].accuracies)
    for run in results.runs:
        curve.plot(
            range(1, task_count + 1),
            [100 * np.mean(row) for row in run.accuracies],
            "o-",
            label=f"seed {run.seed}",
        )
    curve.set(xlabel="tasks trained", ylabel="average accuracy, %")
    curve.xaxis.get_major_locator().set_params(integer=True)
    curve.legend()
    rows = [row + [np.nan] * (task_count - len(row)) for row in results.runs[0].accuracies]
    image = grid.imshow(100 * np.array(rows), extent=(0.5, task_count + 0.5, task_count + 0.5, 0.5))
    grid.set(xlabel="task", ylabel="tasks trained", title=f"accuracy, %, seed {results.runs[0].seed}")
    figure.colorbar(image)
    if results.settings.leaky_vote:
        figure.suptitle("Each batch votes on its task, which leaks the task")
    figure.savefig(path, dpi=120)


def plot_prompts(stack: Stack, tasks: list[DatasetIndex], path: Path) -> None:
    """Plot a t-SNE of test images' prompts, from their task's generator and averaged within each layer."""
    points, task_numbers = _collect_prompts(stack, tasks)
    figure = Figure((6, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xticks=[], yticks=[], title="t-SNE of the prompts, by task")
    if np.ptp(points, axis=0).any():
        x, y = TSNE(perplexity=min(30, len(points) / 3), random_state=0).fit_transform(points).T
        figure.colorbar(axes.scatter(x, y, c=task_numbers, cmap="turbo", s=14), label="task", format="%g")
    else:
        axes.text(0.5, 0.5, "No generator was trained,\nso all images have the same prompts.", ha="center")
    figure.savefig(path, dpi=120)


def _collect_prompts(stack: Stack, tasks: list[DatasetIndex]) -> tuple[np.ndarray, list[int]]:
    vit, layer_means, points, task_numbers = load_vit(stack.base), list[torch.Tensor](), [], []

    def record_prompts(module: object, inputs: object, prompts: Prompts) -> None:
        layer_means.extend(
            tensor.mean(1)[0] for tensor in prompts.keys_and_values or [prompts.tokens] if tensor is not None
        )

    vit.generator.register_forward_hook(record_prompts)
    for number, (task, index) in enumerate(
        zip(stack.get_label_index(stack.get_state()).tasks, tasks, strict=True), 1
    ):
        state = vit.generator.map_tensors(task.checkpoint.generator or stack.base.generator)
        vit.generator.load_state_dict(state, strict=False)
        examples = sorted(
            index.select_splits("test").examples, key=lambda example: compute_fingerprint(example.name)
        )
        for example in examples[: max(MAX_PLOTTED_IMAGES // len(tasks), 2)]:
            try:
                pixels = example.read_pixels(vit.config.size, vit.config.pixel_range)
            except InvalidInputError:
                continue  # the metrics list it as skipped
            with torch.no_grad():
                vit(torch.tensor(pixels[None]))
            points.append(torch.cat(layer_means).numpy())
            task_numbers.append(number)
            layer_means.clear()
    return np.stack(points), task_numbers
