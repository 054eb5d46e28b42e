"""The scheduler in this process, where its batches can be observed."""

import asyncio
import io
from unittest.mock import Mock

import pytest

from dap_serve import Classifier
from dap_serve.errors import InvalidInputError, NotFoundError, TooLargeError
from dap_serve.schemas.predictions import serialize_prediction
from dap_service import scheduler
from dap_service.http.uploads import Part
from helpers.samples import approximate


@pytest.fixture
def classifier(full_stack):
    classifier = Classifier(full_stack)
    classifier.engine.batch_size = 16
    return classifier


def create_request(*files, top=2, task=None):
    return scheduler.InferenceRequest([Part(io.BytesIO(data), size=len(data)) for data in files], top, task)


def run_concurrently(classifier, requests):
    async def run_requests():
        instance = scheduler.Scheduler(classifier, Mock(), thread_count=1, queue_size=len(requests))
        return await asyncio.gather(*map(instance.run_request, requests), return_exceptions=True)

    return asyncio.run(run_requests())


def test_waiting_requests_share_batches_and_keep_their_results(classifier, images, monkeypatch):
    monkeypatch.setattr(scheduler, "run_cascade", spy := Mock(wraps=scheduler.run_cascade))
    results = run_concurrently(classifier, [create_request(path.read_bytes()) for path in images])
    batch_sizes = [len(call.args[2]) for call in spy.call_args_list]
    assert 1 < max(batch_sizes) <= classifier.engine.batch_size
    expected = [serialize_prediction(prediction) for prediction in classifier.predict(images, top=2)]
    assert [serialize_prediction(prediction) for (prediction,) in results] == approximate(expected)


def test_failing_request_does_not_affect_its_batch(classifier, images, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_SCORE_COUNT", 5)
    image = images[30].read_bytes()
    closed = create_request(image)
    closed.images[0].file.close()
    requests = [create_request(image), closed, create_request(b"text"), create_request(image, task="none")]
    requests += [create_request(*[image] * 3), create_request(image, task="low"), create_request(image)]
    first, closed_error, (image_error,), task_error, size_error, (low,), last = run_concurrently(
        classifier, requests
    )
    errors = [closed_error, image_error, task_error, size_error]
    assert list(map(type, errors)) == [ValueError, InvalidInputError, NotFoundError, TooLargeError]
    assert (low.task, last[0].label) == ("low", first[0].label)
