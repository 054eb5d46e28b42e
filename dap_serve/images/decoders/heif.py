"""HEIF and AVIF, which share a container. Their memory depends on bit depth and chroma subsampling."""

import re
from dataclasses import replace
from typing import BinaryIO

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from pillow_heif import HeifImageFile, register_heif_opener

from dap_serve.images.decoders.pillow import plan_pillow_image
from dap_serve.images.raster import (
    ArrayRaster,
    DecodePlan,
    Raster,
    load_pillow_raster,
    read_orientation,
    split_alpha,
)

_YUV_SAMPLES_PER_PIXEL = {420: 1.5, 422: 2.0, 444: 3.0}
_AV1_CONFIGURATION = re.compile(rb"av1C\x81.(.)", re.DOTALL)  # captures the byte with the flags below
_HIGH_BIT_DEPTH_FLAG, _TWELVE_BIT_FLAG, _SUBSAMPLING_FLAGS = 0x40, 0x20, 0x0C
_MAX_PILLOW_AVIF_PIXELS = 44_000_000  # Pillow refuses frames above half of `Image.MAX_IMAGE_PIXELS`
_METADATA_BYTES = 2**16  # the prefix that is searched for av1C boxes

register_heif_opener()


def plan_heif(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    image = HeifImageFile(file)

    def decode() -> Raster:
        image.draft(None, (2 * size, 2 * size))  # decodes an embedded thumbnail, if one is that large
        return load_pillow_raster(image)

    bytes_per_pixel = _estimate_bytes_per_pixel(image, image.info["bit_depth"] > 8, image.info.get("chroma"))
    return replace(plan_pillow_image(image, bytes_per_pixel, 3 * file_size), decode=decode)


def plan_avif(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    matches = _AV1_CONFIGURATION.findall(file.read(_METADATA_BYTES))
    flag_bytes = b"".join(matches) or bytes([_HIGH_BIT_DEPTH_FLAG])  # if unknown, assume 10-bit 4:4:4
    is_high_depth = any(flags & _HIGH_BIT_DEPTH_FLAG for flags in flag_bytes)
    chroma = 420 if all(flags & _SUBSAMPLING_FLAGS == _SUBSAMPLING_FLAGS for flags in flag_bytes) else 444
    file.seek(0)
    image = AvifImageFile(file)
    plan = plan_pillow_image(image, _estimate_bytes_per_pixel(image, is_high_depth, chroma), 3 * file_size)

    def decode_with_imagecodecs() -> Raster:
        import imagecodecs

        file.seek(0)
        color, alpha = split_alpha(imagecodecs.avif_decode(file.read(), index=0))
        maximum = 4095 if any(flags & _TWELVE_BIT_FLAG for flags in flag_bytes) else 1023  # unless uint8
        return ArrayRaster(color, alpha, read_orientation(image), image.info.get("icc_profile"), (maximum,))

    exceeds_pillow_limit = image.width * image.height > _MAX_PILLOW_AVIF_PIXELS
    return replace(plan, decode=decode_with_imagecodecs) if exceeds_pillow_limit else plan


def _estimate_bytes_per_pixel(image: Image.Image, is_high_depth: bool, chroma: int | None) -> float:
    """Count the decoder's YUV and alpha planes, their conversion to RGB, and Pillow's copy."""
    plane_samples = _YUV_SAMPLES_PER_PIXEL.get(chroma or 444, 3.0) + image.has_transparency_data
    channel_count = len(image.getbands())
    if is_high_depth:
        return 2 * plane_samples + 3 * channel_count + 1
    return 1.25 * plane_samples + channel_count + 4.3
