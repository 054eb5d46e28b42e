"""uvicorn's HTTP protocol, with the limits on connections and request headers that it lacks."""

import asyncio
import json
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_CONNECTIONS = 1024
MAX_HEADER_BYTES = 32 * 1024  # includes the URL; also bounds a chunked body's trailers
MAX_HEADER_COUNT = 100
MAX_PIPELINED_REQUESTS = 4
HEADER_TIMEOUT_SECONDS = 10
# Above the idle timeout of common proxies (60 to 600 s), so that none reuses a connection as it closes.
KEEP_ALIVE_SECONDS = 620


class BoundedHttpProtocol(HttpToolsProtocol):
    """Closes a connection that exceeds a limit, before its request reaches the application."""

    _header_timer: asyncio.TimerHandle | None = None
    _pending_bytes = 0  # received since the parser last completed a header section or produced body bytes

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive = max(self.timeout_keep_alive, KEEP_ALIVE_SECONDS)
        self._start_header_timer()
        if len(self.connections) > MAX_CONNECTIONS:
            idle = (other for other in self.connections if other is not self and other._is_idle())  # type: ignore[union-attr]
            if evicted := next(idle, None):
                evicted.shutdown()
            else:
                self._reject(HTTPStatus.SERVICE_UNAVAILABLE, f"The worker has {MAX_CONNECTIONS} connections.")

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), MAX_HEADER_BYTES):  # one read can hold many times the limit
            chunk = data[start : start + MAX_HEADER_BYTES]
            self._pending_bytes += len(chunk)
            super().data_received(chunk)
            if self._pending_bytes >= MAX_HEADER_BYTES:
                self._reject_headers()
            if self.transport.is_closing():
                return
        if self._is_idle():
            self._start_header_timer()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < MAX_HEADER_COUNT:
            super().on_header(name, value)
        else:
            self._reject_headers()

    def on_headers_complete(self) -> None:
        self._mark_progress()
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            self._reject_headers()
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self.transport.close()
        if not self.transport.is_closing():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._mark_progress()
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.transport.is_closing():
            super().on_message_complete()

    def _is_idle(self) -> bool:
        """Whether the connection is open and no request on it awaits a response."""
        return (self.cycle is None or self.cycle.response_complete) and not self.transport.is_closing()

    def _mark_progress(self) -> None:
        self._pending_bytes = 0
        self._cancel_header_timer()

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None

    def _reject_headers(self) -> None:
        self._reject(
            HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
            f"The URL and headers exceed the limit of {MAX_HEADER_BYTES} bytes or {MAX_HEADER_COUNT} fields.",
        )

    def _reject(self, status: HTTPStatus, message: str) -> None:
        if self._is_idle():
            body = json.dumps({"error": message})
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(STATUS_LINE[status] + f"{headers}\r\n\r\n{body}".encode())
        self.transport.close()
