"""The thresholds and the order of early exits."""

import numpy as np
import pytest
from PIL import Image

from dap_serve import Classifier
from dap_serve.decision.calibration import FULL_DEPTH_COST, compute_exit_costs, fit_exit_thresholds
from dap_serve.decision.rule import LabelScores, TaskMatch
from dap_training import train_task
from helpers.backbones import create_random_vit, create_stack_from_vit

QUERY_COUNT = 3000


def fit_min_confidence(confidences, agrees, depth_fraction, later_depth_fraction=1):
    probabilities = np.c_[confidences, 1 - confidences]
    zeros, ones = np.zeros(len(confidences), int), np.ones(len(confidences))
    match, scores = TaskMatch(probabilities, zeros, ones, ones), LabelScores(probabilities, zeros)
    savings = FULL_DEPTH_COST * later_depth_fraction - compute_exit_costs(scores, agrees, depth_fraction)
    thresholds = fit_exit_thresholds(match, scores, savings, task_count=1)
    return thresholds and thresholds[0]


@pytest.mark.parametrize("seed", range(5))
def test_high_mean_agreement_does_not_lower_confidence_threshold(seed):
    random = np.random.default_rng(seed)
    is_confident = random.random(QUERY_COUNT) < 0.9
    agrees = is_confident | (random.random(QUERY_COUNT) < 0.93)
    assert agrees.mean() > 0.99
    assert fit_min_confidence(np.where(is_confident, 0.9999, 0.96), agrees, 1 / 3) > 0.96


def test_exit_may_change_more_labels_if_it_skips_more_layers():
    confidences, agrees = np.full(QUERY_COUNT, 0.9999), np.arange(QUERY_COUNT) % 200 > 0
    assert fit_min_confidence(confidences, agrees, 4 / 12)
    assert fit_min_confidence(confidences, agrees, 10 / 12) is None
    assert fit_min_confidence(confidences, agrees, 4 / 12, later_depth_fraction=6 / 12) is None


@pytest.mark.parametrize(
    ("query_count", "confidence", "has_exit"), [(10, 0.9999, True), (9, 0.9999, False), (10, 0.96, False)]
)
def test_last_exit_needs_enough_confident_queries(query_count, confidence, has_exit):
    min_confidence = fit_min_confidence(np.full(query_count, confidence), np.ones(query_count, bool), 10 / 12)
    assert (min_confidence is not None) == has_exit


def test_router_lists_exits_in_order_of_depth(tmp_path):
    random = np.random.default_rng(0)
    for label, color in {"red": (150, 0, 0), "blue": (0, 0, 150)}.items():
        (directory := tmp_path / "colors" / label).mkdir(parents=True)
        for index, pixels in enumerate(random.integers(0, 100, (60, 16, 16, 3)) + color):
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    stack = create_stack_from_vit(tmp_path, create_random_vit(size=16, depth=6))
    stack.add(train_task(tmp_path / "colors", stack, quick=True))
    assert [early_exit.stage for early_exit in Classifier(stack).get_snapshot().router.exits] == [0, 1]
