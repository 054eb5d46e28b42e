"""JPEG 2000. Files deeper than 8 bits go to imagecodecs, because Pillow shifts or truncates their samples."""

import os
import struct
from dataclasses import replace
from typing import BinaryIO

from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile

from dap_serve.errors import InvalidInputError
from dap_serve.images.budget import MAX_IMAGE_BYTES
from dap_serve.images.decoders.pillow import plan_pillow_image
from dap_serve.images.raster import ArrayRaster, DecodePlan, Raster, split_alpha
from dap_serve.images.scaling import SCALING_BYTES

_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
_SIGNED_FLAG = 0x80


def plan_jpeg2000(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    _seek_codestream(file)
    right, bottom, left, top, component_count, sample_type = struct.unpack(">4x4I16xHB", file.read(39))
    if component_count > 4:
        raise InvalidInputError(f"is a JPEG 2000 image with {component_count} bands. Export 1 or 3 of them.")
    width, height = right - left, bottom - top
    bit_depth = (sample_type & ~_SIGNED_FLAG) + 1
    file.seek(0)
    image = Jpeg2KImageFile(file)
    if image.size != (width, height):
        raise SyntaxError(f"the header gives {image.size}, and the codestream {(width, height)}")
    if bit_depth <= 8:
        plan = plan_pillow_image(image, 5 + 5.5 * component_count, 2 * file_size)
        if plan.peak_bytes > 0.9 * MAX_IMAGE_BYTES:  # the remainder is for rendering
            image.reduce = 1  # skips the finest wavelet level, which halves each side
            return replace(plan, peak_bytes=0.35 * plan.peak_bytes + 2 * file_size)
        return plan

    def decode() -> Raster:
        import imagecodecs

        file.seek(0)
        color, alpha = split_alpha(imagecodecs.jpeg2k_decode(file.read(), planar=False))
        is_declared = bit_depth != 16 and not sample_type & _SIGNED_FLAG
        return ArrayRaster(color, alpha, declared_maxima=(2**bit_depth - 1,) if is_declared else ())

    peak_bytes = 9 * component_count * width * height + 3 * file_size + SCALING_BYTES
    return DecodePlan(width, height, peak_bytes, decode)


def _seek_codestream(file: BinaryIO) -> None:
    """Position `file` after the codestream's signature, skipping the boxes of a JP2 container."""
    while (prefix := file.read(4)) != _CODESTREAM_SIGNATURE:
        box_length, box_type, header_length = int.from_bytes(prefix), file.read(4), 8
        if box_length == 1:
            box_length, header_length = int.from_bytes(file.read(8)), 16
        if box_type != b"jp2c":
            if box_length < header_length:
                raise SyntaxError("no codestream")
            file.seek(box_length - header_length, os.SEEK_CUR)
