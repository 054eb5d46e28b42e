"""Compare the peak RSS of `read_pixels` with its estimate, for each format, in a new process per file.

usage: image_memory.py DIRECTORY [--megapixels 24] [--only REGEX]      (Linux; keeps its files in DIRECTORY)
"""

import argparse
import math
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import tifffile
from PIL import Image

from dap_serve.errors import InvalidInputError
from dap_serve.images import read_pixels
from dap_serve.images.budget import MIB
from dap_serve.images.decoders import plan_decoding
from dap_serve.images.rendering import estimate_render_bytes
from dap_serve.images.signatures import SIGNATURE_LENGTH, identify_format

SIZE = 224
ROTATED = Image.Exif()
ROTATED[0x0112] = 6


def create_pillow_writer(mode, **options):
    return lambda path, rgba: Image.fromarray(rgba).convert(mode).save(path, **options)


def widen_samples(samples, bit_depth=16):
    return samples.astype(np.uint16) << (bit_depth - 8)


def write_10_bit_heif(path, rgba):
    heif = pillow_heif.from_bytes("RGBA;16", rgba.shape[1::-1], widen_samples(rgba).tobytes())
    heif.save(path, chroma=444, enc_params={"preset": "ultrafast"})


WRITERS = {
    "baseline.jpg": create_pillow_writer("RGB"),
    "progressive-420.jpg": create_pillow_writer("RGB", progressive=True),
    "progressive-444.jpg": create_pillow_writer("RGB", progressive=True, subsampling=0),
    "rotated-rgba.png": create_pillow_writer("RGBA", exif=ROTATED, compress_level=1),
    "rgb16.png": lambda path, rgba: imagecodecs.imwrite(path, widen_samples(rgba[..., :3]), level=1),
    "lossy.webp": create_pillow_writer("RGB", method=0),
    "lossy-alpha.webp": create_pillow_writer("RGBA", method=0),
    "lossless-alpha.webp": create_pillow_writer("RGBA", lossless=True, method=0, quality=0),
    "gray.gif": create_pillow_writer("L", disposal=2),
    "rgb.bmp": create_pillow_writer("RGB"),
    "rotated.tif": create_pillow_writer("RGB", exif=ROTATED),
    "one-strip.tif": create_pillow_writer("RGBA", compression="tiff_lzw", strip_size=2**30),
    "rgb16.tif": lambda path, rgba: tifffile.imwrite(path, widen_samples(rgba[..., :3]), compression="zstd"),
    "float-one-strip.tif": lambda path, rgba: tifffile.imwrite(
        path, rgba[..., 0].astype("f"), compression="zstd", predictor=True, rowsperstrip=len(rgba)
    ),
    "420.avif": create_pillow_writer("RGB", speed=10),
    "444-alpha.avif": create_pillow_writer("RGBA", speed=10, subsampling="4:4:4"),
    "444-alpha-10-bit.avif": lambda path, rgba: imagecodecs.imwrite(
        path, widen_samples(rgba, 10), level=50, speed=10, bitspersample=10, pixelformat="yuv444"
    ),
    "420.heic": create_pillow_writer("RGB", enc_params={"preset": "ultrafast"}),
    "420-grid.heic": create_pillow_writer("RGB", tile_size=512, enc_params={"preset": "ultrafast"}),
    "444-alpha-10-bit.heic": write_10_bit_heif,
    "gray.jp2": create_pillow_writer("L", quality_layers=[40]),
    "rgb.jp2": create_pillow_writer("RGB", quality_layers=[40]),
    "gray16.jp2": lambda path, rgba: imagecodecs.imwrite(path, widen_samples(rgba[..., 0])),
}


def write_file(name, path, megapixels):
    height = math.isqrt(megapixels * 10**6 * 3 // 4)
    field = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8))
    WRITERS[name](path, np.asarray(field.resize((height * 4 // 3, height), Image.Resampling.BILINEAR)))


def read_memory_status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure_file(path):
    with path.open("rb") as file:
        plan = plan_decoding(file, identify_format(file.read(SIGNATURE_LENGTH)), path.stat().st_size, SIZE)
    estimated_bytes = plan.peak_bytes + estimate_render_bytes(plan.width, plan.height, SIZE)
    pixel_count = plan.width * plan.height
    del plan
    initial_bytes, start_time = read_memory_status("VmRSS"), time.process_time()
    try:
        read_pixels(path, SIZE)
    except InvalidInputError as error:
        return str(error)
    peak_bytes = read_memory_status("VmHWM") - initial_bytes
    return (
        f"{path.name:30} peak {peak_bytes / MIB:5.0f} MiB ({peak_bytes / pixel_count:4.1f} bytes/pixel)  "
        f"estimate {estimated_bytes / MIB:5.0f} MiB  {time.process_time() - start_time:5.2f} s CPU"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--megapixels", type=int, default=24)
    parser.add_argument("--only", default="", help="a regular expression for the file names")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in filter(re.compile(arguments.only).search, WRITERS):
            path = arguments.directory / f"{arguments.megapixels}-{name}"
            if not path.exists():
                pool.submit(write_file, name, path, arguments.megapixels).result()
            print(pool.submit(measure_file, path).result(), flush=True)


if __name__ == "__main__":
    main()
