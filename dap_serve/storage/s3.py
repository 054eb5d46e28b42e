"""A store under an S3 prefix."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path, PurePosixPath

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError
from tenacity import Retrying, retry_if_exception, stop_before_delay, wait_random_exponential

from dap_serve.errors import CorruptDataError, InvalidInputError, UnavailableError
from dap_serve.storage.blob_cache import BlobCache
from dap_serve.storage.store import Store
from dap_serve.utils.atomic_write import is_staging_name

READ_TIMEOUT_SECONDS = 20
# obstore's read timeout includes the time to send a request, so large uploads get a longer one.
# With 4 parts of 5 MB in flight, it allows a bandwidth of 70 kB/s.
UPLOAD_TIMEOUT_SECONDS = 300
UPLOAD_CONCURRENCY = 4
LARGE_UPLOAD_BYTES = 2**20
THROTTLE_RETRY_SECONDS = 20

# Patterns in obstore's error text, and the cause to report. The first match applies.
ERROR_CAUSES = {
    "<Code>NoSuchBucket<": "the bucket does not exist. Create it, or correct the s3:// URL",
    "<Code>(AuthorizationHeaderMalformed|PermanentRedirect|IllegalLocationConstraintException)<"
    "|redirect without LOCATION": "the bucket is in another region. Set AWS_REGION to the bucket's region",
    "<Code>(ExpiredToken|TokenRefreshRequired|InvalidToken)<": (
        "the session token is expired or invalid. Renew AWS_SESSION_TOKEN and its keys"
    ),
    "<Code>(InvalidAccessKeyId|SignatureDoesNotMatch)<": (
        "the credentials are rejected. Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    ),
    "<Code>RequestTimeTooSkewed<": "this machine's clock differs too much from the server's",
    "status code: 40[13]": "access is denied. Check the AWS_* credentials and their IAM permissions",
    "status code: 404": "it does not exist",
    "status code: 409": "concurrent writes to it kept conflicting. Try again",
    "status code: (429|503)": "the server is overloaded or throttling requests (SlowDown). Try again later",
}

logger = logging.getLogger(__name__)


class S3Store(Store):
    """Reads credentials, region and endpoint from the standard AWS_* variables. Caches blobs on disk."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._client = _create_client(url, READ_TIMEOUT_SECONDS)
        self._upload_client = _create_client(url, UPLOAD_TIMEOUT_SECONDS)
        self._cache = BlobCache(self.get_blob)
        self._bucket_exists = self._create_only_works = False

    def get_modified_time(self, key: str) -> float | None:
        def read_time() -> float:
            try:
                metadata = self._client.head(key)
            except (BaseError, OSError) as error:
                is_key_missing = isinstance(error, FileNotFoundError) and self._bucket_exists
                if is_key_missing or _get_status(error) not in (400, 401, 403, 404):
                    raise
                metadata = self._client.get(key).meta  # the response to HEAD has no body to give the cause
            return metadata["last_modified"].timestamp()

        modified_time = None
        with suppress(CorruptDataError), _translate_errors(key, "read"):
            modified_time = _retry_throttled(read_time)
        self._bucket_exists = True
        return modified_time

    def list_names(self, directory: str, start_after: str = "") -> list[str]:
        def list_paths() -> list[PurePosixPath]:
            if start_after:
                objects = self._client.list(directory, offset=f"{directory}/{start_after}").collect()
            else:
                objects = list(self._client.list_with_delimiter(directory or None)["objects"])
            return [PurePosixPath(metadata["path"]) for metadata in objects]

        with _translate_errors(directory or "prefix", "listed"):
            # The comparison excludes the marker object that a console creates for the directory itself.
            paths = _retry_throttled(list_paths)
            return [path.name for path in paths if path.name and path.parent == PurePosixPath(directory)]

    def iter_keys(self) -> Iterator[str]:
        """Yield every key under the prefix, except directory markers."""
        with _translate_errors("prefix", "listed"):
            for page in self._client.list():
                yield from (item["path"] for item in page if item["size"] or Path(item["path"]).suffix)

    def get(self, key: str) -> bytes:
        with _translate_errors(key, "read"):
            return _retry_throttled(lambda: bytes(self._client.get(key).bytes()))

    def put(self, key: str, data: bytes, *, replace: bool, durable: bool = True) -> bool:
        if not (replace or self._create_only_works or is_staging_name(key)):
            self.check_writable()
            self._create_only_works = True
        client = self._upload_client if len(data) > LARGE_UPLOAD_BYTES else self._client

        def write() -> bool:
            try:
                client.put(
                    key, data, mode="overwrite" if replace else "create", max_concurrency=UPLOAD_CONCURRENCY
                )
            except AlreadyExistsError:
                # obstore raises this for 412 (the key exists) and for 409 (another write is in progress).
                if not replace:
                    with suppress(FileNotFoundError):  # equal content is this call's own earlier attempt
                        return bytes(self._client.get(key).bytes()) == data
                raise
            return True

        with _translate_errors(key, "written"):
            return _retry_throttled(write)

    def delete(self, key: str) -> None:
        with _translate_errors(key, "deleted"), suppress(FileNotFoundError):
            _retry_throttled(lambda: self._client.delete(key))

    def get_blob_path(self, digest: str) -> Path:
        return self._cache.get_path(digest)

    def get_cached_blob(self, digest: str) -> bytes:
        return self._cache.read(digest)


def _create_client(url: str, read_timeout_seconds: float) -> obstore.store.S3Store:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    try:
        return obstore.store.S3Store(
            bucket,
            prefix=prefix.strip("/") or None,
            disable_bulk_delete=True,  # some S3-compatible servers lack DeleteObjects
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "timeout": timedelta(hours=1),
                "read_timeout": timedelta(seconds=read_timeout_seconds),
            },
            # Few retries, so that an outage is reported quickly. `_retry_throttled` retries for longer.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
        )
    except (BaseError, ValueError) as error:
        raise InvalidInputError(f"{url} cannot be used: {str(error).splitlines()[0]}") from None


def _retry_throttled[Result](request: Callable[[], Result]) -> Result:
    """Call `request`, and retry with exponential backoff after a write conflict or throttling."""
    return Retrying(
        retry=retry_if_exception(
            lambda error: isinstance(error, AlreadyExistsError) or _get_status(error) in (429, 503)
        ),
        wait=wait_random_exponential(0.2, max=4),
        stop=stop_before_delay(THROTTLE_RETRY_SECONDS),
        reraise=True,
    )(request)


def _get_status(error: BaseException) -> int | None:
    """Return the HTTP status, which obstore exposes only in the error's text."""
    match = re.search(r"status code: (\d{3})", str(error))
    return int(match[1]) if match else None


@contextmanager
def _translate_errors(key: str, participle: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        logger.debug("%s", error)
        is_key_missing = isinstance(error, FileNotFoundError) and "<Code>NoSuchBucket<" not in str(error)
        raise (CorruptDataError if is_key_missing else UnavailableError)(
            f"The object store's {key} cannot be {participle}: {_describe_error(error)}."
        ) from None


def _describe_error(error: Exception) -> str:
    for pattern, cause in ERROR_CAUSES.items():
        if re.search(pattern, str(error)):
            return cause
    if isinstance(error, InvalidPathError):
        return "a key contains `//` or a control character. Rename or delete that object"
    if status := _get_status(error):
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        return f"the server responded with {code[1] if code else status}"
    return "the server does not answer. Check that it is reachable, and check the AWS_* variables"
