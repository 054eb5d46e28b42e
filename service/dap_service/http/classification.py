"""What every classification protocol shares: reading images from a body, and running them."""

import asyncio
import binascii
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from dap_serve.errors import InvalidInputError, TooLargeError, format_validation_error
from dap_serve.schemas.predictions import Prediction, require_prediction

from ..scheduler import Result
from ..worker import ClassifyOptions, Worker
from .uploads import MAX_IMAGE_BYTES, MB, Part, create_upload_file, receive_body

MAX_IMAGES = 1000
MAX_BODY_BYTES = 1024 * MB
MAX_JSON_BYTES = 48 * MB  # JSON is parsed in memory
MAX_JSON_ELEMENTS = 10 * MAX_IMAGES  # a parsed element takes many times its size in the text
INLINE_JSON_BYTES = MB // 4  # larger bodies are parsed off the event loop, one at a time

_json_executor = ThreadPoolExecutor(1)


class JsonBody(BaseModel, extra="forbid"):
    """A JSON request body that holds images as base64."""

    @abstractmethod
    def take_base64_images(self) -> list[str]:
        """Return the body's images, and drop them from the body so that their memory is freed."""


async def receive_parts(request: Request, worker: Worker, *, max_bytes: int | None = None) -> list[Part]:
    """Receive a classification request's body, unless the queue is full already."""
    worker.scheduler.check_queue_capacity()
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/")
    max_bytes = max_bytes or (MAX_BODY_BYTES if is_form else MAX_IMAGE_BYTES)
    return await receive_body(request, create_upload_file(request), max_bytes, MAX_IMAGES)


def is_json(parts: list[Part]) -> bool:
    """Judge by content, since clients mislabel bodies and no image format starts with these characters."""
    first = parts[0]
    return first.field is None and Part(first.file, size=16).read().lstrip().startswith((b"{", b"[", b'"'))


async def parse_json[Body: JsonBody](part: Part, model: type[Body]) -> tuple[Body, list[Part]]:
    """Validate `part` as `model`. Return it, and its decoded images as parts of the same file."""
    if part.size > MAX_JSON_BYTES:
        raise TooLargeError(f"The JSON exceeds the limit of {MAX_JSON_BYTES // MB} MB. Send binary images.")
    if part.size <= INLINE_JSON_BYTES:
        return _parse_json(part, model)
    result = await asyncio.get_running_loop().run_in_executor(_json_executor, _try_parse_json, part, model)
    if isinstance(result, InvalidInputError):
        raise result
    return result


async def classify_images(
    request: Request, worker: Worker, images: Sequence[Part], options: ClassifyOptions
) -> tuple[int, list[Result]]:
    """Call `Worker.classify` after the body was received. Cancel it if the client disconnects."""

    async def wait_for_disconnect() -> None:
        await request.receive()  # the only message after the body
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            listener = asyncio.create_task(wait_for_disconnect())
            try:
                return await worker.classify(images, options)
            finally:
                listener.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


def require_predictions(results: list[Result]) -> list[Prediction]:
    """Raise the first invalid image's error, for protocols that cannot report an error per image."""
    return [require_prediction(result) for result in results]


def _try_parse_json[Body: JsonBody](
    part: Part, model: type[Body]
) -> tuple[Body, list[Part]] | InvalidInputError:
    try:
        return _parse_json(part, model)
    except InvalidInputError as error:
        return type(error)(str(error))  # a copy, since its traceback references the whole body


def _parse_json[Body: JsonBody](part: Part, model: type[Body]) -> tuple[Body, list[Part]]:
    data = part.read()
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_ELEMENTS:
        raise TooLargeError(f"The JSON exceeds the limit of {MAX_JSON_ELEMENTS:,} elements.")
    try:
        body = model.model_validate_json(data)
    except ValidationError as error:
        raise InvalidInputError(f"The JSON body is not valid: {format_validation_error(error)}.") from None
    del data
    images, offset = [], part.offset
    for index, text in enumerate(body.take_base64_images()):
        part.file.seek(offset)  # overwrites the JSON text, which is longer than its decoded images
        size = part.file.write(_decode_base64(text, name := f"image[{index}]"))
        images.append(Part(part.file, offset, size, filename=name))
        offset += size
    return body, images


def _decode_base64(text: str, name: str) -> bytes:
    """Accept a data URL, line breaks, the URL-safe alphabet and missing padding."""
    if "://" in text[:16]:
        raise InvalidInputError(f"{name} is a URL, and the service fetches none. Send the file as base64.")
    if text[:5].lower() == "data:":
        text = text.partition(";base64,")[2] or text
    try:
        data = text.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except ValueError as error:
        raise InvalidInputError(f"{name} is neither base64 nor a base64 data URL ({error}).") from None
