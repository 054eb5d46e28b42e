"""`read_pixels`: plan an image's decoding from its header, reserve the memory, decode and render."""

import io
import math
import os
import traceback
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import Image

from dap_serve.errors import InvalidInputError, TooLargeError
from dap_serve.images.budget import MAX_IMAGE_BYTES, MAX_PIXELS, MIB, POOLS, SizeClass, select_size_class
from dap_serve.images.decoders import estimate_header_bytes, plan_decoding
from dap_serve.images.raster import ArrayRaster, DecodePlan, load_pillow_raster, split_alpha
from dap_serve.images.rendering import estimate_render_bytes, render_raster
from dap_serve.images.scaling import PixelRange
from dap_serve.images.signatures import SIGNATURE_LENGTH, describe_unsupported_file, identify_format

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

_PIXEL_LIMIT_MESSAGE = f"has more than the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
_MAX_HEADER_READ_COUNT = 4096  # bounds the time that `get_size_class` spends on a header of tiny segments


class _ReadLimitedFile(io.BytesIO):
    """Reports the end of the file after `_MAX_HEADER_READ_COUNT` reads."""

    read_count = 0

    def read(self, size: int | None = -1) -> bytes:
        self.read_count += 1
        return super().read(size) if self.read_count <= _MAX_HEADER_READ_COUNT else b""


def read_pixels(
    source: ImageSource, size: int, name: str | None = None, pixel_range: PixelRange | None = None
) -> np.ndarray:
    """Return the whole image upright, opaque and in sRGB, resized to uint8 [size, size, 3].

    Args:
        source: a path, a file's bytes, a Pillow image, or an array [height, width(, channels)].
        size: the side of the result in pixels.
        name: what errors call the image; by default its path.
        pixel_range: the stored values that map to black and white in an image that is not 8-bit.
            By default, the declared bit depth or the image's own values decide.

    Raises:
        InvalidInputError: the image cannot be decoded. The error references no pixels.
        TooLargeError: the image exceeds 128 megapixels or the memory budget.
    """
    if pixel_range is not None and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise InvalidInputError(f"pixel_range must be finite with low < high, but is {pixel_range}.")
    error_type = InvalidInputError
    try:
        return _read_source(source, size, pixel_range)
    except InvalidInputError as error:
        error_type, message = type(error), str(error)
    except Image.DecompressionBombError:
        error_type, message = TooLargeError, _PIXEL_LIMIT_MESSAGE
    except Exception as error:  # decoders raise many types for a damaged file
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        message = f"cannot be read: {cause.strip().rstrip('.')}."
    name = name or (os.fspath(source) if isinstance(source, str | os.PathLike) else "The image")
    # Raised outside the handlers: as its `__context__`, the decoder's error would keep the pixels alive.
    del source
    raise error_type(f"{name} {message}")


def get_size_class(data: bytes, size: int) -> SizeClass:
    """Return the memory pool that `read_pixels(data, size)` waits for, from the header alone.

    A file that `read_pixels` refuses by its header is small. One whose header is slow to parse is large.
    """
    file = _ReadLimitedFile(data)
    try:
        image_format = _read_format(file)
        byte_count = estimate_header_bytes(image_format, len(data))
        if select_size_class(byte_count) == "small":
            _, byte_count = _plan_within_limits(file, image_format, len(data), size)
    except Exception:  # `read_pixels` reports it
        byte_count = 0
    return "large" if file.read_count > _MAX_HEADER_READ_COUNT else select_size_class(byte_count)


def try_read_small_image(data: bytes, size: int, pixel_range: PixelRange | None = None) -> np.ndarray | None:
    """Return `read_pixels(data, ...)` if the image is valid and fits the smallest reservation, else None.

    It parses the header once, where `get_size_class` followed by `read_pixels` parses it twice.
    """
    file = _ReadLimitedFile(data)
    with suppress(Exception), POOLS["small"].reserve(0) as reserved_bytes:  # `read_pixels` reports errors
        image_format = _read_format(file)
        if estimate_header_bytes(image_format, len(data)) > reserved_bytes:
            return None
        plan, byte_count = _plan_within_limits(file, image_format, len(data), size)
        if byte_count <= reserved_bytes:
            pixels = render_raster(plan.decode(), size, pixel_range)
            return pixels if file.read_count <= _MAX_HEADER_READ_COUNT else None
    return None


def _read_source(source: ImageSource, size: int, pixel_range: PixelRange | None) -> np.ndarray:
    if isinstance(source, bytes):
        return _read_file(io.BytesIO(source), size, pixel_range)
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:  # noqa: PTH123
            return _read_file(file, size, pixel_range)
    if isinstance(source, Image.Image):
        return render_raster(load_pillow_raster(source), size, pixel_range)
    if isinstance(source, np.ndarray):
        return render_raster(_wrap_array(source), size, pixel_range)
    raise InvalidInputError(
        f"has type {type(source).__name__}; expected a path, bytes, a Pillow image or a NumPy array."
    )


def _read_file(file: BinaryIO, size: int, pixel_range: PixelRange | None) -> np.ndarray:
    image_format = _read_format(file)
    file_size = file.seek(0, os.SEEK_END)
    byte_count = estimate_header_bytes(image_format, file_size)
    # A header takes memory too. If the image needs a larger reservation, the header is dropped and parsed
    # again under that one, so a waiting thread holds nothing.
    while True:
        with POOLS[select_size_class(byte_count)].reserve(byte_count) as reserved_bytes:
            plan, byte_count = _plan_within_limits(file, image_format, file_size, size)
            try:
                if byte_count <= reserved_bytes:
                    return render_raster(plan.decode(), size, pixel_range)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                del plan  # with `clear_frames`, frees the pixels before the reservation ends


def _read_format(file: BinaryIO) -> str:
    prefix = file.read(SIGNATURE_LENGTH)
    if image_format := identify_format(prefix):
        return image_format
    raise InvalidInputError(describe_unsupported_file(prefix))


def _plan_within_limits(
    file: BinaryIO, image_format: str, file_size: int, size: int
) -> tuple[DecodePlan, int]:
    """Return the plan and the bytes to reserve for it, or raise `TooLargeError`."""
    plan = plan_decoding(file, image_format, file_size, size)
    if plan.width * plan.height > MAX_PIXELS:
        raise TooLargeError(f"({plan.width} x {plan.height} pixels) {_PIXEL_LIMIT_MESSAGE}")
    byte_count = int(plan.peak_bytes) + estimate_render_bytes(plan.width, plan.height, size)
    if byte_count > MAX_IMAGE_BYTES:
        raise TooLargeError(
            f"({image_format}, {plan.width} x {plan.height} pixels) needs about {byte_count // MIB} MiB of "
            f"memory to decode, more than the limit of {MAX_IMAGE_BYTES // MIB} MiB. Scale it down."
        )
    return plan, byte_count


def _wrap_array(array: np.ndarray) -> ArrayRaster:
    """Colour arrays must be uint8 or uint16: a float one is often already normalized for another model."""
    channel_count = array.shape[2] if array.ndim == 3 else 1
    is_valid_dtype = (
        array.dtype.kind in "buif" if channel_count == 1 else array.dtype in (np.uint8, np.uint16)
    )
    if array.ndim not in (2, 3) or channel_count > 4 or not array.size or not is_valid_dtype:
        raise InvalidInputError(
            f"is an array of dtype {array.dtype} and shape {array.shape}; expected uint8 or uint16 "
            "(height, width, channels) with 1 to 4 channels, or real numbers (height, width)."
        )
    return ArrayRaster(*split_alpha(array))
