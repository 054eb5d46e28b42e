"""The mixed stream, unknown images, rare labels, added examples, calibration and the cost estimate.

The parts `calibration` and `cost-estimate` need the stacks that accuracy.py leaves for --kind. The others
train quick tasks on the frozen base, and share their cached queries with `accuracy.py --kind quick`.
"""

import argparse
from functools import cached_property
from statistics import fmean

import numpy as np

from dap_serve.decision.cost import estimate_cost
from dap_serve.engines.engine import Engine, create_engine
from dap_serve.formats.base import Base
from dap_serve.formats.checkpoint import Checkpoint
from dap_serve.inference.snapshot import Snapshot
from dap_training.data.index import DatasetIndex
from dap_training.evaluation.metrics import ExampleResult, compute_accuracy, compute_calibration_error
from dap_training.task import run_training
from datasets import (
    add_model_arguments,
    create_parser,
    get_result,
    limit_images,
    read_joined_tasks,
    read_tasks,
    select_labels,
)
from stacks import (
    create_temporary_stack,
    evaluate_test_split,
    get_cache_directory,
    get_frozen_base,
    open_encoder,
    open_run_stack,
)

LARGE_SETS = ("cifar100", "eurosat")  # with 200 or more training images per label
SIMULATION_COUNT = 50


class Studies:
    """Each `measure_*` method returns one part's results, by data set."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.work = arguments, arguments.work
        self.sets = {
            name: read_joined_tasks(arguments.data, name, arguments.images) for name in arguments.sets
        }
        self.large_sets = {name: index for name, index in self.sets.items() if name in LARGE_SETS}
        self._engines: dict[str, Engine] = {}

    @cached_property
    def frozen_base(self) -> Base:
        return get_frozen_base(self.work, self.arguments.backbone, self.arguments.size)

    def get_engine(self, base: Base) -> Engine:
        if base.id not in self._engines:  # one at a time, to bound memory
            self._engines = {base.id: create_engine(base, bulk=True, device=self.arguments.device)}
        return self._engines[base.id]

    def train_checkpoint(self, task: DatasetIndex) -> Checkpoint:
        base, cache, device = self.frozen_base, get_cache_directory(self.work), self.arguments.device
        engine = self.get_engine(base)
        result = run_training(
            task, base, name=task.name, quick=True, device=device, cache=cache, engine=engine
        )
        return result.checkpoint

    def create_snapshot(self, *checkpoints: Checkpoint) -> Snapshot:
        with create_temporary_stack(self.frozen_base, self.work) as stack:
            for checkpoint in checkpoints:
                stack.add(checkpoint, engine=self.get_engine(stack.base))
            snapshot = Snapshot.from_stack(stack, stack.version)
            _ = snapshot.base.generator  # read it while the stack exists
            return snapshot

    def evaluate_snapshot(self, index: DatasetIndex, snapshot: Snapshot) -> list[ExampleResult]:
        with open_encoder(snapshot.base, self.get_engine(snapshot.base), self.work) as encoder:
            return evaluate_test_split(index, snapshot, encoder)

    def compute_accuracies(self, groups: dict[str, DatasetIndex], snapshot: Snapshot) -> dict[str, float]:
        return {
            name: compute_accuracy(self.evaluate_snapshot(index, snapshot)) for name, index in groups.items()
        }

    def measure_mixed_stream(self) -> dict:
        """Each set is one task: alone, and in one stack with the others. Alone, the others are unknown."""
        checkpoints = {name: self.train_checkpoint(index) for name, index in self.sets.items()}
        mixed, report = self.create_snapshot(*checkpoints.values()), {}
        for name, index in self.sets.items():
            alone, results = self.create_snapshot(checkpoints[name]), self.evaluate_snapshot(index, mixed)
            other_results = {
                other: self.evaluate_snapshot(limit_images(self.sets[other], 20), alone)
                for other in self.sets
                if other != name
            }
            report[name] = {
                "mixed": compute_accuracy(results),
                "alone": compute_accuracy(self.evaluate_snapshot(index, alone)),
                "mixed_calibration_error": compute_calibration_error(*get_outcomes(results)),
                "other_set_unknown_shares": {
                    other: fmean(result.unknown_margin < 0 for result in outcomes)
                    for other, outcomes in other_results.items()
                },
            }
        return report

    def measure_rare_labels(self) -> dict:
        """Every second label has 3 training images, and the others have 200."""
        report = {}
        for name, index in self.large_sets.items():
            rare, common = select_labels(index, index.labels[::2]), select_labels(index, index.labels[1::2])
            task = DatasetIndex(name, limit_images(rare, 3).examples + limit_images(common, 200).examples)
            snapshot = self.create_snapshot(self.train_checkpoint(task))
            report[name] = self.compute_accuracies({"rare": rare, "common": common}, snapshot)
        return report

    def measure_added_examples(self) -> dict:
        """A fifth of the labels have 5 training images, and a second task then adds 100 to each of them."""
        report = {}
        for name, index in self.large_sets.items():
            rare = select_labels(index, index.labels[::5])
            common = select_labels(index, set(index.labels) - set(rare.labels))
            initial = limit_images(rare, 5).examples
            added = [example for example in limit_images(rare, 105).examples if example not in initial]
            old = self.train_checkpoint(DatasetIndex("old", initial + limit_images(common, 100).examples))
            new = self.train_checkpoint(DatasetIndex("new", added))
            groups = {"rare": rare, "common": common}
            report[name] = {
                "before": self.compute_accuracies(groups, self.create_snapshot(old)),
                "after": self.compute_accuracies(groups, self.create_snapshot(old, new)),
            }
        return report

    def measure_calibration(self) -> dict:
        """The calibration error, and its expected value on as many images if every confidence is exact."""
        report, random = {}, np.random.default_rng(0)
        for name, index in self.sets.items():
            stack = open_run_stack(self.work, name, self.arguments.kind)
            results = self.evaluate_snapshot(index, Snapshot.from_stack(stack, stack.version))
            confidences, is_correct = get_outcomes(results)
            simulations = random.random((SIMULATION_COUNT, len(results))) < confidences
            report[name] = {
                "error": compute_calibration_error(confidences, is_correct),
                "sampling_error": fmean(
                    compute_calibration_error(confidences, simulation) for simulation in simulations
                ),
                "mean_confidence": fmean(confidences),
                "accuracy": fmean(is_correct),
            }
        return report

    def measure_cost_estimate(self) -> dict:
        """For each pair of tasks, the estimated and actual share of old images that the new task takes."""
        report = {}
        for name in self.sets:
            stack, pairs = open_run_stack(self.work, name, self.arguments.kind), []
            tasks = read_tasks(self.arguments.data, name, max_images=self.arguments.images)
            for old_count, new_task in enumerate(tasks[1:], 1):
                snapshot, new_labels = Snapshot.from_stack(stack, old_count + 1), new_task.labels
                cost = estimate_cost(snapshot.label_index, snapshot.router, new_task.name)
                estimates = {task_cost.task: task_cost.share for task_cost in cost.tasks}
                for old_task in tasks[:old_count]:
                    results = self.evaluate_snapshot(old_task, snapshot)
                    pairs.append(
                        (estimates[old_task.name], fmean(r.predicted in new_labels for r in results))
                    )
            estimated, actual = np.array(pairs).T
            errors = np.abs(estimated - actual)
            report[name] = {
                "pairs": len(pairs),
                "estimated": estimated.mean(),
                "actual": actual.mean(),
                "mean_error": errors.mean(),
                "max_error": errors.max(),
            }
        return report


def get_outcomes(results: list[ExampleResult]) -> tuple[list[float], list[bool]]:
    return [result.confidence for result in results], [result.is_correct for result in results]


PARTS = {
    "mixed-stream": Studies.measure_mixed_stream,
    "rare-labels": Studies.measure_rare_labels,
    "added-examples": Studies.measure_added_examples,
    "calibration": Studies.measure_calibration,
    "cost-estimate": Studies.measure_cost_estimate,
}


def main() -> None:
    parser = create_parser(__doc__, parts=PARTS, has_sets=True)
    add_model_arguments(parser)
    parser.add_argument("--kind", choices=["default", "quick"], default="default")
    arguments = parser.parse_args()
    arguments.measured_sets = arguments.sets  # each result covers all sets, so it depends on them
    studies = Studies(arguments)
    for part in arguments.parts:
        get_result(arguments, part, PARTS[part], studies)


if __name__ == "__main__":
    main()
