"""A continual-learning experiment: train tasks in sequence, and evaluate after each."""

import itertools
import logging
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import cast

from pydantic import BaseModel, computed_field

from dap_serve.engines.engine import Engine, create_engine
from dap_serve.errors import ConflictError, InvalidInputError
from dap_serve.formats.architecture import DEFAULT_BACKBONE, Ablation, PaperVariant, RecipeName
from dap_serve.inference.snapshot import Snapshot
from dap_serve.stack.stack import Stack
from dap_serve.utils.progress import Progress, ignore_progress
from dap_training.base_builder import init_base
from dap_training.cache import compute_fingerprint, open_resume_cache
from dap_training.data.encoder import Encoder
from dap_training.data.index import DatasetIndex
from dap_training.evaluation.evaluator import evaluate_examples
from dap_training.evaluation.metrics import (
    EvaluationMetrics,
    ExampleResult,
    compute_accuracy,
    compute_continual_metrics,
    compute_metrics,
)
from dap_training.recipes.trainer import get_engine_device
from dap_training.task import run_training

VOTE_BATCH_SIZE = 128  # the paper's

logger = logging.getLogger(__name__)


class ExperimentSettings(BaseModel, frozen=True):
    backbone: str = DEFAULT_BACKBONE
    size: int | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    pixel_range: tuple[float, float] | None = None
    recipe: RecipeName = "default"
    paper_variant: PaperVariant | None = None
    prompts: int = 10
    token_pruning: float = 0
    ablation: Ablation | None = None
    epochs: int | None = None
    max_minutes: float | None = None
    quick: bool = False
    # Choose one task for each batch of one task's images. That leaks the task, which a service never knows.
    leaky_vote: bool = False


class RunResult(BaseModel, frozen=True):
    """One seed's results. `accuracies[i][j]` is the accuracy on task j after training task i."""

    seed: int
    tasks: list[list[str]]
    accuracies: list[list[float]]
    average_accuracy: float  # over the tasks, at the end
    task_incremental_accuracy: float  # the same with the task given, so that only its labels compete
    forgetting: float  # the mean drop of each earlier task from its best accuracy
    learning_accuracy: float  # of each task just after its training
    own_generators: int
    halfway_unknown_auroc: float | None  # of trained against untrained labels, after half of the tasks
    final: EvaluationMetrics
    training_seconds: float  # of this call, without work that it resumed


class ExperimentResults(BaseModel, frozen=True):
    settings: ExperimentSettings
    runs: list[RunResult]

    @computed_field(alias="figures")  # type: ignore[prop-decorator]
    @property
    def headline_metrics(self) -> dict[str, list[float]]:
        """Each metric's value for each seed."""
        names = ("average_accuracy", "task_incremental_accuracy", "forgetting", "learning_accuracy")
        matching = {"matching_accuracy": [cast(float, run.final.matching_accuracy) for run in self.runs]}
        return {name: [getattr(run, name) for run in self.runs] for name in names} | matching


def run_experiment(
    tasks: list[DatasetIndex],
    settings: ExperimentSettings,
    seed: int,
    work_directory: Path,
    device: str | None = None,
    progress: Progress = ignore_progress,
    cache: Path | None = None,
) -> RunResult:
    """Train `tasks` into `work_directory`/stack, resuming an interrupted run, and evaluate every version."""
    if untested := [task for task in tasks if not task.select_splits("test").examples]:
        raise InvalidInputError(
            f"The labels {', '.join(untested[0].labels)} have no test image. Give each label 5 or more."
        )
    _record_plan(work_directory, tasks, settings, seed)
    stack, cache, start_time = (
        Stack(work_directory / "stack"),
        cache or work_directory / "cache",
        time.monotonic(),
    )
    if not stack.has_base:
        options = settings.model_dump(exclude={"quick", "leaky_vote"})
        source = None if settings.quick else tasks[0]
        init_base(stack, source, **options, seed=seed, device=device, progress=progress, cache=cache)
    engine = create_engine(stack.base, bulk=True, device=get_engine_device(device))
    for task in tasks[stack.version :]:
        options = settings.model_dump(include={"quick", "epochs", "max_minutes"})
        result = run_training(
            task,
            stack.base,
            name=task.name,
            **options,
            seed=seed,
            device=device,
            progress=progress,
            cache=cache,
            engine=engine,
        )
        for reason in result.skipped:
            logger.warning("Skipped: %s", reason)
        stack.add(result.checkpoint, engine=engine)
    training_seconds = time.monotonic() - start_time

    test_sets, accuracies, auroc = [task.select_splits("test").examples for task in tasks], [], None
    with open_resume_cache(cache) as resume_cache:
        encoder = Encoder(engine, stack.base.architecture, stack.base.id, resume_cache, progress)
        for version in range(1, len(tasks) + 1):
            snapshot, is_halfway = Snapshot.from_stack(stack, version), version == len(tasks) // 2
            outputs = [
                evaluate_examples(examples, snapshot, encoder, progress)
                for examples in test_sets[: None if is_halfway else version]
            ]
            results = [task_results for task_results, _ in outputs]
            if is_halfway:
                auroc = compute_metrics([*itertools.chain(*results)], version, []).unknown_auroc
            if settings.leaky_vote:
                results = [
                    _apply_batch_vote(task_results, snapshot, encoder) for task_results in results[:version]
                ]
            accuracies.append([compute_accuracy(task_results) for task_results in results[:version]])
        task_incremental_accuracy = fmean(
            compute_accuracy(
                evaluate_examples(examples, snapshot.select_task(task.name), encoder, progress)[0]
            )
            for task, examples in zip(tasks, test_sets, strict=True)
        )
    skipped = [message for _, messages in outputs for message in messages]
    return RunResult(
        seed=seed,
        tasks=[task.labels for task in tasks],
        accuracies=accuracies,
        **compute_continual_metrics(accuracies),
        task_incremental_accuracy=task_incremental_accuracy,
        own_generators=sum(bool(task.adapted_head) for task in snapshot.label_index.tasks),
        halfway_unknown_auroc=auroc,
        final=compute_metrics([*itertools.chain(*results)], len(tasks), skipped),
        training_seconds=training_seconds,
    )


def _record_plan(
    work_directory: Path, tasks: list[DatasetIndex], settings: ExperimentSettings, seed: int
) -> None:
    """Refuse to resume the stack of another experiment, whose results would be reported as this one's."""
    files = (
        f"{task.name} {example.name} {example.label} {example.split} {example.hash_content()}"
        for task in tasks
        for example in task.examples
    )
    plan, path = (
        compute_fingerprint(settings.model_dump_json(exclude={"leaky_vote"}), str(seed), *files),
        work_directory / "plan",
    )
    if path.exists() and path.read_text() != plan:
        raise ConflictError(
            f"{work_directory} holds an experiment with other images or settings. Choose another --out."
        )
    work_directory.mkdir(parents=True, exist_ok=True)
    path.write_text(plan)


def _apply_batch_vote(
    results: list[ExampleResult], snapshot: Snapshot, engine: Engine
) -> list[ExampleResult]:
    """Classify each batch again, with the task that most of its images matched."""
    shuffled, voted = sorted(results, key=lambda result: compute_fingerprint(result.example.name)), []
    for batch in itertools.batched(shuffled, VOTE_BATCH_SIZE, strict=False):
        ((task, _),) = Counter(result.matched_task for result in batch).most_common(1)
        voted += evaluate_examples([result.example for result in batch], snapshot, engine, forced_task=task)[
            0
        ]
    return voted
