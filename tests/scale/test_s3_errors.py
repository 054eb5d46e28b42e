"""S3Store against a loopback server that returns scripted responses."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dap_serve import Stack
from dap_serve.errors import CorruptDataError, UnavailableError
from dap_serve.storage import s3

OK = (200, None)


class ScriptedHandler(BaseHTTPRequestHandler):
    """Responds with the server's `responses`, each a status and an S3 error code. The last one repeats."""

    def send_next_response(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay_seconds)
        self.server.methods.append(self.command)
        responses = self.server.responses
        status, code = responses.pop(0) if len(responses) > 1 else responses[0]
        body = f"<Error><Code>{code}</Code></Error>".encode() if code else b"data"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = send_next_response

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as http_server:
        http_server.responses, http_server.methods, http_server.delay_seconds = [OK], [], 0
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (301, "PermanentRedirect", "AWS_REGION"),
        (400, "AuthorizationHeaderMalformed", "AWS_REGION"),
        (400, "ExpiredToken", "AWS_SESSION_TOKEN"),
        (403, "InvalidAccessKeyId", "AWS_ACCESS_KEY_ID"),
        (403, "AccessDenied", "IAM"),
        (404, "NoSuchBucket", "bucket"),
    ],
)
@pytest.mark.parametrize("attribute", ["has_base", "version"])  # a HEAD request, and a listing
def test_error_names_its_cause(server, status, code, expected, attribute):
    server.responses = [(status, code)]
    with pytest.raises(UnavailableError, match=expected) as raised:
        getattr(Stack("s3://models/stack"), attribute)
    assert not isinstance(raised.value, CorruptDataError)
    assert "127.0.0.1" not in str(raised.value)


def test_create_only_put_retries_conflict(server, monkeypatch):
    monkeypatch.setattr(s3.S3Store, "check_writable", lambda _: None)
    store = s3.S3Store("s3://models")
    server.responses = [(409, "ConditionalRequestConflict"), (404, "NoSuchKey"), OK]
    assert store.put("key", b"new", replace=False)
    assert server.methods == ["PUT", "GET", "PUT"]
    server.responses = [(412, "PreconditionFailed"), OK]
    assert not store.put("key", b"new", replace=False)


def test_get_retries_throttling(server, monkeypatch):
    server.responses = [(503, "SlowDown")] * 6 + [OK]
    assert s3.S3Store("s3://models").get("key") == b"data"
    monkeypatch.setattr(s3, "THROTTLE_RETRY_SECONDS", 0)
    server.responses = [(503, "SlowDown")]
    with pytest.raises(UnavailableError, match="SlowDown"):
        s3.S3Store("s3://models").get("key")


def test_large_upload_is_exempt_from_read_timeout(server, monkeypatch):
    monkeypatch.setattr(s3, "READ_TIMEOUT_SECONDS", 0.05)
    store, server.delay_seconds = s3.S3Store("s3://models"), 0.3
    assert store.put("key", bytes(2 * s3.LARGE_UPLOAD_BYTES), replace=True)
    with pytest.raises(UnavailableError):
        store.get("key")
