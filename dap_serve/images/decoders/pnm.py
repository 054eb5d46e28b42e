"""PBM, PGM, PPM and grey PFM. NumPy reads files whose maxval is not 255, which Pillow rescales slowly."""

import re
from typing import BinaryIO

import numpy as np
from PIL.PpmImagePlugin import PpmImageFile

from dap_serve.images.decoders.pillow import get_pixel_bytes, plan_pillow_image
from dap_serve.images.raster import ArrayRaster, DecodePlan, Raster
from dap_serve.images.scaling import SCALING_BYTES


def plan_pnm(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    image = PpmImageFile(file)
    decoder_name, _, offset, arguments = image.tile[0]
    if image.mode == "F":
        return plan_pillow_image(image, 12, SCALING_BYTES)
    if image.mode == "1" or (decoder_name == "raw" and image.mode != "I"):
        return plan_pillow_image(image, 4 if decoder_name == "ppm_plain" else get_pixel_bytes(image))
    maxval = int(arguments[-1]) if isinstance(arguments, tuple) else 65535
    shape = (image.height, image.width, len(image.getbands()))
    sample_count = shape[0] * shape[1] * shape[2]
    is_plain = decoder_name == "ppm_plain"

    def decode() -> Raster:
        file.seek(offset)
        if is_plain:
            samples = np.fromstring(re.sub(rb"#[^\r\n]*", b"", file.read()), np.uint16, sep=" ")
        else:
            dtype = np.dtype(">u2" if maxval > 255 else "u1")
            samples = np.frombuffer(file.read(sample_count * dtype.itemsize), dtype)
        if samples.size < sample_count:
            raise OSError(f"the file is truncated, with {samples.size} of {sample_count} samples")
        samples = samples[:sample_count].reshape(shape)
        if maxval <= 255:
            lookup_table = np.interp(np.arange(256), (0, maxval), (0, 255)).round().astype(np.uint8)
            return ArrayRaster(lookup_table[samples.astype(np.uint8, copy=False)])
        # Libraries write 65535 for any 16-bit array, so that value declares nothing.
        return ArrayRaster(samples, declared_maxima=(maxval,) if maxval < 65535 else ())

    peak_bytes = 2 * sample_count + (4 * file_size if is_plain else 0) + SCALING_BYTES
    return DecodePlan(*image.size, peak_bytes, decode)
