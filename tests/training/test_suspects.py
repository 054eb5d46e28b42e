import json
import shutil

import numpy as np
import pytest

from dap_serve.schemas.training import Validation
from dap_training.data import suspects
from dap_training.task import run_training
from helpers.processes import run_dap


@pytest.fixture(scope="module")
def mislabelled(data, tmp_path_factory):
    """The digits 0, 1 and 2, with a 0 filed under 1 and a 2 under 0; and the suspects that those are."""
    source, expected = shutil.copytree(data / "low", tmp_path_factory.mktemp("suspects") / "digits"), []
    for true_label, label in ("01", "20"):
        image = min((data / "low" / true_label).iterdir())
        (source / true_label / image.name).rename(source / label / f"moved-{image.name}")
        expected.append({"path": f"{label}/moved-{image.name}", "label": label, "predicted": true_label})
    return source, expected


@pytest.mark.parametrize("seed", range(3))
def test_distance_ratios_equal_refitting_without_each_query(seed, monkeypatch):
    monkeypatch.setattr(suspects, "CHUNK_SIZE", 4)
    labels = np.repeat([0, 1, 2, 3], [3, 7, 2, 1])
    queries = np.random.default_rng(seed).standard_normal((len(labels), 6), np.float32)

    def fit_statistics(rows):
        means = np.stack([queries[rows][labels[rows] == label].mean(0) for label in range(4)])
        residuals = queries[rows] - means[labels[rows]]
        return means, residuals.T @ residuals

    ratios, nearest_labels = suspects.compute_distance_ratios(queries, labels)
    ridge = suspects.REGULARIZATION * fit_statistics(slice(None))[1].diagonal().mean() * np.eye(6)
    for row in range(10):
        means, scatter = fit_statistics(rows := np.arange(len(labels)) != row)
        offsets = queries[row] - means
        distances = (offsets @ np.linalg.inv(scatter + ridge) * offsets).sum(1) / (
            1 + 1 / np.bincount(labels[rows])
        )
        own_distance, distances[labels[row]] = distances[labels[row]], np.inf
        assert ratios[row] == pytest.approx(own_distance / distances.min(), rel=1e-4)
        assert nearest_labels[row] == distances.argmin()
    assert not ratios[10:].any()


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 1, 2]])
def test_distance_ratios_are_zero_for_one_label_or_single_images(labels):
    assert not suspects.compute_distance_ratios(np.eye(3, dtype=np.float32), np.array(labels))[0].any()


def test_inspect_lists_mislabelled_images_locally_and_on_service(mislabelled, service, tmp_path):
    source, expected = mislabelled
    summary = json.loads(run_dap("inspect", source, "--suspects", "--json", "--server", service.url).stdout)
    assert all(suspect in summary["suspects"][:2] for suspect in expected)
    assert len(summary["suspects"]) <= 4
    assert (
        expected[0]["path"]
        in run_dap("inspect", source, "--suspects", "--stack", service.stack.location).stdout
    )
    assert "dap init" in run_dap("inspect", source, "--suspects", cwd=tmp_path, code=1).stderr


def test_training_reports_mislabelled_images(mislabelled, create_stack, tmp_path):
    (source, expected), stack = mislabelled, create_stack()
    report = run_training(source, stack.base, name="digits", quick=True).create_report(Validation())
    assert all(suspect in report.model_dump()["suspects"] for suspect in expected)
    output = run_dap("train", source, "--quick", "--stack", stack.location, cwd=tmp_path).stdout
    assert all(suspect["path"] in output for suspect in expected)
