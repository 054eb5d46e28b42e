"""PNG. 16-bit files go to libpng, because Pillow keeps only the high byte of 16-bit colour."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

from PIL import PngImagePlugin

from dap_serve.images.budget import MIB
from dap_serve.images.decoders.pillow import PROFILE_COPY_COUNT
from dap_serve.images.raster import (
    ArrayRaster,
    DecodePlan,
    Raster,
    load_pillow_raster,
    read_orientation,
    split_alpha,
)
from dap_serve.images.scaling import SCALING_BYTES

_MAX_DEFLATE_RATIO = 1032
_GRAY, _RGB, _PALETTE = 0, 2, 3  # colour types without an alpha channel

# Pillow's limit of 1 MiB also applies to ICC profiles, and slide scanners embed larger ones.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 * MIB)


def plan_png(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    """Reads the chunk headers itself, because Pillow decompresses all metadata when it opens a file."""
    chunks: dict[bytes, bytes] = {}
    metadata_bytes = inflated_bytes = 0
    for chunk_type, length in _iter_chunks(file, file_size):
        if chunk_type in (b"IHDR", b"sBIT", b"tRNS", b"acTL", b"eXIf"):
            chunks[chunk_type] = file.read(length)
        elif chunk_type in (b"iCCP", b"zTXt", b"iTXt"):
            inflated_bytes += length * _MAX_DEFLATE_RATIO
        if chunk_type not in (b"IDAT", b"fdAT"):
            metadata_bytes += 2 * length
    if len(chunks.get(b"IHDR", b"")) < 13:
        raise SyntaxError("no complete IHDR chunk")
    width, height, bit_depth, color_type = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    metadata_bytes += min(inflated_bytes, PROFILE_COPY_COUNT * PngImagePlugin.MAX_TEXT_CHUNK)

    def decode() -> Raster:
        file.seek(0)
        image = PngImagePlugin.PngImageFile(file)
        if bit_depth < 16:
            return load_pillow_raster(image)
        if b"eXIf" in chunks:  # it may follow the pixel data, where Pillow has not read yet
            image.info["exif"] = chunks[b"eXIf"]
        return _decode_16_bit_png(file, image, chunks.get(b"sBIT", b"")[: 3 if color_type & _RGB else 1])

    if bit_depth == 16:
        has_alpha = color_type not in (_GRAY, _RGB) or b"tRNS" in chunks
        channel_count = (3 if color_type & _RGB else 1) + has_alpha
        pixel_bytes = 2 * channel_count * width * height + file_size + SCALING_BYTES
    else:
        frame_count = 2 if b"acTL" in chunks else 1  # an animation has a disposal buffer
        pixel_bytes = (1 if color_type in (_GRAY, _PALETTE) else 4) * width * height * frame_count
    return DecodePlan(width, height, pixel_bytes + metadata_bytes, decode)


def _iter_chunks(file: BinaryIO, file_size: int) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's type and length, with `file` positioned at the chunk's data."""
    offset = 8
    while offset + 8 <= file_size:
        file.seek(offset)
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            return
        yield chunk_type, min(length, file_size - offset)
        offset += 12 + length


def _decode_16_bit_png(file: BinaryIO, image: PngImagePlugin.PngImageFile, significant_bits: bytes) -> Raster:
    import imagecodecs

    file.seek(0)
    color, alpha = split_alpha(imagecodecs.png_decode(file.read()))
    # The specification scales significant bits up to the full range, but cameras often leave them unscaled.
    declared_maxima = (2 ** max(significant_bits) - 1, 65535) if any(significant_bits) else ()
    return ArrayRaster(color, alpha, read_orientation(image), image.info.get("icc_profile"), declared_maxima)
