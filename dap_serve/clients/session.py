"""Requests to a service's `/v1` routes, with its errors raised as this package's exception types."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from dap_serve.errors import DapError, InvalidInputError, OverloadedError, UnavailableError, get_error_type

CONNECT_TIMEOUT_SECONDS = 10
DEFAULT_TIMEOUT_SECONDS = 300
MAX_OVERLOAD_ATTEMPTS = 30

type Body = bytes | Iterable[bytes] | None


class ServiceSession:
    """A thread-safe connection pool. `token` defaults to $DAP_TOKEN, then $DAP_READ_TOKEN."""

    def __init__(self, url: str, token: str | None = None, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidInputError(
                f"The server is {url!r}, but must be a URL such as http://localhost:3000."
            )
        if token is None:
            token = os.environ.get("DAP_TOKEN") or os.environ.get("DAP_READ_TOKEN") or ""
        if not (token := token.strip()).isprintable():  # httpx would quote the token in its own error
            raise InvalidInputError("The token contains a control character.")
        try:
            self._client = httpx.Client(
                base_url=url,
                headers={b"Authorization": f"Bearer {token}".encode()} if token else {},
                timeout=httpx.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT_SECONDS)),
            )
        except httpx.InvalidURL as error:
            raise InvalidInputError(f"The server's URL is not valid: {error}.") from None

    def close(self) -> None:
        self._client.close()

    @retry(
        retry=retry_if_exception_type(OverloadedError),
        wait=wait_fixed(1),
        stop=stop_after_attempt(MAX_OVERLOAD_ATTEMPTS),
        reraise=True,
    )
    def request_json(self, method: str, route: str, body: Body = None, **parameters: Any) -> Any:
        """Return the decoded response. A classification is retried while the service's queue is full."""
        with self.open_response(method, route, body, **parameters) as response:
            response.read()
            return response.json()

    @contextmanager
    def open_response(
        self, method: str, route: str, body: Body = None, **parameters: Any
    ) -> Iterator[httpx.Response]:
        """Stream a successful response. Query `parameters` that are None are omitted."""
        parameters = {name: value for name, value in parameters.items() if value is not None}
        address = self._client.base_url.netloc.decode()
        try:
            with self._client.stream(method, f"v1/{route}", content=body, params=parameters) as response:
                try:
                    if not response.is_success:
                        response.read()
                        is_overloaded = "retry-after" in response.headers and route == "classify"
                        error_type = (
                            OverloadedError if is_overloaded else get_error_type(response.status_code)
                        )
                        raise error_type(response.json()["error"])
                    yield response
                except ValueError, KeyError, TypeError:
                    raise DapError(
                        f"{address} responded with status {response.status_code} and a body that is not "
                        "dap-serve's. Check the URL."
                    ) from None
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"The service at {address} does not answer ({error}). Check that it is running."
            ) from None
