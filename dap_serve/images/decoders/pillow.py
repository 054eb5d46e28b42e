"""Planning for any format that Pillow decodes, and BMP, which needs nothing more."""

import warnings
from functools import partial
from typing import BinaryIO

from PIL import BmpImagePlugin, Image

from dap_serve.images.budget import MIB
from dap_serve.images.raster import DecodePlan, load_pillow_raster

PROFILE_COPY_COUNT = 5  # copies of an ICC profile that parsing it and building its transform make

# glibc returns freed blocks above 32 MiB to the system. It would keep Pillow's default of 16 MiB per thread.
Image.core.set_block_size(256 * MIB)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


def get_pixel_bytes(image: Image.Image) -> int:
    """Return the bytes in which Pillow stores one pixel of `image`."""
    return 1 if image.mode in ("1", "L", "P") else 4


def estimate_profile_bytes(image: Image.Image) -> int:
    return PROFILE_COPY_COUNT * len(image.info.get("icc_profile") or b"")


def plan_pillow_image(image: Image.Image, bytes_per_pixel: float, extra_bytes: float = 0) -> DecodePlan:
    """Return the plan that decodes the opened `image` with Pillow."""
    peak_bytes = image.width * image.height * bytes_per_pixel + extra_bytes + estimate_profile_bytes(image)
    return DecodePlan(*image.size, peak_bytes, partial(load_pillow_raster, image))


def plan_bmp(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    image = BmpImagePlugin.BmpImageFile(file)
    return plan_pillow_image(image, 4)  # run-length decoding copies its 1-byte pixels
