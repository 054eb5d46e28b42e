import numpy as np
import pytest

from dap_serve import Classifier
from dap_serve.decision.calibration import (
    fit_head_weights,
    fit_logit_scale,
    fit_rare_label_margins,
    fit_unknown_thresholds,
)
from dap_serve.decision.rule import compute_similarities
from dap_serve.decision.statistics import ClassStatistics, fit_prototypes, fit_whitener


@pytest.mark.parametrize("seed", range(5))
def test_subtract_equals_statistics_of_remaining_queries(seed):
    random = np.random.default_rng(seed)
    queries, labels = random.normal(size=(40, 2, 6)).astype(np.float32), np.arange(40) % 4
    mask = np.r_[[False] * 4, random.random(36) < 0.4]
    actual = ClassStatistics.from_queries(queries, labels).subtract(queries[mask], labels[mask])
    for name, expected in vars(ClassStatistics.from_queries(queries[~mask], labels[~mask])).items():
        assert np.allclose(getattr(actual, name), expected, atol=1e-4)


@pytest.mark.parametrize("offset", [0, 3])  # between two domains, within which prototypes are nearly parallel
@pytest.mark.parametrize("seed", range(3))
def test_noise_correction_raises_recall_of_rare_labels(seed, offset):
    random, counts = np.random.default_rng(seed), np.tile([3, 200], 10)
    means = random.normal(size=(len(counts), 32)) + offset * np.repeat([[-1], [1]], 10, axis=0)
    labels, test_labels = np.arange(len(counts)).repeat(counts), np.arange(len(counts)).repeat(200)
    queries, test_queries = (
        random.normal(means[label_indices], 1.6).astype(np.float32) for label_indices in (labels, test_labels)
    )
    prototypes = fit_prototypes(statistics := ClassStatistics.from_queries(queries, labels))
    cosines = compute_similarities(test_queries, prototypes).cosines
    (uncorrected_recall, _), (rare_recall, common_recall) = (
        (scores.argmax(1) == test_labels).reshape(10, 2, 200).mean((0, 2))
        for scores in (cosines / np.linalg.norm(prototypes.directions, axis=1), cosines)
    )
    assert rare_recall > uncorrected_recall + 0.02
    assert common_recall > 0.7
    whitener, noise = fit_whitener(statistics)
    expected_noise = np.square((queries - statistics.means[labels]) @ whitener).sum() / (counts - 1).sum()
    assert noise == pytest.approx(expected_noise, rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_rare_label_margin_raises_recall_at_bounded_cost(seed):
    random, counts = np.random.default_rng(seed), np.tile([3, 200], 5)
    labels = np.r_[random.choice(np.arange(1, 10, 2), 3000), random.choice(np.arange(0, 10, 2), 1000)]
    is_correct, is_rare = labels[:, None] == np.arange(10), counts[labels] == 3
    cosines = random.normal(0, 0.1, is_correct.shape) + is_correct * np.where(is_rare, 0.2, 0.5)[:, None]
    margins = fit_rare_label_margins(cosines[:1000], is_correct[:1000], counts, np.zeros(1000, int))
    gains = ((cosines + margins).argmax(1) == labels) * 1.0 - (cosines.argmax(1) == labels)
    assert gains[is_rare].mean() > 0.05
    assert gains[1000:3000].mean() > -0.015
    assert not margins[1::2].any()


def test_rare_label_margin_is_zero_without_evidence_or_imbalance():
    is_correct, tasks = np.arange(500)[:, None] % 2 == np.arange(2), np.zeros(500, int)
    assert fit_rare_label_margins(is_correct * 1.0, is_correct, np.array([3, 200]), tasks).any()
    assert not fit_rare_label_margins(is_correct * 1.0, is_correct, np.array([3, 3]), tasks).any()
    assert not fit_rare_label_margins(
        is_correct[:9] * 1.0, is_correct[:9], np.array([3, 200]), tasks[:9]
    ).any()


def test_retire_label_leaves_other_prototypes_unchanged(create_stack):
    stack = create_stack("low", "high")
    before = Classifier(stack).get_snapshot().router.prototypes
    for label in "5678":
        stack.retire_label(label)
    after = Classifier(stack).get_snapshot().router.prototypes
    assert np.array_equal(after.whitener, before.whitener)
    assert np.allclose(after.directions, before.directions[4:], atol=0.01)


def test_fit_logit_scale_recovers_true_scale():
    random = np.random.default_rng(0)
    cosines = random.normal(0, 0.1, (4000, 5))
    labels = (12 * cosines + random.gumbel(size=cosines.shape)).argmax(1)
    assert fit_logit_scale(cosines, labels[:, None] == np.arange(5)) == pytest.approx(12, rel=0.08)


def test_fit_head_weights_recovers_mixture_weights():
    random, weights = np.random.default_rng(0), np.array([0.1, 0.5, 0.9])
    tasks = np.arange(3000) % 3
    head, prototypes = random.dirichlet([0.3] * 5, (2, len(tasks)))
    is_label = (
        random.multinomial(1, weights[tasks, None] * head + (1 - weights[tasks, None]) * prototypes) == 1
    )
    prior_mean = 0.5
    actual = fit_head_weights(head[is_label], prototypes[is_label], tasks, 4)
    assert actual == pytest.approx([*weights, prior_mean], abs=0.05)


@pytest.mark.parametrize("counts", [(10, 10), (100, 100), (1000, 1000), (6, 250), (3, 250)])
def test_unknown_thresholds_flag_at_most_rate_of_each_task(counts):
    random, means, tasks = np.random.default_rng(0), np.array([0.4, 0.7]), np.arange(2).repeat(counts)
    rates = []
    for _ in range(100):
        thresholds = fit_unknown_thresholds(random.normal(means[tasks], 0.1), tasks, 2, 0.05)
        rates.append((random.normal(means, 0.1, (2000, 2)) < thresholds).mean(0))
    assert (np.quantile(rates, 0.9, axis=0) <= 0.05).all()
    assert np.mean(rates) > 0
