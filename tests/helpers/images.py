"""Encoders for sample layouts that Pillow cannot write, and a reference resize."""

import io
import struct
import zlib

import numpy as np
import tifffile
from PIL import Image

SIZE = 48


def resize_reference(image, size=SIZE):
    """Return an upright, opaque 8-bit image or array as int [size, size, 3], using Pillow alone."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)).astype(int)


def encode_tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


def encode_png_chunk(chunk_type, data):
    return struct.pack(">I4s", len(data), chunk_type) + data + zlib.crc32(chunk_type + data).to_bytes(4)


def encode_png(samples, bit_depth=16, size=None, **chunks):
    """Encode [height, width(, channels)]. `size` overrides the header; `chunks` maps types to their data."""
    height, width, channel_count = np.atleast_3d(samples).shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    bits = samples.reshape(height, -1, 1) >> np.arange(bit_depth - 1, -1, -1) & 1
    rows = np.packbits(bits.reshape(height, -1).astype(np.uint8), axis=1)
    header = struct.pack(">IIBB3x", *(size or (width, height)), bit_depth, color_type)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(np.pad(rows, ((0, 0), (1, 0)))), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        encode_png_chunk(key.encode(), data) for key, data in chunks.items()
    )


def encode_pnm(samples, maxval):
    header = f"P{5 if samples.ndim == 2 else 6} {samples.shape[1]} {samples.shape[0]} {maxval}\n"
    return header.encode() + samples.astype(">u2" if maxval > 255 else "u1").tobytes()


def encode_blank_webp(width, height):
    """Return a lossless WebP of about 30 bytes: every prefix code has one symbol, so pixels take no bits."""
    bits = (width - 1) | (height - 1) << 14
    for code_index in range(5):
        bits |= 1 << (35 + 4 * code_index)
    stream = b"\x2f" + bits.to_bytes(9, "little")
    return struct.pack("<4sI8sI", b"RIFF", 12 + len(stream), b"WEBPVP8L", len(stream)) + stream
