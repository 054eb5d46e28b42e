"""POST /v1/datasets/inspect, and the same uploads as jobs."""

import shutil
from pathlib import Path

import pytest

from helpers.datasets import write_tree


def create_form(field, paths):
    return [(field, (path, b"")) for path in paths.split()]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (
            [
                *create_form("dataset", "wrap/images/glass/a/1.png wrap/images/metal/1.png"),
                ("label", (None, "wood")),
                ("image", ("1.png", b"")),
                ("paper", ("1.png", b"")),
            ],
            ["glass", "metal", "wood", "paper"],
        ),
        (create_form("image", "../a/oak/1.png b/elm/1.png b/elm/1.png"), ["oak", "elm", "elm"]),
    ],
)
def test_inspect_labels_form_by_its_fields(service, form, expected):
    examples = service.write_client.post("/v1/datasets/inspect", files=form).json()["examples"]
    assert [example["label"] for example in examples] == expected
    assert [example["name"] for example in examples] == [name for _, (name, _) in form if name]


def test_inspect_summarizes_archive_and_needs_token(service, tmp_path):
    directory = write_tree(tmp_path / "set", "train/a/1.png test/a/1.png")
    body = Path(shutil.make_archive(directory, "gztar", directory)).read_bytes()
    assert service.anonymous_client.post("/v1/datasets/inspect", content=body).status_code == 401
    summary = service.write_client.post("/v1/datasets/inspect", content=body).json()
    assert summary["labels"] == {"a": {"train": 1, "validation": 0, "test": 1}}


def test_job_reads_label_file_with_options(service, images):
    rows = ["file,kind,split", "0.png,a,train", "1.png,b,train", "2.png,b,x"]
    form = [("dataset", (f"set/images/{number}.png", images[number].read_bytes())) for number in range(3)]
    form.append(("dataset", ("set/labels.csv", "\n".join(rows))))
    refusal = service.write_client.post("/v1/datasets/inspect?map_split=x=test", files=form)
    assert refusal.status_code == 400
    assert "--label-column" in refusal.json()["error"]
    query = "name=from-csv&quick=true&review=true&label_column=kind&map_split=x=test"
    response = service.write_client.post(f"/v1/jobs?{query}", files=form)
    job = service.wait_for_job(response.json()["id"])
    service.write_client.delete(response.headers["Location"]).raise_for_status()
    assert job["report"]["images"] == 2
