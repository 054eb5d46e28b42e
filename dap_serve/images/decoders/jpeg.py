"""JPEG, decoded at down to an eighth of its size. This is the hot path, so it runs little Python."""

import os
from functools import partial
from typing import BinaryIO

from PIL.JpegImagePlugin import JpegImageFile

from dap_serve.images.decoders.pillow import estimate_profile_bytes, get_pixel_bytes
from dap_serve.images.raster import DecodePlan, PillowRaster, read_orientation

_START_OF_SCAN = b"\xff\xda"
_READ_BYTES = 2**19  # a small file is decoded in one call, which releases the GIL once


def plan_jpeg(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    image = JpegImageFile(file)
    width, height = image.size
    peak_bytes: float = 2 * file.tell() + estimate_profile_bytes(image)  # Pillow keeps the metadata segments
    if "progressive" in image.info or not _is_first_scan_interleaved(file, image.layers):
        # With several scans, libjpeg keeps every 16-bit coefficient, whatever the output size.
        block_counts = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
        peak_bytes += 2.05 * width * height * sum(block_counts) / max(block_counts)
    image.draft(None, (2 * size, 2 * size))
    peak_bytes += image.width * image.height * get_pixel_bytes(image)
    return DecodePlan(width, height, peak_bytes, partial(_decode_jpeg, image))


def _is_first_scan_interleaved(file: BinaryIO, component_count: int) -> bool:
    """Pillow stops after the first scan header, whose length depends on its number of components."""
    file.seek(-(8 + 2 * component_count), os.SEEK_CUR)
    return file.read(2) == _START_OF_SCAN


def _decode_jpeg(image: JpegImageFile) -> PillowRaster:
    image.decodermaxblock = _READ_BYTES
    image.load()
    orientation = read_orientation(image) if "exif" in image.info or "xmp" in image.info else 1
    return PillowRaster(image, orientation, image.info.get("icc_profile"))
