"""The review loop on Pets, with a simulated person whose labels come from the data set.

grouping: the number and purity of the groups of three breeds.
actions: the accuracy reached against the number of labelling actions, on a stream with unseen breeds.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dap_serve import Checkpoint, Stack
from dap_serve.engines.engine import create_engine
from dap_serve.formats.base import Base
from dap_serve.inference.candidate import create_candidate_snapshot
from dap_serve.inference.cascade import run_cascade
from dap_serve.inference.classifier import create_predictions
from dap_serve.inference.snapshot import Snapshot
from dap_serve.review.grouping import cluster_queries
from dap_serve.review.listing import list_review_page
from dap_serve.review.queue import Retention, ReviewQueue
from dap_serve.review.recorder import CapturePolicy, CaptureRecorder
from dap_serve.schemas.review import MAX_PAGE_GROUPS, FeedbackRequest, ReviewQuery
from dap_service.settings import Settings
from dap_training.data.encoder import Encoder
from dap_training.data.index import DatasetIndex, Example, read_index
from dap_training.task import run_training
from datasets import create_parser, get_result, limit_images, select_labels
from stacks import create_temporary_stack, get_cache_directory, get_frozen_base, open_encoder

GROUPING_TRIAL_COUNT, GROUPING_BREED_COUNT, GROUPING_IMAGE_COUNT = 200, 3, 15
UNSEEN_BREED_COUNT, INITIAL_IMAGE_COUNT = 10, 12  # a known breed's other training images are in the stream
ACTION_BUDGETS = (10, 20, 40, 80, 160, 320)
SEEDS = (0, 1, 2)

type Actions = Iterator[tuple[int, list[Example]]]  # the cost in actions, and the images that get a label


def measure_grouping(index: DatasetIndex, base: Base, encoder: Encoder) -> dict:
    """Uses every second breed. The clustering constants were chosen on the other breeds."""
    breeds = index.labels[1::2]
    examples = select_labels(index, breeds).examples
    queries = encoder.encode_examples(examples, base.generator, "Encoding")
    labels, generator = np.array([example.label for example in examples]), np.random.default_rng(0)
    trials = []
    for _ in range(GROUPING_TRIAL_COUNT):
        rows = np.concatenate(
            [
                generator.choice(np.flatnonzero(labels == breed), GROUPING_IMAGE_COUNT, replace=False)
                for breed in generator.choice(breeds, GROUPING_BREED_COUNT, replace=False)
            ]
        )
        clusters = cluster_queries(queries[rows])
        majority_count = sum(max(Counter(labels[rows[cluster]]).values()) for cluster in clusters)
        trials.append((len(clusters), majority_count / len(rows)))
    group_counts, purities = np.array(trials).T
    return {
        "mean_groups": group_counts.mean(),
        "max_groups": group_counts.max(),
        "mean_purity": purities.mean(),
        "min_purity": purities.min(),
        "at_most_9_groups_and_85_percent_pure": np.mean((group_counts <= 9) & (purities >= 0.85)),
    }


@dataclass
class Simulation:
    stack: Stack
    encoder: Encoder
    work: Path

    def train_task(self, name: str, examples: list[Example]) -> Checkpoint:
        index, cache = DatasetIndex(name, examples), get_cache_directory(self.work)
        options = {"name": name, "quick": True, "cache": cache, "engine": self.encoder.engine}
        return run_training(index, self.stack.base, **options).checkpoint

    def capture_stream(self, stream: list[Example], queue: ReviewQueue) -> dict[str, Example]:
        """Classify `stream` with the service's default capture settings. Return it by prediction id."""
        snapshot, defaults, examples = Snapshot.from_stack(self.stack, 1), Settings(), {}
        policy = CapturePolicy(
            ["unknown", "unsure"], defaults.capture_confidence, 0, defaults.capture_duplicate_cosine
        )
        retention = Retention(defaults.capture_max_images, 2**30, 86_400)
        recorder = CaptureRecorder(queue, policy, retention, lambda _: self.encoder, lambda _: None)
        for example in stream:
            pixels = self.encoder.read_pixels(example)
            decisions = run_cascade(snapshot, self.encoder, pixels[None])
            (prediction,) = create_predictions(snapshot, decisions, top=1)
            recorder.submit(prediction, snapshot.base, pixels, decisions.queries.get(0))
            examples[prediction.id] = example
        recorder.stop()
        return examples

    def label_groups(self, queue: ReviewQueue, examples: dict[str, Example]) -> Actions:
        """Give each listed group its most frequent label, then list the remaining images again.

        A group costs one action, and one more for each image that is deselected. If it is cheaper, the
        images of that label are labelled one by one.
        """
        query = ReviewQuery(limit=MAX_PAGE_GROUPS)
        while groups := list_review_page(self.stack, queue, None, query).groups:
            for ids in ([item.id for item in group.items] for group in groups):
                label = Counter(examples[capture_id].label for capture_id in ids).most_common(1)[0][0]
                selected_ids = [capture_id for capture_id in ids if examples[capture_id].label == label]
                queue.apply_feedback(FeedbackRequest(ids=selected_ids, label=label))
                cost = min(1 + len(ids) - len(selected_ids), len(selected_ids))
                yield cost, [examples[capture_id] for capture_id in selected_ids]

    def count_suggestions(self, queue: ReviewQueue, examples: dict[str, Example]) -> Counter[str]:
        snapshot, query = Snapshot.from_stack(self.stack, 1), ReviewQuery(limit=MAX_PAGE_GROUPS)
        counts = Counter[str]()
        for group in list_review_page(self.stack, queue, snapshot, query).groups:
            label = Counter(examples[item.id].label for item in group.items).most_common(1)[0][0]
            kind = "known" if label in snapshot.label_index.label_names else "unseen"
            outcome = {None: "none", label: "correct"}.get(group.suggested_label, "incorrect")
            counts[f"{kind} breed, {outcome}"] += 1
        return counts

    def predict_labels(self, labelled: list[Example], pixels: np.ndarray) -> np.ndarray:
        """Classify `pixels` after adding a task that is trained on `labelled`."""
        stack, checkpoints = self.stack, [self.train_task("reviewed", labelled)] if labelled else []
        snapshot = create_candidate_snapshot(stack.base, 1, stack.get_state(), stack.load_task, checkpoints)
        decisions = run_cascade(snapshot, self.encoder, pixels)
        return np.array([prediction.label for prediction in create_predictions(snapshot, decisions, top=1)])


def select_within_budget(actions: list[tuple[int, list[Example]]], budget: int) -> list[Example]:
    totals = itertools.accumulate(cost for cost, _ in actions)
    return [
        example
        for total, (_, group) in zip(totals, actions, strict=True)
        if total <= budget
        for example in group
    ]


def measure_actions(index: DatasetIndex, base: Base, encoder: Encoder, work: Path, seed: int) -> dict:
    generator, train, test = np.random.default_rng(seed), *map(index.select_splits, ("train", "test"))
    unseen = set(generator.choice(index.labels, UNSEEN_BREED_COUNT, replace=False))
    initial = limit_images(select_labels(train, set(index.labels) - unseen), INITIAL_IMAGE_COUNT).examples
    stream = [example for example in train.examples if example not in initial]
    generator.shuffle(stream)
    pixels = np.stack(list(map(encoder.read_pixels, test.examples)))
    labels = np.array([example.label for example in test.examples])
    is_unseen = np.isin(labels, list(unseen))
    with create_temporary_stack(base, work) as stack:
        simulation, queue = Simulation(stack, encoder, work), ReviewQueue(stack.store)
        stack.add(simulation.train_task("initial", initial), engine=encoder.engine)
        examples = simulation.capture_stream(stream, queue)
        captured = [examples[capture_id] for capture_id in queue.read_state().captures]
        suggestions = simulation.count_suggestions(queue, examples)
        methods = {
            "groups": list(simulation.label_groups(queue, examples)),
            "captured images": [(1, [example]) for example in captured],
            "random images": [(1, [example]) for example in stream],
        }

        def measure_accuracy(labelled: list[Example]) -> dict:
            is_correct = simulation.predict_labels(labelled, pixels) == labels
            return {"images": len(labelled), "all": is_correct.mean(), "unseen": is_correct[is_unseen].mean()}

        return {
            "stream": Counter("unseen" if example.label in unseen else "known" for example in stream),
            "captured": Counter("unseen" if example.label in unseen else "known" for example in captured),
            "suggestions": suggestions,
            "group_actions": sum(cost for cost, _ in methods["groups"]),
            "before": measure_accuracy([]),
            "whole stream": measure_accuracy(stream),
        } | {
            name: {
                budget: measure_accuracy(select_within_budget(actions, budget)) for budget in ACTION_BUDGETS
            }
            for name, actions in methods.items()
        }


def main() -> None:
    arguments = create_parser(__doc__, parts=("grouping", "actions")).parse_args()
    index, base = read_index(arguments.data / "pets"), get_frozen_base(arguments.work)
    with open_encoder(base, create_engine(base, bulk=True), arguments.work) as encoder:
        if "grouping" in arguments.parts:
            get_result(arguments, "grouping", measure_grouping, index, base, encoder)
        for seed in SEEDS if "actions" in arguments.parts else ():
            inputs = index, base, encoder, arguments.work, seed
            get_result(arguments, f"labelling-seed{seed}", measure_actions, *inputs)


if __name__ == "__main__":
    main()
