"""Request bodies, streamed to files within limits so that a slow or large one blocks no other request."""

import asyncio
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from dap_serve.errors import InvalidInputError, OverloadedError, TooLargeError, UnavailableError

MB = 2**20
MAX_IMAGE_BYTES = 256 * MB  # a 50-megapixel TIFF takes 150
MAX_MEMORY_BYTES = 32 * MB  # once a worker's uploads total more, even small ones go to disk
MAX_METADATA_BYTES = 64 * MB  # of the `Part` objects and names of all forms in one worker
PART_OVERHEAD_BYTES = 256
FILE_BUFFER_BYTES = 8192  # every stalled upload holds one; the default is 128 KB
IDLE_TIMEOUT_SECONDS = 60
CLEANUP_KEY = "dap.cleanup"  # in the ASGI scope: an ExitStack that closes when the request ends

_read_lock = threading.Lock()  # the parts of an upload share one file position


@dataclass
class Part:
    """A byte range of an upload: a part of a form, or a whole raw body, whose `field` is None."""

    file: IO[bytes]
    offset: int = 0
    size: int = 0
    field: str | None = None
    filename: str | None = None

    def read(self) -> bytes:
        with _read_lock:
            self.file.seek(self.offset)
            return self.file.read(self.size)

    def read_image(self) -> bytes:
        self.check_image()
        return self.read()

    def check_image(self) -> None:
        if self.size > MAX_IMAGE_BYTES:
            raise TooLargeError(
                f"{self.filename or 'The image'} exceeds the limit of {MAX_IMAGE_BYTES // MB} MB."
            )


class UploadBudget:
    """A limit on the bytes that uploads hold together. Use it from the event loop only."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.used_bytes = max_bytes, 0
        self._reservations: Counter[object] = Counter()
        self._retained_paths: Counter[Path] = Counter()

    def reserve(self, owner: object, byte_count: int) -> None:
        """Count `byte_count` more bytes for `owner`. Raise OverloadedError if they exceed the budget."""
        if self.used_bytes + byte_count > self.max_bytes:
            raise OverloadedError(
                f"Uploads in progress or queued exceed the limit of {self.max_bytes / MB:,.0f} MB. "
                "Try again soon."
            )
        self._reservations[owner] += byte_count
        self.used_bytes += byte_count

    def release(self, owner: object) -> None:
        """Release the bytes of `owner`. Those of a named file, such as a job's, count until its deletion."""
        byte_count = self._reservations.pop(owner, 0)
        if isinstance(name := getattr(owner, "name", None), str):
            self._retained_paths[Path(name)] += byte_count
        else:
            self.used_bytes -= byte_count

    def release_deleted_files(self) -> None:
        for path in [path for path in self._retained_paths if not path.exists()]:
            self.used_bytes -= self._retained_paths.pop(path)


_metadata_budget = UploadBudget(MAX_METADATA_BYTES)


def create_upload_file(request: Request) -> IO[bytes]:
    """Return a temporary file that stays in memory while it is small, and closes when `request` ends."""
    return request.scope[CLEANUP_KEY].enter_context(SpooledTemporaryFile(MB, buffering=FILE_BUFFER_BYTES))


async def receive_body(request: Request, file: IO[bytes], max_bytes: int, max_parts: int = 1) -> list[Part]:
    """Write the body's content to `file`. Return the parts of a form, or one part for a raw body."""
    budget: UploadBudget = request.app.state.upload_budget
    max_bytes = min(max_bytes, budget.max_bytes)
    _check_body_size(int(request.headers.get("content-length", 0)), max_bytes)
    if (encoding := request.headers.get("content-encoding", "")).lower() not in ("", "identity"):
        raise InvalidInputError(f"Content-Encoding {encoding!r} is unsupported. Send the body uncompressed.")
    budget.release_deleted_files()
    request.scope[CLEANUP_KEY].callback(budget.release, file)
    size, has_more = 0, True
    try:
        form = _create_form_parser(request, file, max_parts)
        while has_more:
            async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
                message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, has_more = message.pop("body", b""), message.get("more_body", False)
            _check_body_size(size := size + len(chunk), max_bytes)
            budget.reserve(file, len(chunk))
            if budget.used_bytes > MAX_MEMORY_BYTES and isinstance(file, SpooledTemporaryFile):
                file.rollover()
            (form.parser if form else file).write(chunk)
            del chunk  # a stalled upload would keep it in memory
        return form.get_parts() if form else [Part(file, size=size)]
    except TimeoutError:
        raise InvalidInputError(f"No data arrived for {IDLE_TIMEOUT_SECONDS} s. Upload again.") from None
    except FormParserError as error:
        raise InvalidInputError(f"The multipart body is not valid ({error}).") from None
    except OSError as error:
        raise UnavailableError(f"The service cannot store the upload: {error.strerror}.") from None


def _check_body_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLargeError(f"The request body exceeds the limit of {max_bytes / MB:,.4g} MB.")


def _create_form_parser(request: Request, file: IO[bytes], max_parts: int) -> _FormParser | None:
    content_type = request.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        return None
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise InvalidInputError(
            "Content-Type is multipart/form-data but has no boundary parameter. "
            "Let the HTTP client set that header."
        )
    form = _FormParser(file, boundary, max_parts)
    request.scope[CLEANUP_KEY].callback(_metadata_budget.release, form)
    request.scope[CLEANUP_KEY].callback(vars(form).clear)  # breaks the cycle with its parser's callbacks
    return form


class _FormParser:
    """Writes all parts to one file. Starlette's parser holds 1 MB of memory, or an open file, for each."""

    def __init__(self, file: IO[bytes], boundary: bytes, max_parts: int) -> None:
        self._file, self._max_parts, self._is_complete = file, max_parts, False
        self._parts: list[Part] = []
        self._header_name, self._header_value = bytearray(), bytearray()
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._parse_header,
                "on_part_data": self._write_data,
                "on_end": lambda: setattr(self, "_is_complete", True),
            },
        )

    def get_parts(self) -> list[Part]:
        if not (self._is_complete and self._parts):
            raise InvalidInputError("The multipart body is empty or truncated. Send it again.")
        return self._parts

    def _begin_part(self) -> None:
        if len(self._parts) == self._max_parts:
            raise TooLargeError(f"The request exceeds the limit of {self._max_parts:,} parts.")
        _metadata_budget.reserve(self, PART_OVERHEAD_BYTES)
        self._parts.append(Part(self._file, self._file.tell(), field=""))

    def _parse_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            _metadata_budget.reserve(self, len(self._header_value))
            options = parse_options_header(bytes(self._header_value))[1]
            texts = (options.get(name, b"").decode(errors="replace") for name in (b"name", b"filename"))
            self._parts[-1].field, filename = texts
            self._parts[-1].filename = filename or None
        self._header_name.clear()
        self._header_value.clear()

    def _write_data(self, data: bytes, start: int, end: int) -> None:
        self._parts[-1].size += self._file.write(data[start:end])
