"""The decoding budget: peak memory, what errors keep alive, and isolation of the size classes."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dap_serve.errors import InvalidInputError, TooLargeError
from dap_serve.images import get_size_class, read_pixels, try_read_small_image
from dap_serve.images.budget import MIB, POOLS, MemoryPool
from helpers.images import SIZE, encode_blank_webp, encode_png, encode_png_chunk
from helpers.samples import create_photo, encode_image

MEASURE_PEAK = r"""
import re, sys
from concurrent.futures import ThreadPoolExecutor
from dap_serve.images import read_pixels

def read_status(field):
    return 1024 * int(re.search(field + r":\s+(\d+)", open("/proc/self/status").read())[1])

data, initial_bytes = sys.stdin.buffer.read(), read_status("VmRSS")
with ThreadPoolExecutor(32) as pool:
    futures = [pool.submit(read_pixels, data, 224) for _ in range(int(sys.argv[1]))]
print(read_status("VmHWM") - initial_bytes, sum(future.exception() is not None for future in futures))
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def measure_peak(data, count):
    """Return a new process's RSS growth and error count after `count` concurrent reads, errors kept."""
    output = subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, str(count)], input=data)
    return map(int, output.split())


@linux_only
def test_truncated_images_stay_within_their_pool():
    data = encode_image(Image.new("RGB", (4000, 3000)), compress_level=1)
    peak_bytes, error_count = measure_peak(data[:-2000], 40)
    assert error_count == 40 and peak_bytes < POOLS["medium"].capacity_bytes + 32 * MIB


@linux_only
def test_128_megapixel_webps_stay_within_their_pool():
    peak_bytes, error_count = measure_peak(encode_blank_webp(16000, 8000), 2)
    assert error_count == 0 and peak_bytes < POOLS["large"].capacity_bytes


@linux_only
def test_rotating_and_compositing_make_no_full_size_copy():
    (exif := Image.Exif())[0x0112] = 6
    data = encode_image(Image.new("RGBA", (6000, 4000), (9, 9, 9, 99)), exif=exif, compress_level=1)
    peak_bytes, error_count = measure_peak(data, 1)
    assert error_count == 0 and peak_bytes < 1.3 * 4 * 6000 * 4000


def test_error_references_no_decoder_frame():
    with pytest.raises(InvalidInputError) as error:
        read_pixels(encode_image(create_photo())[:-2000], SIZE)
    assert error.value.__context__ is None and error.value.__cause__ is None
    assert [entry.name for entry in error.traceback[1:]] == ["read_pixels"]
    assert "source" not in error.traceback[1].locals


@pytest.mark.parametrize("size", [(1, 100_000_000), (100_000_000, 1)])
def test_image_beyond_budget_is_refused_by_header(size):
    data = encode_png(np.zeros((1, 1, 4), int), 8, size=size)
    with pytest.raises(TooLargeError, match="MiB"):
        read_pixels(data, SIZE)


def test_small_image_is_read_while_other_pools_are_full():
    medium_data = encode_image(Image.new("RGB", (3000, 2000)), compress_level=1)
    with ThreadPoolExecutor(2) as executor:
        with POOLS["large"].reserve(1), POOLS["medium"].reserve(POOLS["medium"].capacity_bytes):
            medium_read = executor.submit(read_pixels, medium_data, SIZE)
            executor.submit(read_pixels, encode_image(create_photo()), SIZE).result(timeout=30)
            with pytest.raises(TimeoutError):
                medium_read.result(timeout=0.5)
        assert not medium_read.result(timeout=30).any()


def test_memory_pool_releases_after_error():
    pool = MemoryPool(10, 1, 10)
    with pytest.raises(OSError), pool.reserve(10):
        raise OSError
    with pool.reserve(10) as reserved_bytes:
        assert reserved_bytes == 10


def test_get_size_class_follows_header():
    photo, png = Image.new("RGB", (4000, 3000)), encode_image(create_photo())
    assert get_size_class(b"invalid", 224) == get_size_class(png[:20], 224) == "small"
    assert get_size_class(png, 224) == get_size_class(encode_image(photo, "JPEG"), 224) == "small"
    assert get_size_class(encode_image(photo, "JPEG", progressive=True), 224) == "medium"
    assert get_size_class(png[:33] + encode_png_chunk(b"zTXt", bytes(50_000)) + png[33:], 224) == "medium"
    assert get_size_class(png[:33] + encode_png_chunk(b"IDAT", b"") * 10_000 + png[33:], 224) == "large"
    assert get_size_class(encode_blank_webp(16000, 8000), 224) == "large"


def test_try_read_small_image_decodes_only_valid_small_images():
    png, jpeg = encode_image(create_photo()), encode_image(create_photo(), "JPEG")
    for data in (png, jpeg):
        assert np.array_equal(try_read_small_image(data, 32), read_pixels(data, 32))
    slow_header = png[:33] + encode_png_chunk(b"IDAT", b"") * 10_000 + png[33:]
    for data in (b"invalid", jpeg[: len(jpeg) // 2], slow_header, encode_blank_webp(16000, 8000)):
        assert try_read_small_image(data, 32) is None


def test_gif_frame_larger_than_its_screen_counts_toward_limit():
    data = b"GIF89a" + struct.pack("<HH3xc4H", 1, 1, b",", 0, 0, 12_000, 12_000)
    with pytest.raises(TooLargeError, match="12000 x 12000"):
        read_pixels(data, SIZE)
