"""The Python client and the HTTP stack client, compared with their local counterparts."""

import json

import numpy as np
import pytest
from PIL import Image

from dap_serve import Classifier, Client, DapError
from dap_serve.clients.http import HttpStackClient
from dap_serve.clients.local import LocalStackClient
from dap_serve.errors import InvalidInputError, NotFoundError, UnauthorizedError, UnavailableError
from dap_service.cli.background import reserve_port
from helpers.processes import TOKEN
from helpers.samples import modify_checkpoint


def get_outcome(function, *arguments):
    try:
        return function(*arguments)
    except DapError as error:
        return type(error)


def test_client_predicts_like_classifier(service, images, tmp_path):
    exif, picture = Image.Exif(), Image.open(images[0]).convert("RGB")
    exif[0x0112] = 6  # orientation
    picture.save(tmp_path / "rotated.png", exif=exif)
    sources = [images[0], str(images[8]), images[16].read_bytes(), np.asarray(picture)]
    sources += [Image.open(tmp_path / "rotated.png"), picture.convert("CMYK"), picture.convert("F")]
    with Client(service.url) as client:
        for source in sources:
            assert client.predict([source], top=2) == Classifier(service.stack).predict([source], top=2)


def test_client_raises_like_classifier(service, images, tmp_path):
    (tmp_path / "invalid.png").write_text("no")
    sources = [tmp_path / "invalid.png", tmp_path / "missing.png", None, images[0]]
    for classifier in (Client(service.url), Classifier(service.stack)):
        *errors, prediction = classifier.stream(sources)
        assert [type(error) for error in errors] == [InvalidInputError] * 3
        assert str(sources[0]) in str(errors[0])
        assert str(sources[1]) in str(errors[1])
        assert prediction.label == "0"
        with pytest.raises(InvalidInputError, match=r"invalid\.png"):
            classifier.predict(sources)
        with pytest.raises(InvalidInputError, match="top"):
            classifier.predict(images, top=0)
        with pytest.raises(NotFoundError, match="'absent'"):
            classifier.predict(images[:1], task="absent")


def test_client_reports_wrong_token_and_stopped_service(service, images):
    with pytest.raises(UnauthorizedError):
        HttpStackClient(service.url, "wrong").check_writable()
    with pytest.raises(UnavailableError, match=r"127\.0\.0\.1"):
        Client(f"http://127.0.0.1:{reserve_port()}").predict(images[:1])


def test_stack_clients_agree(service, checkpoints, images, tmp_path):
    (tmp_path / "invalid.png").write_text("no")
    smaller = modify_checkpoint(checkpoints["mid"], name="low")
    operations = [
        lambda client: client.list_tasks(),
        lambda client: client.list_tasks(0),
        lambda client: client.list_tasks(10**6),
        lambda client: client.list_versions(2, before=2),
        lambda client: client.get_base().id,
        lambda client: client.add(smaller),
        lambda client: client.add(smaller, replace=True),
        lambda client: client.add(smaller, replace=True, drop_labels=True, dry_run=True).dropped_labels,
        lambda client: client.remove(".."),
        lambda client: client.remove("a/b"),
        lambda client: client.remove("low", expect=0),
        lambda client: client.rollback(10**6),
        lambda client: client.rename_label("0", "\udc80"),
        lambda client: client.retire_label("absent"),
        lambda client: client.set_unknown_rate(float("nan")),
        lambda client: [
            next(client.predict_files([path], 2, None)) for path in (images[0], tmp_path / "invalid.png")
        ],
        lambda client: list(client.predict_files(images[:1], 1, "\n")),
    ]
    local_client, http_client = LocalStackClient(service.stack.location), HttpStackClient(service.url, TOKEN)
    for index, operation in enumerate(operations):
        assert get_outcome(operation, http_client) == get_outcome(operation, local_client), index


def test_checkpoint_download_reports_label_changes(service):
    service.stack.rename_label("0", "zéro")
    service.stack.retire_label("1")
    headers, expected = service.write_client.get("/v1/checkpoint?task=low").headers, {"0": "zéro", "1": None}
    assert (headers["Dap-Label-Change-Count"], json.loads(headers["Dap-Label-Changes"])) == ("2", expected)
    assert service.write_client.get("/v1/tasks").json()["tasks"][0]["relabelled"] == expected
