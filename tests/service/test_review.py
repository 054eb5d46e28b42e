import io
import json

import pytest
from PIL import Image

from dap_serve import Client, Stack
from dap_serve.errors import InvalidInputError
from dap_serve.review.queue import ReviewQueue
from dap_service.settings import Settings
from dap_training.data.index import read_index
from helpers.processes import TOKEN, run_dap, run_service, wait_until
from helpers.samples import add_capture, create_photo, encode_image


def send_feedback(service, ids, **fields):
    return service.write_client.post("/v1/feedback", json={"ids": ids, **fields})


def list_review(service, **query):
    return service.write_client.get("/v1/review", params=query).json()


def submit_job(service, name="reviewed", **query):
    return service.write_client.post("/v1/jobs", params={"name": name, "source": "review", **query})


def run_job(service, **query):
    return service.wait_for_job(submit_job(service, **query).raise_for_status().json()["id"])


def predict_label(service, image):
    return service.classify(image, capture=False).json()["predictions"][0]["label"]


def test_service_captures_nothing_by_default(service, images):
    assert service.classify(images[-1]).json()["predictions"][0]["id"]
    assert list_review(service)["capture"] == []
    assert not (service.stack.store.root / "review").exists()


def test_service_without_capture_reads_queue_before_first_listing(create_stack, tmp_path):
    stack = create_stack()
    capture = add_capture(ReviewQueue(stack.store))
    with run_service(stack, tmp_path) as service:
        wait_until(lambda: '"captures": 1' in service.log.read_text())
        stack.store.put(f"review/captures/{capture.id}.json", b"", replace=True)  # a read would now fail
        assert list_review(service)["groups"][0]["items"][0]["id"] == capture.id


def test_settings_reject_unknown_capture_reason(monkeypatch):
    monkeypatch.setenv("DAP_CAPTURE", "unknown,all")
    with pytest.raises(InvalidInputError, match=r"DAP_CAPTURE.*'all'"):
        Settings.from_environment()


def test_captured_image_is_private_and_deletable(capture_service, images, tmp_path):
    service, exif = capture_service, Image.Exif()
    exif[0x010F] = "private camera"
    (photo := tmp_path / "photo.jpg").write_bytes(encode_image(create_photo(), "JPEG", exif=exif))
    with Client(service.url, capture=False) as client:
        opted_out_id = client.predict(images[:1])[0].id
    capture_id = service.classify(photo).json()["predictions"][0]["id"]
    assert send_feedback(service, [capture_id], label="photo").is_success  # possibly before it is written
    page = list_review(service, subset="labelled")
    url = page["groups"][0]["items"][0]["thumbnail"]
    data = service.write_client.get(url).content
    assert Image.open(io.BytesIO(data)).size == (32, 32)
    assert b"private camera" not in data
    for method, path in [("GET", url), ("GET", "/v1/review"), ("POST", "/v1/feedback")]:
        assert service.anonymous_client.request(method, path).status_code == 401
    assert send_feedback(service, [opted_out_id], label="a").status_code == 404
    assert send_feedback(service, [capture_id], discard=True).json()["previous_labels"] == {"photo": 1}
    assert service.write_client.get(url).status_code == 404
    assert not list(service.stack.store.root.rglob("*.jpg"))


@pytest.mark.parametrize(
    ("fields", "name"),
    [({}, "label"), ({"label": "a", "discard": True}, "discard"), ({"label": "a\n"}, "label")],
)
def test_feedback_rejects_invalid_action(service, fields, name):
    response = send_feedback(service, ["0" * 32], **fields)
    assert (response.status_code, name in response.json()["error"]) == (400, True)


def test_review_job_learns_labels_and_their_corrections(capture_service, data, images):
    service = capture_service
    assert submit_job(service).status_code == 409  # nothing is labelled
    threes, fours = (sorted((data / "mid" / label).iterdir())[:12] for label in "34")
    three_ids, four_ids, (zero_id, *_) = map(service.capture, (threes, fours, images[:8]))
    send_feedback(service, three_ids, label="three")
    send_feedback(service, four_ids, label="mistake")
    send_feedback(service, [zero_id], label="corrected")
    assert submit_job(service, name="low").status_code == 409  # it was not trained on the queue
    assert service.write_client.post("/v1/jobs?name=a&source=review", content=b"zip").status_code == 400

    job = run_job(service, review=True)
    preview = job["preview"]
    assert (job["status"], job["quick"], preview["sample_images"]) == ("review", True, 32)
    assert 20 <= preview["changed_images"] == sum(change["images"] for change in preview["changes"]) < 32
    service.write_client.post(f"/v1/jobs/{job['id']}/publish").raise_for_status()
    labels = [predict_label(service, image) for image in (threes[0], fours[0], images[0], images[8])]
    assert labels == ["three", "mistake", "corrected", "1"]

    assert send_feedback(service, four_ids, label="four").json()["previous_labels"] == {"mistake": 12}
    send_feedback(service, [zero_id], discard=True)
    response = submit_job(service, name="other")
    assert (response.status_code, "'reviewed'" in response.json()["error"]) == (409, True)
    job = run_job(service)
    assert (job["status"], job["dropped_labels"]) == ("done", ["corrected", "mistake"])
    assert job["preview"]["labelled_images"] == 24
    assert predict_label(service, fours[0]) == "four"
    page = list_review(service)
    assert page["tasks"] == ["reviewed"]
    assert page["groups"][0]["suggested_label"] == "0"


def test_review_commands_agree_for_stack_and_server(capture_service, images, tmp_path):
    service, labels = capture_service, ["../=a/b", "007"]
    ids = service.capture(images[24:28])
    sources = [("--stack", service.stack.location), ("--server", service.url)]

    def run_review(*arguments, code=0):
        return run_dap("review", *arguments, code=code, DAP_TOKEN=TOKEN)

    for source, label, capture_id in zip(sources, labels, ids, strict=False):
        run_review("label", label, capture_id, *source)
    run_review("discard", ids[2], *sources[1])
    local, remote = (json.loads(run_review("list", "--json", *source).stdout) for source in sources)
    assert local == remote | {"capture": None}
    assert ids[3] in run_review("list", *sources[0]).stdout
    run_review("export", tmp_path / "export", *sources[1])
    index = read_index(tmp_path / "export")
    assert [(example.name, example.label) for example in index.examples] == [
        (f"{capture_id}.jpg", label) for capture_id, label in zip(ids, labels, strict=False)
    ]
    assert "export" in run_review("export", tmp_path / "export", *sources[0], code=2).stderr

    run_dap("stack", "copy", service.stack.location, backup := tmp_path / "backup")
    assert not (backup / "review").exists()
    run_dap("stack", "copy", service.stack.location, backup, "--review")
    assert sorted(ReviewQueue(Stack(backup).store).read_state().labels.values()) == labels


def test_captures_are_bounded_and_survive_a_killed_worker(create_stack, images, tmp_path):
    settings = {"DAP_CAPTURE": "sample", "DAP_CAPTURE_SAMPLE_RATE": "1", "DAP_CAPTURE_MAX_IMAGES": "3"}
    with run_service(stack := create_stack("low"), tmp_path, **settings) as service:
        (labelled_id,) = service.capture(images[:1])
        send_feedback(service, [labelled_id], label="a")
        ids = [service.classify(image).json()["predictions"][0]["id"] for image in images[8:64:8]]
        queue = ReviewQueue(stack.store)
        wait_until(lambda: list(queue.read_state().captures) == [labelled_id, *ids[-3:]])
        service.find_processes("worker.service")[0].kill()
    queue = ReviewQueue(stack.store)
    assert [capture.id for capture in queue.read_state().labelled] == [labelled_id]
    assert all(map(queue.read_image, [labelled_id, *ids[-3:]]))
