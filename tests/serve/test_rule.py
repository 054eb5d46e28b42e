import math
from types import SimpleNamespace

import numpy as np
import pytest

from dap_serve.decision import rule
from dap_serve.decision.cost import compute_wilson_interval
from dap_serve.decision.label_index import LabelIndex
from dap_serve.formats.checkpoint import Head

# The entries are a/x, a/y and b/y.
INDEX = LabelIndex([SimpleNamespace(name="a", labels=["x", "y"]), SimpleNamespace(name="b", labels=["y"])])


def test_rule_gives_hand_computed_probabilities():
    directions = np.array([[1, 0], [0, 1], [-1, 0]], np.float32)
    prototypes = rule.Prototypes(np.float32([1, 1]), np.float32([[2, 0], [0, 1]]), directions)
    queries = np.float32([[2.5, 5], [-1, 1]])  # whitened: (3, 4) and (-4, 0)
    similarities = rule.compute_similarities(queries, prototypes)
    assert similarities.cosines == pytest.approx(np.array([[0.6, 0.8, -0.6], [-1, 0, 1]]))

    # exp(logit) = 2^(5 · cosine) · prior
    match = rule.match_tasks(similarities, 5 * math.log(2), np.log([1, 0.5, 0.5]), INDEX)
    expected = np.array([[8, 8, 1 / 16], [1 / 32, 1 / 2, 16]]) / [[16.0625], [16.53125]]
    assert match.entry_probabilities == pytest.approx(expected, abs=1e-6)
    assert match.tasks.tolist() == [0, 1]
    assert match.in_distribution_scores == pytest.approx(
        [0.8 - math.log(3) / 2, 1 - math.log(0.05) / 2], abs=1e-5
    )

    head = rule.apply_head(queries[:1], Head(np.zeros((2, 2)), np.log([3, 1])))
    mixed = match.entry_probabilities.copy()
    mixed[:1, :2] = rule.mix_head(mixed[:1, :2], head, 0.5)  # 0.5 · 16 · (0.75, 0.25) + 0.5 · (8, 8)
    scores = rule.score_labels(mixed, INDEX)
    assert scores.probabilities[0] == pytest.approx(np.array([10, 6.0625]) / 16.0625, abs=1e-6)
    assert scores.entries.tolist() == [0, 2]
    assert rule.can_exit(match, scores, 0.6, np.array([0.9, 0.9])).tolist() == [False, True]
    assert rule.can_exit(match, scores, 0.7, np.array([0.7, 0.7])).tolist() == [False, True]


def test_wilson_interval_matches_scipy():
    from scipy.stats import binomtest

    for success_count, trial_count in [(0, 5), (11, 25), (200, 200)]:
        expected = binomtest(success_count, trial_count).proportion_ci(method="wilson")
        assert compute_wilson_interval(success_count, trial_count) == pytest.approx(tuple(expected), abs=1e-4)
