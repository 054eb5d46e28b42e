"""The public Python client of a running service."""

import copy
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from dap_serve.clients.session import DEFAULT_TIMEOUT_SECONDS, ServiceSession
from dap_serve.errors import InvalidInputError
from dap_serve.formats.record import require_name
from dap_serve.images import ImageSource
from dap_serve.inference.classifier import DEFAULT_TOP, check_arguments
from dap_serve.schemas.predictions import Prediction, require_prediction
from dap_serve.utils.concurrency import map_ordered

MAX_CONCURRENT_REQUESTS = 4
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
UNNAMED_IMAGE = "The image"  # how the service's errors refer to a raw request body
_PREDICTION_ADAPTER = TypeAdapter(Prediction)


class Client:
    """Classifies images on the service at `url`, with the methods of `Classifier`. Thread-safe.

    Use it as a context manager, or call `close`, to release its connections.

    Args:
        url: The service's address, such as `http://localhost:3000`.
        token: The read or write token. By default $DAP_TOKEN, then $DAP_READ_TOKEN.
        version: The stack's version to use. By default the newest.
        capture: If False, the service keeps none of the images for review.
        timeout: Seconds to wait for each response.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        version: int | None = None,
        capture: bool = True,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._session, self._version, self._capture = ServiceSession(url, token, timeout), version, capture

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to the service."""
        self._session.close()

    def predict(
        self, images: Iterable[ImageSource], *, top: int = DEFAULT_TOP, task: str | None = None
    ) -> list[Prediction]:
        """Return a prediction for each image, or raise InvalidInputError for the first invalid one.

        Args:
            images: Paths, encoded files as bytes, Pillow images or uint8 arrays [height, width, 3].
            top: How many labels each prediction's `top` lists.
            task: Choose among this task's labels only.
        """
        return [require_prediction(result) for result in self.stream(images, top=top, task=task)]

    def stream(
        self, images: Iterable[ImageSource], *, top: int = DEFAULT_TOP, task: str | None = None
    ) -> Iterator[Prediction | InvalidInputError]:
        """Like `predict`, but lazy, and an invalid image yields its error.

        Each image is one request, so a write to the stack can change the version within a call, unless
        the client has a fixed `version`.
        """
        return self._stream(images, top, task, self._version)

    def _without_capture(self) -> Self:
        """Return a client on the same connections, for images that are not production traffic."""
        client = copy.copy(self)
        client._capture = False
        return client

    def _stream(
        self, images: Iterable[ImageSource], top: int, task: str | None, version: int | None
    ) -> Iterator[Prediction | InvalidInputError]:
        check_arguments(images, top)
        task = None if task is None else require_name(task)  # or each image would be reported as invalid
        return map_ordered(
            lambda image: self._classify(image, top, task, version), images, MAX_CONCURRENT_REQUESTS
        )

    def _classify(
        self, image: ImageSource, top: int, task: str | None, version: int | None, name: str | None = None
    ) -> Prediction | InvalidInputError:
        try:
            response = self._session.request_json(
                "POST",
                "classify",
                _encode_image(image),
                top=top,
                task=task,
                version=version,
                capture=None if self._capture else False,
            )
        except InvalidInputError as error:
            message = str(error)
            if name := name or (os.fspath(image) if isinstance(image, str | os.PathLike) else None):
                is_named = message.startswith(UNNAMED_IMAGE)
                message = name + (message.removeprefix(UNNAMED_IMAGE) if is_named else f": {message}")
            return type(error)(message)  # a new error, because the traceback would retain the image
        return _PREDICTION_ADAPTER.validate_python(
            response["predictions"][0] | {"version": response["version"]}
        )


def _encode_image(image: ImageSource) -> bytes:
    """Return a file as it is. Encode a decoded image losslessly, with its orientation and colour profile."""
    if isinstance(image, bytes):
        return image
    try:
        if isinstance(image, str | os.PathLike):
            return Path(image).read_bytes()
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.load()  # applies a TIFF's orientation and removes the tag
        buffer = io.BytesIO()
        image.save(
            buffer, "PNG" if image.mode in PNG_MODES else "TIFF", exif=image.getexif(), compress_level=1
        )
        return buffer.getvalue()
    except (OSError, TypeError, ValueError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"{UNNAMED_IMAGE} cannot be read: {cause}.") from None
