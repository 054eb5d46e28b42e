import os
import shutil
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from dap_serve import Classifier
from dap_serve.clients.local import LocalStackClient
from dap_serve.errors import NotFoundError, UnavailableError
from dap_serve.formats.review import decode_queries
from dap_serve.inference.cascade import run_cascade
from dap_serve.review import grouping, recorder
from dap_serve.review.estimates import estimate_production_accuracy, predict_captures
from dap_serve.review.queue import CAPTURES, FEEDBACK, IMAGES, Retention, ReviewQueue
from dap_serve.review.recorder import CapturePolicy, CaptureRecorder
from dap_serve.schemas.predictions import Prediction
from dap_serve.schemas.review import FeedbackRequest, ReviewQuery
from dap_serve.storage.local import LocalStore
from helpers.processes import FIXTURES, wait_until
from helpers.samples import add_capture

NO_LIMITS = {"max_count": 10**6, "max_bytes": 10**12, "max_age_seconds": 10**12}


@pytest.fixture
def queue(tmp_path):
    return ReviewQueue(LocalStore(tmp_path))


def send_feedback(queue, ids, **fields):
    return queue.apply_feedback(FeedbackRequest(ids=ids, **fields))


def start_recorder(queue, reasons, classifier, outcomes):
    policy = CapturePolicy(reasons, min_confidence=1.1, sample_rate=1, duplicate_cosine=0.9999)
    return CaptureRecorder(
        queue, policy, Retention(**NO_LIMITS), classifier.loader.get_engine, outcomes.append
    )


def submit_images(capture_recorder, classifier, images):
    """Submit no query, as after an early exit."""
    snapshot = classifier.get_snapshot()
    for image, prediction in zip(images, classifier.predict(images), strict=True):
        capture_recorder.submit(
            replace(prediction, early_exit=False), snapshot.base, snapshot.read_pixels(image), None
        )


def test_prediction_ids_are_unique_and_outside_equality(full_stack, images):
    classifier = Classifier(full_stack)
    first, second = (classifier.predict(images[:1])[0] for _ in range(2))
    assert first == second
    assert first.id != second.id


@pytest.mark.parametrize(
    ("unknown", "confidence", "expected"),
    [(False, 0.9, []), (False, 0.7, ["unsure"]), (True, 0.9, ["unknown"])],
)
def test_policy_selects_only_enabled_reasons(unknown, confidence, expected):
    prediction = Prediction("a", confidence, "task", unknown, [], False, False, 1)
    assert CapturePolicy(["unknown", "unsure"], 0.8, 1, 1).select_reasons(prediction) == expected
    assert CapturePolicy(["sample"], 0.8, 1, 1).select_reasons(prediction) == ["sample"]
    assert CapturePolicy(["unsure"], 1, 1, 1).select_reasons(replace(prediction, early_exit=True)) == []


@pytest.mark.parametrize(("reason", "capture_count"), [("unsure", 2), ("sample", 4)])
def test_recorder_stores_a_repeated_image_once(queue, full_stack, images, reason, capture_count):
    classifier, outcomes = Classifier(full_stack), []
    for selected_images in ([images[0], images[20], images[0]], [images[20]]):  # as two workers
        capture_recorder = start_recorder(ReviewQueue(queue.store), [reason], classifier, outcomes)
        submit_images(capture_recorder, classifier, selected_images)
        capture_recorder.stop()
    assert Counter(outcomes) == {"stored": 2, "duplicate": 2}
    assert (len(queue.read_state().captures), len(queue.store.list_names(IMAGES))) == (capture_count, 2)


def test_recorder_drops_overflow_and_resumes_after_store_failure(queue, full_stack, images, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_PENDING_BYTES", 2 * 32 * 32 * 3)
    monkeypatch.setattr(recorder, "RETRY_SECONDS", 0.05)
    (blocking_file := queue.store.root / "review").write_text("a file, where the store needs a directory")
    classifier, outcomes = Classifier(full_stack), []
    capture_recorder = start_recorder(queue, ["unsure"], classifier, outcomes)
    submit_images(capture_recorder, classifier, images[:40:8])
    time.sleep(3 * recorder.FLUSH_INTERVAL_SECONDS)
    assert outcomes == ["overflow"] * 3
    blocking_file.unlink()
    wait_until(lambda: outcomes.count("stored") == 2)
    capture_recorder.stop()


def test_stored_queries_reproduce_first_pass_predictions(queue, create_stack, images):
    classifier = Classifier(create_stack("low"))
    snapshot = classifier.get_snapshot("low")  # at full depth
    decisions = run_cascade(
        snapshot, classifier.engine, np.stack(list(map(snapshot.read_pixels, images[:24])))
    )
    captures = [add_capture(queue, query=decisions.queries[row]) for row in range(24)]
    actual = [prediction.confidence for prediction in predict_captures(snapshot, captures)]
    assert actual == pytest.approx(decisions.probabilities.max(1), abs=0.01)


def test_later_label_wins_when_clocks_disagree(queue, monkeypatch):
    capture = add_capture(queue)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: int((time.time() + 3600) * 1e9))
        send_feedback(queue, [capture.id], label="first")
    result = send_feedback(ReviewQueue(queue.store), [capture.id], label="second")
    assert result.previous_labels == {"first": 1}
    assert queue.read_state().labels == {capture.image: "second"}
    send_feedback(queue, [capture.id], label=None)
    assert queue.read_state().labels == {}


def test_feedback_with_a_missing_id_changes_nothing(queue):
    with pytest.raises(NotFoundError, match="0" * 32):
        send_feedback(queue, [add_capture(queue).id, "0" * 32], label="a")
    assert queue.read_state().labels == {}


def test_discard_deletes_image_repeats_and_label(queue):
    capture, _ = (add_capture(queue, image=b"same") for _ in range(2))
    send_feedback(queue, [capture.id], label="a")
    send_feedback(queue, [capture.id], discard=True)
    assert queue.store.list_names(IMAGES) == queue.store.list_names(CAPTURES) == []
    add_capture(queue, image=b"same")
    assert queue.read_state().labelled == []


@pytest.mark.parametrize("limit", [{"max_count": 2}, {"max_bytes": 2500}, {"max_age_seconds": 250}])
def test_evict_deletes_oldest_unlabelled_captures(queue, limit):
    captures = [
        add_capture(queue, image=os.urandom(1000), age_seconds=age) for age in (500, 400, 300, 200, 100)
    ]
    send_feedback(queue, [captures[0].id], label="kept")
    assert list(queue.evict(Retention(**NO_LIMITS | limit)).captures.values()) == [captures[0], *captures[3:]]
    assert len(queue.store.list_names(IMAGES)) == 3


def test_queue_recovers_from_interrupted_writes(queue):
    capture, root = add_capture(queue), queue.store.root
    old_files = [root / IMAGES / f"{'a' * 64}.jpg", root / CAPTURES / ".1.partial"]
    for path in [*old_files, root / CAPTURES / f"{'0' * 32}.json", root / IMAGES / f"{'b' * 64}.jpg"]:
        path.touch()
    for path in [*old_files, root / IMAGES / f"{capture.image}.jpg"]:
        os.utime(path, (1, 1))
    assert list(queue.evict(Retention(**NO_LIMITS | {"max_age_seconds": 60})).captures) == [capture.id]
    queue.delete_orphans()
    assert queue.store.list_names(CAPTURES) == [f"{capture.id}.json"]
    assert set(queue.store.list_names(IMAGES)) == {f"{capture.image}.jpg", f"{'b' * 64}.jpg"}


def test_evict_deletes_nothing_while_feedback_is_damaged(queue):
    send_feedback(queue, [add_capture(queue, age_seconds=100).id], label="a")
    next((queue.store.root / FEEDBACK).iterdir()).write_text("{")
    with pytest.raises(UnavailableError, match=FEEDBACK):
        ReviewQueue(queue.store).evict(Retention(**NO_LIMITS | {"max_age_seconds": 1}))
    assert len(queue.store.list_names(IMAGES)) == 1


def test_production_accuracy_uses_only_the_sample(queue):
    sample = [add_capture(queue, reasons=["sample"]).id for _ in range(11)]
    send_feedback(queue, sample[:8], label="predicted")
    send_feedback(queue, [*sample[8:10], add_capture(queue).id], label="other")
    production = estimate_production_accuracy(queue.read_state())
    assert (production.sampled, production.labelled, production.accuracy) == (11, 10, 0.8)
    expected = binomtest(8, 10).proportion_ci(method="wilson")
    assert production.accuracy_interval == pytest.approx(tuple(expected), abs=1e-4)


def test_production_accuracy_counts_repeats_without_narrowing_interval(queue):
    repeats = [add_capture(queue, image=b"same", reasons=["sample"]).id for _ in range(99)]
    send_feedback(queue, repeats[:1], label="predicted")
    send_feedback(queue, [add_capture(queue, reasons=["sample"]).id], label="other")
    production = estimate_production_accuracy(queue.read_state())
    assert production.accuracy == 0.99
    assert production.accuracy_interval[0] < 0.3


@pytest.mark.parametrize("noise", [0.05, 0.5])
@pytest.mark.parametrize("max_partition_size", [1000, 40])
def test_cluster_queries_separates_classes_at_any_density(noise, max_partition_size, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_PARTITION_SIZE", max_partition_size)
    generator = np.random.default_rng(0)
    labels = generator.permutation(np.arange(60) % 4)
    queries = 1 + noise * (2 * generator.normal(size=(4, 256))[labels] + generator.normal(size=(60, 256)))
    clusters = grouping.cluster_queries(queries)
    assert sorted(np.concatenate(clusters)) == list(range(60))
    assert len(clusters) <= 8
    assert all(len(set(labels[rows])) == 1 for rows in clusters)


def test_list_review_pages_hold_each_image_once(tmp_path):
    client = LocalStackClient(tmp_path)
    query = np.ones(16)  # one cluster, which exceeds a group's size
    ids = [add_capture(client.review_queue, query=query).id for _ in range(130)]
    ids += [add_capture(client.review_queue, query=query, reasons=["unknown", "sample"]).id]
    pages = [client.list_review(ReviewQuery(offset=offset, limit=2)) for offset in (0, 2)]
    groups = [group for page in pages for group in page.groups]
    assert [page.next_offset for page in pages] == [2, None]
    assert [(len(group.items), group.sample) for group in groups] == [(100, False), (30, False), (1, True)]
    assert sorted(item.id for group in groups for item in group.items) == sorted(ids)


def test_format1_review_records_open(tmp_path):
    queue = ReviewQueue(LocalStore(shutil.copytree(FIXTURES / "format1-review", tmp_path / "stack")))
    state = queue.read_state()
    (capture,) = state.labelled
    assert (capture.reasons, capture.prediction.label) == (["unknown", "sample"], "predicted")
    assert decode_queries([capture]).tolist() == [[0.5, -0.25, 1, 0]]
    assert queue.read_image(capture.id).startswith(b"\xff\xd8")
    assert state.labels == {capture.image: "second"}
    assert queue.read_training_labels(*queue.list_trained_checkpoints()) == {capture.image: "first"}
