"""Protects a service on loopback from web pages: DNS rebinding (Host) and cross-site requests (Origin)."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from dap_serve.errors import ForbiddenError

LOCAL_HOSTS = ("localhost", "*.localhost")


class HostCheckMiddleware:
    """Checks requests that arrive at a loopback address. `allowed_hosts` may contain the wildcard `*`."""

    def __init__(self, app: ASGIApp, allowed_hosts: Sequence[str]) -> None:
        self.app = app
        self._patterns = (*LOCAL_HOSTS, *allowed_hosts)
        self._find_error = lru_cache(maxsize=16)(self._find_error_uncached)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["server"]:
            headers = Headers(scope=scope)
            if error := self._find_error(scope["server"][0], headers.get("host"), headers.get("origin")):
                message = f"{error} If it names a proxy of this service, add its host to DAP_ALLOWED_HOSTS."
                app = JSONResponse({"error": message}, ForbiddenError.status)
        await app(scope, receive, send)

    def _find_error_uncached(self, server_address: str, host: str | None, origin: str | None) -> str | None:
        if not _is_loopback(server_address):
            return None
        host_name = _parse_host_name(f"//{host}")
        if host and not (_parse_address(host_name) or self._is_allowed(host_name)):  # only names rebind
            return f"The Host {host!r} is not allowed on a loopback address."
        if origin and origin.partition("://")[2] != host and not self._is_allowed(_parse_host_name(origin)):
            return f"The Origin {origin!r} is not allowed on a loopback address."
        return None

    def _is_allowed(self, name: str) -> bool:
        return _is_loopback(name) or any(fnmatchcase(name, pattern) for pattern in self._patterns)


def _parse_host_name(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(text)
    return None


def _is_loopback(text: str) -> bool:
    address = _parse_address(text)
    return address is not None and address.is_loopback
