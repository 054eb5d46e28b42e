"""One planner per format. A planner parses the header, estimates peak memory and chooses the decoder.

The bytes per pixel in the estimates are upper bounds on peak RSS, from `benchmarks/image_memory.py`.
imagecodecs and tifffile are imported on first use.
"""

import struct
from collections.abc import Callable
from typing import BinaryIO

from dap_serve.images.budget import MAX_IMAGE_BYTES
from dap_serve.images.decoders import gif, heif, jpeg, jpeg2000, pillow, png, pnm, tiff, webp
from dap_serve.images.raster import DecodePlan

type Planner = Callable[[BinaryIO, int, int], DecodePlan]  # file, file size, output size

_PLANNERS: dict[str, Planner] = {
    "JPEG": jpeg.plan_jpeg,
    "PNG": png.plan_png,
    "WEBP": webp.plan_webp,
    "GIF": gif.plan_gif,
    "BMP": pillow.plan_bmp,
    "TIFF": tiff.plan_tiff,
    "AVIF": heif.plan_avif,
    "HEIF": heif.plan_heif,
    "JPEG2000": jpeg2000.plan_jpeg2000,
    "PPM": pnm.plan_pnm,
}
_BUFFERED_FORMATS = ("WEBP", "AVIF", "HEIF")  # their header parsers copy the whole file


def estimate_header_bytes(image_format: str, file_size: int) -> int:
    """Return the memory to reserve for `plan_decoding` itself."""
    return min(file_size * (3 if image_format in _BUFFERED_FORMATS else 1), MAX_IMAGE_BYTES)


def plan_decoding(file: BinaryIO, image_format: str, file_size: int, size: int) -> DecodePlan:
    """Parse the header of `file`, for an image that will be resized to `size` pixels a side."""
    file.seek(0)
    try:
        return _PLANNERS[image_format](file, file_size, size)
    except (SyntaxError, struct.error) as error:  # Pillow raises SyntaxError for a header it cannot parse
        raise OSError(f"its {image_format} header is damaged, truncated or unsupported ({error})") from error
