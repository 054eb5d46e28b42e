"""`dap experiment`."""

import dataclasses
import statistics
from pathlib import Path
from typing import Annotated

import typer

from dap_serve.cli.output import print_line, print_skipped, show_progress
from dap_serve.errors import InvalidInputError
from dap_serve.schemas.datasets import DatasetOptions
from dap_serve.stack.stack import Stack
from dap_serve.utils.atomic_write import write_atomically
from dap_serve.utils.imports import require_extra
from dap_training.cli.options import BaseOptions, QuickOption, TrainingOptions, expand_option_models
from dap_training.data.index import read_index
from dap_training.data.task_splits import PRESETS, Preset, split_tasks


@expand_option_models
def run_experiments(
    source: Annotated[
        Path, typer.Argument(help="Labelled images. Without a test or validation split, a fifth is held out.")
    ],
    tasks: Annotated[int | None, typer.Option(min=1, help="Split the labels into this many tasks.")] = None,
    preset: Annotated[
        str | None, typer.Option(help=f"One of the paper's splits: {', '.join(PRESETS)}.")
    ] = None,
    seeds: Annotated[
        str, typer.Option(help="A count, or a list such as 0,3. Seed 0 orders the labels by name.")
    ] = "1",
    out: Annotated[
        Path, typer.Option(help="The directory for results, plots and stacks. A second run resumes.")
    ] = Path("experiment"),
    quick: QuickOption = False,
    vote: Annotated[
        bool, typer.Option("--vote", help="Choose one task for each batch. This leaks the task.")
    ] = False,
    *,
    base_options: BaseOptions,
    training_options: TrainingOptions,
    dataset_options: DatasetOptions,
) -> None:
    """Split a data set into tasks, train them in sequence, and report accuracy and forgetting.

    \b
    Example:
      dap experiment data/eurosat --tasks 5 --seeds 3
    """
    with require_extra("train"):
        from dap_training.evaluation.experiment import ExperimentResults, ExperimentSettings, run_experiment
        from dap_training.evaluation.plots import plot_accuracy, plot_prompts

    index = read_index(source, dataset_options)
    print_skipped(index.skipped)
    split = _select_split(preset, tasks, len(index.select_splits("train").labels))
    settings = ExperimentSettings(
        **base_options.model_dump(exclude_none=True),
        epochs=training_options.epochs or (split.paper_epochs if base_options.recipe == "paper" else None),
        max_minutes=training_options.max_minutes,
        quick=quick,
        leaky_vote=vote,
    )
    runs = []
    for seed in _parse_seeds(seeds):
        task_indexes, work_directory = split_tasks(index, split, seed), out / f"seed{seed}"
        with show_progress() as progress:
            runs.append(
                run_experiment(
                    task_indexes, settings, seed, work_directory, training_options.device, progress
                )
            )
    print_skipped(runs[-1].final.skipped)
    results = ExperimentResults(settings=settings, runs=runs)
    write_atomically(
        out / "results.json", results.model_dump_json(indent=1, by_alias=True).encode(), replace=True
    )
    plot_accuracy(results, out / "accuracy.png")
    plot_prompts(Stack(work_directory / "stack"), task_indexes, out / "prompts.png")
    for name, values in results.headline_metrics.items():
        deviation = f" ± {statistics.stdev(values):.1%}" if len(values) > 1 else ""
        print(f"{name.replace('_', ' ').capitalize()}: {statistics.mean(values):.1%}{deviation}")
    if vote:
        print("Each batch voted on its task, which leaks the task. A service cannot do that.")
    print_line(f"Wrote results.json, accuracy.png and prompts.png to {out}.")


def _select_split(preset: str | None, task_count: int | None, label_count: int) -> Preset:
    if preset is None and task_count:
        return Preset(label_count, task_count)
    if preset not in PRESETS:
        raise InvalidInputError(f"Give --tasks N, or a --preset among {', '.join(PRESETS)}.")
    return dataclasses.replace(PRESETS[preset], task_count=task_count or PRESETS[preset].task_count)


def _parse_seeds(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() for part in parts):
        raise InvalidInputError(f"--seeds is {text!r}, but must be a count such as 3, or a list such as 0,3.")
    is_list = "," in text or len(parts) > 1
    return list(dict.fromkeys(map(int, parts))) if is_list else list(range(int(text) or 1))
