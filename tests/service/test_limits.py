"""No anonymous client can exhaust a worker or block other clients."""

import io
import resource
import time
from contextlib import ExitStack, suppress

import httpx
import pytest
from PIL import Image

from dap_serve.images import get_size_class
from dap_service.http import protocol
from dap_service.http.uploads import FILE_BUFFER_BYTES, MAX_MEMORY_BYTES, MB, UploadBudget
from helpers.processes import has_response, read_status_code, run_service, wait_until

QUEUE_SIZE, UPLOAD_MB = 4, 200
CLASSIFY_ROUTE = "POST /v1/classify"
LIVEZ = b"GET /livez HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def limited_service(full_stack, tmp_path_factory):
    settings = {"DAP_QUEUE": str(QUEUE_SIZE), "DAP_THREADS": "1", "DAP_UPLOAD_MB": str(UPLOAD_MB)}
    settings["DAP_ALLOWED_HOSTS"] = "DAP.example, *.proxy.example"
    with run_service(full_stack, tmp_path_factory.mktemp("limited"), **settings) as service:
        yield service


@pytest.fixture
def service(limited_service, images):
    """One worker with one inference thread, and an empty queue."""
    wait_until(lambda: limited_service.classify(images[0]).is_success)
    return limited_service


@pytest.fixture
def connections():
    with ExitStack() as stack:
        yield stack


def encode_png(side):
    Image.new("RGB", (side, side), "teal").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def send_form(service, files):
    request = httpx.Request("POST", service.url, files=[("image", data) for data in files])
    return service.start_upload(request.read(), content_type=request.headers["content-type"])


def count_predictions(service):
    return sum(value for key, value in service.read_metrics().items() if key[0] == "dap_predictions_total")


def test_disconnected_requests_leave_queue(service, images, connections):
    key, files = ("dap_request_seconds_count", CLASSIFY_ROUTE, "499"), [encode_png(800)] * 1000
    disconnect_count, prediction_count = service.read_metrics()[key], count_predictions(service)
    requests = [connections.enter_context(send_form(service, files)) for _ in range(QUEUE_SIZE + 1)]
    assert read_status_code(wait_until(lambda: next(filter(has_response, requests), None))) == 503
    connections.close()
    wait_until(
        lambda: service.read_metrics()[key] > disconnect_count and service.classify(images[0]).is_success
    )
    time.sleep(0.3)  # lets the running batch finish
    final_count = count_predictions(service)
    service.classify(images[0]).raise_for_status()
    assert count_predictions(service) == final_count + 1 < prediction_count + len(files)


def test_short_request_finishes_before_earlier_long_request(service, images, connections):
    prediction_count = count_predictions(service)
    long_request = connections.enter_context(send_form(service, [encode_png(800)] * 1000))
    wait_until(lambda: count_predictions(service) > prediction_count)
    assert service.classify(images[0]).is_success
    assert not has_response(long_request)


@pytest.mark.parametrize(("side", "size_class"), [(3000, "medium"), (7000, "large")])
def test_small_images_finish_before_earlier_large_images(service, images, connections, side, size_class):
    data, prediction_count = encode_png(side), count_predictions(service)
    assert get_size_class(data, 32) == size_class
    requests = [connections.enter_context(send_form(service, [data] * 100)) for _ in range(QUEUE_SIZE)]
    wait_until(lambda: sum(map(has_response, requests)) == QUEUE_SIZE // 2)
    refused = list(filter(has_response, requests))
    assert list(map(read_status_code, refused)) == [503] * len(refused)
    wait_until(lambda: count_predictions(service) > prediction_count)
    prediction_count = count_predictions(service)
    response = service.anonymous_client.post("/v1/classify", files=[("image", images[0].read_bytes())] * 50)
    assert len(response.json()["predictions"]) == 50
    assert count_predictions(service) - prediction_count - 50 < 25  # the images did not alternate
    assert not any(has_response(request) for request in requests if request not in refused)


def test_stalled_uploads_block_no_request_and_hold_little_memory(service, images, connections):
    (worker,) = service.find_processes("worker.service")
    memory, written_bytes, body = worker.memory_info().rss, worker.io_counters().write_chars, bytes(MB // 2)
    uploads = [connections.enter_context(service.start_upload(body, MB)) for _ in range(300)]
    assert service.classify(images[0]).is_success
    assert not any(map(has_response, uploads))
    min_spooled_bytes = len(uploads) * (len(body) - FILE_BUFFER_BYTES) - MAX_MEMORY_BYTES
    wait_until(lambda: worker.io_counters().write_chars - written_bytes >= min_spooled_bytes)
    assert worker.memory_info().rss - memory < len(uploads) * len(body) * 0.6
    uploads[0].sendall(body)
    assert read_status_code(uploads[0]) == 400  # it was still being served


def test_queued_uploads_count_against_upload_limit(service, connections):
    padded_image = encode_png(800).ljust(UPLOAD_MB * MB // 1500, b"\0")
    probe, prediction_count = bytes(UPLOAD_MB * MB // 2), count_predictions(service)
    queued = connections.enter_context(send_form(service, [padded_image] * 1000))
    wait_until(lambda: count_predictions(service) > prediction_count)  # so its upload is complete
    response = service.anonymous_client.post("/v1/classify", content=probe)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    queued.close()
    wait_until(lambda: service.anonymous_client.post("/v1/classify", content=probe).status_code == 400)


def test_upload_budget_counts_named_file_until_deleted(tmp_path):
    budget = UploadBudget(100)
    with (tmp_path / "upload").open("wb") as file:
        budget.reserve(file, 60)
    budget.release(file)
    budget.release_deleted_files()
    assert budget.used_bytes == 60
    (tmp_path / "upload").unlink()
    budget.release_deleted_files()
    assert budget.used_bytes == 0


def test_oversized_body_is_refused_before_it_arrives(service):
    with service.start_upload(b"abc", 10**10) as connection:
        assert read_status_code(connection) == 413
    assert service.anonymous_client.post("/v1/classify", files=[("image", b"x")] * 1001).status_code == 413


@pytest.mark.parametrize(
    "content",
    [
        LIVEZ + b"X: " + b"a" * protocol.MAX_HEADER_BYTES,
        LIVEZ + b"X: a\r\n" * protocol.MAX_HEADER_COUNT + b"\r\n",
        b"GET /" + b"a" * protocol.MAX_HEADER_BYTES,
    ],
    ids=["value", "count", "url"],
)
def test_oversized_headers_are_refused(service, content):
    with service.connect(content) as connection:
        assert read_status_code(connection) == 431
    assert service.anonymous_client.get("/livez", headers={"Cookie": "a" * 30_000}).is_success


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (
            b"POST /v1/classify HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ",
            b"a",
        ),
        (b"", LIVEZ + b"\r\n"),
    ],
    ids=["trailer", "pipeline"],
)
def test_endless_trailer_or_pipeline_closes_connection(service, start, repeated):
    with service.connect(start) as connection, pytest.raises(ConnectionError):
        connection.sendall(repeated * (32 * MB // len(repeated)))


def test_slow_headers_time_out_while_idle_connection_stays_open(service):
    with (
        service.connect(LIVEZ + b"\r\n") as idle,
        service.connect() as silent,
        service.connect(LIVEZ) as slow,
    ):
        wait_until(lambda: has_response(idle))

        def send_byte_or_close():
            with suppress(ConnectionError):
                slow.sendall(b"a")
            return has_response(slow)

        wait_until(send_byte_or_close, 3 * protocol.HEADER_TIMEOUT_SECONDS)
        assert silent.recv(1) == b""
        assert read_status_code(idle) == 200
        idle.sendall(LIVEZ + b"\r\n")
        assert read_status_code(idle) == 200


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "localhost:3000", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "[::1]:3000"}, 200),
        ({"Host": "dap.example", "Origin": "https://dap.example"}, 200),
        ({"Origin": "https://eu.proxy.example:8443"}, 200),
        ({"Host": "foreign.example", "Origin": "http://foreign.example"}, 403),
        ({"Host": "localhost.foreign.example"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "https://foreign.example"}, 403),
        ({"Origin": "http://192.0.2.1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_loopback_refuses_foreign_host_and_origin(service, headers, expected):
    for path in ("/v1/tasks", "/metrics", "/schema.json"):
        response = service.anonymous_client.get(path, headers=headers)
        assert (response.status_code, "DAP_ALLOWED_HOSTS" in response.text) == (expected, expected == 403)


def test_new_connection_replaces_idle_one_at_limit(service, images, connections):
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < 2 * protocol.MAX_CONNECTIONS:
        pytest.skip("needs a higher limit on open files")
    idle = [connections.enter_context(service.connect()) for _ in range(protocol.MAX_CONNECTIONS + 10)]
    assert service.classify(images[0]).is_success
    assert 10 < sum(map(has_response, idle)) < 20  # a closed connection is readable
