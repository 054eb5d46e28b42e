import json

import pytest
import torch

from dap_serve.formats.architecture import Architecture
from dap_serve.model.vit import Vit
from dap_serve.schemas.training import compute_label_scores
from dap_training.evaluation.metrics import compute_calibration_error, compute_continual_metrics
from helpers.processes import run_dap
from helpers.samples import create_labelled_directory


def test_metrics_equal_hand_computed_values():
    scores = compute_label_scores("aabb", "abbb")
    assert [(score.precision, score.recall) for score in scores] == [(1, 0.5), (2 / 3, 1)]
    calibration_error = compute_calibration_error([0.9, 0.9, 0.5, 0.5], [True, False, True, True])
    assert calibration_error == pytest.approx(0.5 * 0.4 + 0.5 * 0.5)
    expected = {"average_accuracy": 0.7, "forgetting": 0.2, "learning_accuracy": 0.8}
    assert compute_continual_metrics([[0.8], [0.9, 0.7], [0.6, 0.6, 0.9]]) == pytest.approx(expected)


def test_eval_counts_missing_labels_as_errors_and_escapes_labels(create_stack, images, tmp_path):
    stack = create_stack("low")
    stack.rename_label("0", "<script>")
    create_labelled_directory(
        tmp_path / "test", **{"<script>": images[:8], "1": images[16:18], "other": images[40:44]}
    )
    result = run_dap(
        "eval", "test", "--json", "--report", "report.html", cwd=tmp_path, DAP_STACK=stack.location
    )
    scores, page = json.loads(result.stdout), (tmp_path / "report.html").read_text()
    assert (scores["images"], scores["known_images"], scores["other_images"]) == (14, 10, 4)
    assert scores["accuracy"] == pytest.approx(scores["known_accuracy"] * 10 / 14)
    assert page.count('src="data:image/jpeg') == round(14 * (1 - scores["accuracy"])) > 0
    assert "<script>" not in page


def test_experiment_reports_plots_and_resumes(weights, data, tmp_path):
    command = ["experiment", data / "high", "--tasks", 2, "--backbone", weights, "--size", 32]
    run_dap(*command, "--device", "cpu", cwd=tmp_path, DAP_DEVICE="cuda")  # the flag overrides the variable
    per_image = json.loads((tmp_path / "experiment/results.json").read_text())
    assert per_image["runs"][0]["tasks"] == [["5", "6", "7"], ["8", "9"]]
    assert {path.name for path in tmp_path.glob("experiment/*.png")} == {"accuracy.png", "prompts.png"}
    result = run_dap(*command, "--vote", cwd=tmp_path)
    voted = json.loads((tmp_path / "experiment/results.json").read_text())
    assert "leaks the task" in result.stdout
    assert "Training" not in result.stderr
    assert voted["figures"]["matching_accuracy"] == [1]
    assert 0.7 < per_image["figures"]["average_accuracy"][0] <= voted["figures"]["average_accuracy"][0]
    assert voted["figures"]["task_incremental_accuracy"] >= per_image["figures"]["average_accuracy"]
    assert "other images or settings" in run_dap(*command, "--quick", cwd=tmp_path, code=1).stderr


@pytest.mark.parametrize(
    ("ablation", "changed_shapes"),
    [
        ("no-norm", {"norm_scale": None, "norm_shift": None}),
        ("no-transpose", {"mlp": (1, 10, 16)}),  # mixes 16 channels instead of 5 tokens
        ("no-mlp", dict.fromkeys(["mlp", "mlp_bias", "norm_scale", "norm_shift"])),
        ("no-conditioning", {"embedding": None, "psi": None}),
    ],
)
def test_ablation_changes_only_its_parameters_and_trains_the_rest(ablation, changed_shapes):
    sizes = {"size": 16, "patch": 8, "width": 16, "depth": 2, "heads": 2, "hidden": 32}
    full, ablated = (
        Vit(
            Architecture(
                backbone="none", recipe="paper", paper_variant="per-image", ablation=variant, **sizes
            )
        )
        for variant in (None, ablation)
    )
    full_shapes, shapes = (
        {n: p.shape for n, p in vit.generator.named_parameters()} for vit in (full, ablated)
    )
    assert {
        name: shapes.get(name) for name in full_shapes if shapes.get(name) != full_shapes[name]
    } == changed_shapes
    for parameter in ablated.generator.parameters():
        parameter.data.normal_()
    ablated.generator.prompts_enabled.fill_(1)
    ablated(255 * torch.rand(2, 16, 16, 3))[-1].square().sum().backward()
    assert all(
        parameter.grad.any() for parameter in ablated.generator.parameters() if parameter.requires_grad
    )
