import base64
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from dap_serve import Classifier
from dap_serve.schemas.predictions import serialize_prediction
from helpers.processes import TOKEN, wait_until
from helpers.samples import approximate, create_invalid_files, create_valid_files, modify_checkpoint


def predict_locally(service, images, version=None, **options):
    predictions = Classifier(service.stack, version=version).predict(images, **options)
    return approximate(list(map(serialize_prediction, predictions)))


def test_classify_matches_classifier(service, checkpoints, images):
    version = service.write_client.post("/v1/tasks", content=checkpoints["high"].data).json()["version"]
    expected = predict_locally(service, images, top=2)
    form = service.anonymous_client.post(
        "/v1/classify?top=2", files=[("image", image.read_bytes()) for image in images]
    )
    assert form.json() == {"version": version, "predictions": expected}
    assert service.classify(images[-1], top=2).json()["predictions"] == expected[-1:]
    assert service.classify(images[-1], task="low").json()["predictions"][0]["task"] == "low"


def test_classify_reports_invalid_images_by_index(service):
    valid, invalid = [data for data, _ in create_valid_files().values()], create_invalid_files()
    files = [("image", (name, data)) for name, (data, _) in invalid.items()] + [
        ("image", data) for data in valid
    ]
    results = service.anonymous_client.post("/v1/classify", files=files).json()["predictions"]
    assert results[len(invalid) :] == predict_locally(service, valid)
    for result, (name, (data, cause)) in zip(results, invalid.items(), strict=False):
        assert name in result["error"]
        single = service.anonymous_client.post("/v1/classify", content=data)
        assert single.is_client_error
        assert cause in single.json()["error"]


def test_invalid_requests_name_cause_and_leave_stack_unchanged(service, checkpoints, images):
    version, image = service.stack.version, images[0].read_bytes()
    foreign, duplicate = (
        modify_checkpoint(checkpoints["mid"], base="f" * 64),
        modify_checkpoint(checkpoints["mid"], name="low"),
    )
    for route, body, status, cause in [
        ("tasks", image, 400, "checkpoint"),
        ("tasks", foreign.data, 400, "ffffffff"),
        ("tasks", duplicate.data, 409, "replace"),
        ("tasks?expect=0", checkpoints["mid"].data, 409, "expect"),
        ("rollback", b"", 400, "version"),
        ("rollback", b'{"version": 99999}', 404, "99999"),
        ("classify?top=0", image, 400, "top"),
        ("classify?version=99999", image, 404, "99999"),
        ("classify?version=1&min_version=2", image, 400, "min_version"),
        ("classify", b'{"image": "not base64!"}', 400, "base64"),
        ("classify", b'{"image": "http://localhost/leaf.jpg"}', 400, "URL"),
        ("classify", b'{"image": "AAAA", "threshold": 0.8}', 400, "threshold"),
        ("classify", b'{"image": []}', 400, "image"),
        ("classify", b'{"image": "AAAA', 400, "JSON"),
        ("classify", b'{"image": [' + b"[]," * 200_000 + b"[]]}", 413, "elements"),
        ("classify?task=none", image, 404, "none"),
        ("classify?min_version=99999", image, 503, "99999"),
    ]:
        response = service.write_client.post(f"/v1/{route}", content=body)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text
        assert service.stack.location not in response.text
    assert service.write_client.put("/v1/base", content=image).status_code == 400
    assert service.write_client.post("/v1/tasks?dry_run=true", content=checkpoints["mid"].data).json()[
        "cost"
    ]["tasks"]
    assert service.stack.version == version


def test_classify_accepts_base64_json(service, images):
    files = [path.read_bytes() for path in images[::40]] + [images[0].read_bytes() + bytes(2**20)]
    encoders = [
        base64.b64encode,
        base64.encodebytes,
        lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
        lambda data: b"data:image/png;base64," + base64.b64encode(data),
    ]
    expected = predict_locally(service, files)
    for encode in encoders:
        texts = [encode(data).decode() for data in files]
        for image, predictions in ((texts[0], expected[:1]), (texts, expected)):
            response = service.anonymous_client.post("/v1/classify", json={"image": image})
            assert response.json()["predictions"] == predictions


def test_classify_names_unsupported_body_encodings(service, images):
    image = images[0].read_bytes()
    for body, headers, cause in [
        (gzip.compress(image), {"Content-Encoding": "gzip"}, "Content-Encoding"),
        (image, {"Content-Type": "multipart/form-data"}, "boundary"),
    ]:
        response = service.anonymous_client.post("/v1/classify", content=body, headers=headers)
        assert (response.status_code, cause in response.json()["error"]) == (400, True)
    mislabelled = {"Content-Type": "application/json"}
    assert service.anonymous_client.post("/v1/classify", content=image, headers=mislabelled).is_success


def test_classify_uses_requested_version(service, checkpoints, images):
    versions = [1]
    for index in range(5):  # more than stay loaded
        versions.append(service.stack.add(modify_checkpoint(checkpoints["mid"], name=f"mid{index}")).version)
    for version in [*versions, 1]:
        expected = {"version": version, "predictions": predict_locally(service, images[24:25], version)}
        assert service.classify(images[24], version=version).json() == expected
    assert service.classify(images[24]).json()["version"] == versions[-1]


def test_every_route_refuses_unknown_query_parameter(service):
    version, paths = service.stack.version, service.anonymous_client.get("/openapi.json").json()["paths"]
    operations = [(method, path) for path in paths for method in paths[path]]
    assert len(operations) >= 20
    for method, path in operations:
        response = service.write_client.request(method, path, params={"threshold": 0.8})
        assert (response.status_code, "'threshold'" in response.json()["error"]) == (400, True), path
    assert service.stack.version == version
    assert service.anonymous_client.get("/?utm_source=mail").is_success


def test_writes_require_token_and_log_omits_it(service):
    paths = service.anonymous_client.get("/openapi.json").json()["paths"]
    writes = [
        (method, path)
        for path in paths
        for method in paths[path]
        if method != "get" and not any(word in path for word in ("classif", "infer"))
    ]
    assert len(writes) >= 10
    for method, path in [*writes, ("get", "/v1/checkpoint"), ("get", "/v1/jobs")]:
        for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {b"Authorization": "Bearer é".encode()}):
            assert service.anonymous_client.request(method, path, headers=headers).status_code == 401, path
    assert TOKEN not in service.log.read_text()


def test_task_name_is_escaped_in_paths_and_headers(service, checkpoints):
    name = '../a/b "é" <i>?#%41'
    checkpoint = modify_checkpoint(checkpoints["mid"], name=name)
    service.write_client.post("/v1/tasks", content=checkpoint.data)
    download = service.write_client.get("/v1/checkpoint", params={"task": name})
    assert download.content == checkpoint.data
    assert not set('/"<') & set(download.headers["content-disposition"])
    assert (
        service.write_client.delete(f"/v1/tasks/{quote(name, safe='')}").json()["change"] == f"remove {name}"
    )


def test_classify_reads_each_write_and_never_mixes_versions(service, checkpoints, images):
    files, is_done = [("image", images[n].read_bytes()) for n in (0, 24, 0)], False
    labels = {}

    def generate_load():
        results = []
        while not is_done:
            results.append(
                service.anonymous_client.post("/v1/classify?top=99", files=files).raise_for_status().json()
            )
        return results

    writes = [
        (lambda: service.write_client.post("/v1/tasks", content=checkpoints["mid"].data), "01234"),
        (lambda: service.write_client.delete("/v1/tasks/low"), "34"),
        (lambda: service.write_client.post("/v1/rollback", json={"version": 1}), "012"),
    ]
    labels[service.stack.version] = set("012")
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(generate_load) for _ in range(2)]
        try:
            for iteration in range(200):
                write, expected = writes[iteration % 3]
                labels[version := write().json()["version"]] = set(expected)
                assert service.classify(images[0]).json()["version"] == version
        finally:
            is_done = True
    results = [result for future in futures for result in future.result()]
    assert len({result["version"] for result in results}) > 50
    for result in results:
        for prediction in result["predictions"]:
            assert {score["label"] for score in prediction["top"]} == labels[result["version"]]


def test_metrics_aggregate_workers_with_bounded_labels(service, images):
    before = service.read_metrics()["dap_predictions_total", "low"]
    for _ in range(10):
        service.classify(images[0])
    service.write_client.delete("/v1/tasks/nonexistent")
    after = service.read_metrics()
    assert after["dap_predictions_total", "low"] == before + 10
    assert {("dap_unknowns_total",), ("dap_second_passes_total",)} <= after.keys()
    assert "nonexistent" not in str(after)
    wait_until(lambda: service.read_metrics()["dap_version",] == service.stack.version)
    lines = [json.loads(line) for line in service.log.read_text().splitlines() if line.startswith("{")]
    assert any(
        (line.get("route"), line.get("status")) == ("DELETE /v1/tasks/{name:path}", 404) for line in lines
    )


@pytest.mark.parametrize("path", ["/docs.json", "/openapi.json"])
def test_openapi_lists_classify(service, path):
    assert "/v1/classify" in service.anonymous_client.get(path).json()["paths"]
