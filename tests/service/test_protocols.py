"""Other serving protocols, each through its own client."""

import base64
import json
from functools import partial

import bentoml
import numpy as np
import pytest
import tritonclient.http as triton
from bentoml.exceptions import BentoMLException
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from helpers.processes import run_service
from helpers.samples import approximate

READ_TOKEN = "reader"
AUTHORIZATION = {"Authorization": f"Bearer {READ_TOKEN}"}
OUTPUT_NAMES = ("label", "confidence", "task", "unknown")


@pytest.fixture(scope="module")
def service(full_stack, tmp_path_factory):
    with run_service(full_stack, tmp_path_factory.mktemp("protocols"), DAP_READ_TOKEN=READ_TOKEN) as service:
        service.anonymous_client.headers.update(AUTHORIZATION)
        yield service


@pytest.fixture
def triton_client(service):
    with triton.InferenceServerClient(service.url.removeprefix("http://")) as client:
        yield client


def classify_natively(service, image, **options):
    return approximate(service.classify(image, **options).json()["predictions"][0])


def create_input(files):
    tensor = triton.InferInput("image", [len(files)], "BYTES")
    tensor.set_data_from_numpy(np.array(files, object))
    return [tensor]


def test_bentoml_client_classifies_image(service, images, tmp_path):
    with bentoml.SyncHTTPClient(service.url, token=READ_TOKEN) as client:
        assert client.classify(image=images[30]) == classify_natively(service, images[30]) | {"version": 3}
        options = {"top": 2, "task": "low", "version": 2}
        expected = classify_natively(service, images[30], **options) | {"version": 2}
        assert client.classify(images[30], **options) == expected
        (tmp_path / "text.png").write_text("not an image")
        for arguments, cause in [
            ({"image": tmp_path / "text.png"}, "text.png"),
            ({"image": images[0], "top": 0}, "top"),
            ({"image": f"{service.url}/v1/status"}, "URL"),
        ]:
            with pytest.raises(BentoMLException, match=cause) as error:
                client.classify(**arguments)
            assert error.value.error_code == 400
    with (
        bentoml.SyncHTTPClient(service.url, token="wrong") as client,
        pytest.raises(BentoMLException) as error,
    ):
        client.classify(image=images[0])
    assert error.value.error_code == 401


def test_hugging_face_client_classifies_image(service, images):
    url = f"{service.url}/v1/image-classification"
    client = InferenceClient(url, token=READ_TOKEN)
    for top_k in (None, 2):  # sent as a raw body and as JSON
        scores = client.image_classification(images[30], top_k=top_k)
        expected = classify_natively(service, images[30], top=top_k or 5)["top"]
        assert [{"label": score.label, "confidence": score.score} for score in scores] == expected
    for call, status_code in [
        (partial(client.image_classification, b"not an image"), 400),
        (partial(client.image_classification, images[0], function_to_apply="sigmoid"), 400),
        (partial(InferenceClient(url, token="wrong").image_classification, images[0]), 401),
    ]:
        with pytest.raises(HfHubHTTPError) as error:
            call()
        assert error.value.response.status_code == status_code


def test_triton_client_reads_health_and_metadata(triton_client):
    assert triton_client.is_server_live()
    assert triton_client.is_server_ready()
    assert triton_client.get_server_metadata(AUTHORIZATION)["extensions"] == ["binary_tensor_data"]
    for name, version, expected in [
        ("dap", "", True),
        ("dap", "1", True),
        ("dap", "9", False),
        ("x", "", False),
    ]:
        assert triton_client.is_model_ready(name, version, AUTHORIZATION) == expected
    metadata = triton_client.get_model_metadata("dap", headers=AUTHORIZATION)
    assert metadata["versions"] == ["3"]
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    assert tuple(output["name"] for output in metadata["outputs"]) == OUTPUT_NAMES
    assert triton_client.get_model_metadata("dap", "2", AUTHORIZATION)["versions"] == ["2"]


@pytest.mark.parametrize(("version", "is_binary"), [(3, None), (1, True), (2, False)])
def test_triton_client_classifies_batch(service, triton_client, images, version, is_binary):
    paths, prediction_count = images[::9], service.read_metrics()["dap_predictions_total", "low"]
    result = triton_client.infer(
        "dap",
        create_input([path.read_bytes() for path in paths]),
        model_version="" if version == 3 else str(version),
        outputs=None
        if is_binary is None
        else [triton.InferRequestedOutput(n, is_binary) for n in OUTPUT_NAMES],
        request_id="batch-7",
        headers=AUTHORIZATION,
    )
    assert service.read_metrics()["dap_predictions_total", "low"] > prediction_count
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("batch-7", str(version))
    expected = [classify_natively(service, path, version=version) for path in paths]
    for name in OUTPUT_NAMES:
        actual = [
            item.decode() if isinstance(item, bytes) else item for item in result.as_numpy(name).tolist()
        ]
        assert actual == [prediction[name] for prediction in expected]


def test_triton_client_receives_errors(triton_client, images):
    image = images[0].read_bytes()
    for files, options, status_code, cause in [
        ([image, b"text"], {}, "400", r"image\[1\]"),
        ([image], {"request_compression_algorithm": "gzip"}, "400", "Content-Encoding"),
        ([image], {"outputs": [triton.InferRequestedOutput("logits")]}, "400", "outputs"),
        ([image], {"parameters": {"task": "none"}}, "404", "none"),
        ([image], {"model_version": "9"}, "404", "9"),
        ([image], {"headers": {}}, "401", "token"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=cause) as error:
            triton_client.infer("dap", create_input(files), **{"headers": dict(AUTHORIZATION)} | options)
        assert error.value.status() == status_code


def test_open_inference_accepts_base64_and_validates_lengths(service, images):
    url, image = "/v2/models/dap/infer", images[0].read_bytes()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1]}
    body = {"inputs": [tensor | {"data": [base64.b64encode(image).decode()]}], "outputs": [{"name": "label"}]}
    (output,) = service.anonymous_client.post(url, json=body).json()["outputs"]
    assert output["data"] == [classify_natively(service, images[0])["label"]]
    element = len(image).to_bytes(4, "little") + image
    for data, declared_size, extra_length, cause in [
        (element, len(element) + 1, 0, "binary_data_size"),
        (element[:-1], len(element) - 1, 0, "length prefix"),
        (element * 2, len(element) * 2, 0, "shape"),
        (element, len(element), 10**6, "Inference-Header-Content-Length"),
    ]:
        header = json.dumps(
            {"inputs": [tensor | {"parameters": {"binary_data_size": declared_size}}]}
        ).encode()
        headers = {"Inference-Header-Content-Length": str(len(header) + extra_length)}
        response = service.anonymous_client.post(url, content=header + data, headers=headers)
        assert (response.status_code, cause in response.json()["error"]) == (400, True)
