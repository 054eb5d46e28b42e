"""`dap eval` with checkpoints, services, comparisons, gates and thresholds."""

import json
import shutil
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from pydantic import ValidationError

from dap_serve import Classifier
from dap_serve.clients.http import HttpStackClient
from dap_serve.clients.local import LocalStackClient
from dap_serve.engines.cpu import CpuEngine
from dap_serve.errors import InvalidInputError, UnauthorizedError, UnavailableError
from dap_training import evaluate, read_index
from dap_training.evaluation.options import EvaluationOptions
from dap_training.evaluation.runner import run_evaluation
from dap_training.evaluation.thresholds import compute_precision_curve, find_operating_point
from helpers.processes import TOKEN, run_dap
from helpers.samples import approximate, create_labelled_directory, modify_checkpoint

LOCAL_FIELDS = {"matching_accuracy", "mean_depth_fraction", "own_generator_share", "unknown_auroc"}


@pytest.fixture(scope="module")
def paths(checkpoints, tmp_path_factory):
    """Checkpoint files. `swapped` replaces `low`, with the labels 0 and 1 exchanged."""
    directory = tmp_path_factory.mktemp("checkpoints")
    files = checkpoints | {"swapped": modify_checkpoint(checkpoints["low"], labels=["1", "0", "2"])}
    for name, checkpoint in files.items():
        checkpoint.save(directory / f"{name}.pt")
    return {name: directory / f"{name}.pt" for name in files}


@pytest.fixture(scope="module")
def low_client(create_stack):
    return LocalStackClient(create_stack("low").location)


def get_summary(source, client, **options):
    return run_evaluation(read_index(source), client, EvaluationOptions(**options)).summary


def test_ckpt_equals_added_task_and_writes_no_version(create_stack, data, paths):
    client = LocalStackClient(create_stack("low").location)
    client.rename_label("0", "zero")
    summary = get_summary(data / "test", client, ckpt=[paths["mid"], paths["swapped"]])
    assert (client.version, summary.version, summary.checkpoint_tasks) == (2, 2, ["low", "mid"])
    client.add(paths["mid"])
    client.add(paths["swapped"], replace=True)
    expected = evaluate(data / "test", Classifier(client)).scores.model_dump(exclude={"version"})
    assert summary.model_dump(include=set(expected)) == approximate(expected)


def test_compare_lists_changes_and_encodes_each_image_once(full_stack, data, images, monkeypatch):
    old, new = (Classifier(full_stack, version=version).predict(images) for version in (1, 3))
    encode_counts = Counter()

    def count_and_encode(engine, pixels, generator, encode=CpuEngine.encode):
        encode_counts.update((image.tobytes(), id(generator)) for image in pixels)
        return encode(engine, pixels, generator)

    monkeypatch.setattr(CpuEngine, "encode", count_and_encode)
    comparison = get_summary(data / "test", LocalStackClient(full_stack.location), compare=1).comparison
    assert set(encode_counts.values()) == {1}
    old_paths, new_paths = (
        {
            f"{result.label}/{path.name}"
            for path, result in zip(images, results, strict=True)
            if result.label == path.parent.name
        }
        for results in (old, new)
    )
    assert {change.path for change in comparison.better.images} == new_paths - old_paths != set()
    assert {change.path for change in comparison.worse.images} == old_paths - new_paths
    assert {change.label for change in comparison.better.labels} >= set("3456789")
    assert (comparison.accuracy, comparison.known_images) == (len(old_paths) / 80, 24)


def test_eval_command_fails_max_drop_although_new_labels_raise_accuracy(low_client, data, paths, tmp_path):
    command = [
        "eval",
        data / "test",
        "--stack",
        low_client.location,
        "--max-drop",
        0.5,
        "--ckpt",
        paths["high"],
    ]
    assert "Passed" in run_dap(*command).stdout
    command += ["--ckpt", paths["swapped"], "--min-accuracy", 0.1, "--target-precision", 0.5]
    result = run_dap(*command, "--json", "--report", "report.html", cwd=tmp_path, code=1)
    summary, page = json.loads(result.stdout), (tmp_path / "report.html").read_text()
    worse = summary["comparison"]["worse"]
    assert summary["accuracy"] > summary["comparison"]["accuracy"]
    assert {gate["name"]: gate["passed"] for gate in summary["gates"]} == {
        "min_accuracy": True,
        "max_drop": False,
    }
    assert "--max-drop" in result.stderr
    assert {change["label"] for change in worse["labels"][:2]} == {"0", "1"}
    assert worse["images"][0]["path"] in run_dap(*command, code=1).stdout
    assert worse["images"][0]["path"] in page[page.index("Worse than") : page.index("Better than")]
    plot = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>")] + "</svg>")
    marker = plot.find("circle").attrib
    assert f"{marker['cx']},{marker['cy']}" in plot.find("polyline").get("points").split()
    assert float(marker["cx"]) == pytest.approx(60 + 500 * summary["coverage"], abs=0.1)


def test_min_accuracy_passes_at_its_limit_only(low_client, data):
    accuracy = get_summary(data / "test", low_client).accuracy
    for limit, expected in ((accuracy, True), (accuracy + 1e-6, False)):
        assert get_summary(data / "test", low_client, min_accuracy=limit).gates[0].passed == expected


def test_gates_count_unreadable_and_missing_images_as_errors(low_client, images, paths, tmp_path):
    source = create_labelled_directory(tmp_path / "images", **{"0": images[:8]})
    (tmp_path / "labels.csv").write_text(
        "path,label\n" + "".join(f"images/0/{image.name},0\n" for image in images[:8])
    )
    options = {"ckpt": [paths["mid"]], "min_accuracy": 0.7, "max_drop": 0.3}
    assert [gate.passed for gate in get_summary(tmp_path / "labels.csv", low_client, **options).gates] == [
        True
    ] * 2
    for image in images[:2]:
        (source / "0" / image.name).write_bytes(b"")
    for image in images[2:4]:
        (source / "0" / image.name).unlink()
    summary = get_summary(tmp_path / "labels.csv", low_client, **options)
    assert (summary.images, summary.unreadable_images) == (4, 4)
    assert [gate.passed for gate in summary.gates] == [False] * 2


def test_max_drop_fails_without_images_of_old_labels(low_client, data, paths):
    (gate,) = get_summary(data / "mid", low_client, ckpt=[paths["mid"]], max_drop=1).gates
    assert (gate.value, gate.passed) == (None, False)


@pytest.mark.parametrize(
    ("names", "options"), [([], {}), (["low"], {}), ([], {"compare": 1}), (["mid"], {"compare": 0})]
)
def test_max_drop_refuses_to_run_without_a_distinct_baseline(low_client, data, paths, names, options):
    with pytest.raises(InvalidInputError, match="--max-drop"):
        get_summary(data / "test", low_client, ckpt=[paths[name] for name in names], max_drop=0.1, **options)


def test_stack_without_tasks_evaluates_a_checkpoint_only(create_stack, data, paths):
    client = LocalStackClient(create_stack().location)
    assert get_summary(data / "test", client, ckpt=[paths["low"]]).known_images == 24
    with pytest.raises(UnavailableError):
        get_summary(data / "test", client)


@pytest.mark.parametrize("name", ["min_accuracy", "max_drop", "target_precision"])
@pytest.mark.parametrize("value", [90, -0.1, float("nan")])
def test_options_refuse_values_that_are_not_fractions(name, value):
    with pytest.raises(ValidationError, match=name):
        EvaluationOptions(**{name: value})


def test_service_gives_the_results_of_its_stack(service, checkpoints, data, paths, tmp_path):
    service.stack.add(checkpoints["mid"])
    service.stack.rename_label("3", "4")
    source = shutil.copytree(data / "test", tmp_path / "test")
    (source / "0/empty.png").touch()
    local_client = LocalStackClient(service.stack.location)
    candidate_options = {"ckpt": [paths["high"]], "compare": 1}
    for token, options, excluded_fields in (
        ("", {"compare": 1}, LOCAL_FIELDS),
        (TOKEN, candidate_options, set()),
    ):
        with HttpStackClient(service.url, token) as client:
            actual, expected = (
                get_summary(source, stack_client, **options) for stack_client in (client, local_client)
            )
        assert all(getattr(actual, name) is None for name in excluded_fields)
        assert "0/empty.png" in actual.skipped[0]
        excluded_fields = excluded_fields | {"skipped"}
        assert actual.model_dump(exclude=excluded_fields) == approximate(
            expected.model_dump(exclude=excluded_fields)
        )
    with HttpStackClient(service.url, "") as client, pytest.raises(UnauthorizedError):
        get_summary(source, client, **candidate_options)
    run_dap("eval", source, "--server", service.url, "--min-accuracy", 0.99, code=1)


@pytest.mark.parametrize("seed", range(10))
def test_operating_point_has_the_largest_coverage_that_reaches_the_target(seed):
    generator = np.random.default_rng(seed)
    confidences = generator.integers(1, 10, 30) / 10  # with ties
    is_correct = generator.random(30) < confidences
    curve = compute_precision_curve(confidences, is_correct)
    for target in (0.3, 0.6, 0.8, 1):
        thresholds = [
            confidence for confidence in confidences if is_correct[confidences >= confidence].mean() >= target
        ]
        point = find_operating_point(curve, target)
        expected = (min(thresholds), np.mean(confidences >= min(thresholds))) if thresholds else None
        assert (point and (point.threshold, point.coverage)) == expected
