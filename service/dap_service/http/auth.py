"""Token checks. Every route gets its worker through `Reader` or `Writer`."""

import asyncio
import hashlib
import hmac
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request, Security
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from dap_serve.errors import ForbiddenError, UnauthorizedError

from ..worker import Worker

parse_credentials = HTTPBearer(auto_error=False)
Credentials = Annotated[HTTPAuthorizationCredentials | None, Security(parse_credentials)]


async def authorize_read(request: Request, credentials: Credentials) -> Worker:
    worker: Worker = request.app.state.worker
    read_token, write_token = worker.settings.read_token, worker.settings.token
    if read_token and not _token_matches(credentials, read_token) | _token_matches(credentials, write_token):
        raise UnauthorizedError(
            "This service needs a token. Send the header Authorization: Bearer $DAP_READ_TOKEN."
        )
    return worker


async def authorize_write(request: Request, credentials: Credentials) -> AsyncIterator[Worker]:
    worker: Worker = request.app.state.worker
    if not worker.settings.token:
        raise ForbiddenError("Writes are off, since this service has no token. Start it with DAP_TOKEN set.")
    if not _token_matches(credentials, worker.settings.token):
        raise UnauthorizedError(
            "The token is missing or wrong. Send the header Authorization: Bearer $DAP_TOKEN."
        )
    previous_version = worker.stack.last_written_version
    yield worker
    if worker.stack.last_written_version != previous_version:
        # Classification never waits for object storage, so load the new version before acknowledging it.
        await asyncio.to_thread(worker.loader.get_current)


def _token_matches(credentials: HTTPAuthorizationCredentials | None, token: SecretStr | None) -> bool:
    """Compare in constant time. Hashing first also hides the token's length."""
    if not (credentials and token):
        return False
    actual, expected = credentials.credentials.encode("latin-1"), token.get_secret_value().encode()
    return hmac.compare_digest(hashlib.sha256(actual).digest(), hashlib.sha256(expected).digest())


Reader = Annotated[Worker, Depends(authorize_read)]
Writer = Annotated[Worker, Depends(authorize_write, scope="function")]
