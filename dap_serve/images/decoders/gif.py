"""GIF. Its size is read here, because Pillow allocates a frame's disposal buffer when it opens a file."""

import os
import struct
from typing import BinaryIO

from PIL.GifImagePlugin import GifImageFile

from dap_serve.images.raster import DecodePlan, Raster, load_pillow_raster

_EXTENSION, _IMAGE_DESCRIPTOR = b"!", b","
_COLOR_TABLE_FLAG, _COLOR_TABLE_SIZE_MASK = 0x80, 0x07


def plan_gif(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    screen_width, screen_height, flags = struct.unpack("<6xHHB2x", file.read(13))
    if flags & _COLOR_TABLE_FLAG:
        file.seek(6 << (flags & _COLOR_TABLE_SIZE_MASK), os.SEEK_CUR)
    while (introducer := file.read(1)) != _IMAGE_DESCRIPTOR:
        if not introducer:
            raise SyntaxError("no frame")
        if introducer == _EXTENSION:
            file.read(1)  # its label
            while block_length := int.from_bytes(file.read(1)):
                file.seek(block_length, os.SEEK_CUR)
    left, top, frame_width, frame_height = struct.unpack("<4H", file.read(8))
    width, height = max(screen_width, left + frame_width), max(screen_height, top + frame_height)

    def decode() -> Raster:
        file.seek(0)
        return load_pillow_raster(GifImageFile(file))

    return DecodePlan(width, height, 2 * width * height + file_size, decode)
