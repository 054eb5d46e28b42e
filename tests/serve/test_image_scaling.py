"""Images that are not 8-bit: each case stores a known 8-bit image, and must decode to it."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from dap_serve.errors import InvalidInputError
from dap_serve.images import read_pixels
from helpers.images import SIZE, encode_png, encode_pnm, encode_tiff, resize_reference
from helpers.samples import create_photo

RGB = np.asarray(ImageOps.autocontrast(create_photo()))  # every channel spans 0-255
GRAY = RGB[..., 1]
DARK_RGB, DARK = RGB // 5 + 10, GRAY // 5 + 10  # stretching would change these
OPAQUE = np.full_like(GRAY, 255)
MASK = np.triu(OPAQUE)


def rescale_pixels(pixels, low, high, dtype="u2"):
    values = low + pixels / 255 * (high - low)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def encode_jpeg2000(samples, **options):
    return imagecodecs.jpeg2k_encode(samples, reversible=True, **options)


def assert_decodes_to(source, expected, **options):
    assert np.abs(read_pixels(source, SIZE, **options) - resize_reference(expected)).max() <= 1


@pytest.mark.parametrize("expected", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize("value_range", [(0, 1023), (0, 4095), (0, 16383), (0, 10000), (29000, 31000)])
@pytest.mark.parametrize(
    "encode", [encode_png, encode_tiff, encode_jpeg2000, lambda samples: encode_pnm(samples, 65535), np.array]
)
def test_undeclared_16_bit_range_is_stretched(encode, value_range, expected):
    assert_decodes_to(encode(rescale_pixels(expected, *value_range)), expected)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-1000, 1000, "i2"),
        (-32000, 32000, ">i2"),
        (-128, 127, "i1"),
        (0, 10**6, "u4"),
        (0, 4095, "i4"),
        (0, 2, "f4"),
        (0, 100, "f4"),
        (-1, 1, "f2"),
        (1e-9, 2e-9, "f8"),
        (18.5, 36.6, "f4"),
    ],
)
def test_signed_and_float_ranges_are_stretched(low, high, dtype):
    assert_decodes_to(encode_tiff(rescale_pixels(GRAY, low, high, dtype)), GRAY)


@pytest.mark.parametrize(("maximum", "dtype"), [(65535, "u2"), (1, "f4"), (255, "f4"), (255, "i4")])
def test_well_filled_standard_range_is_kept(maximum, dtype):
    expected = rescale_pixels(RGB, 40, 200, "u1")
    samples = rescale_pixels(expected, 0, maximum, dtype) + (dtype == "u2")  # not multiples of 257
    assert_decodes_to(encode_tiff(samples, photometric="rgb"), expected)


DECLARED_DEPTH_FILES = {
    "png sBIT, unscaled": encode_png(rescale_pixels(DARK_RGB, 0, 4095), sBIT=bytes([12] * 3)),
    "png sBIT, scaled": encode_png(rescale_pixels(DARK_RGB, 0, 65520), sBIT=bytes([12] * 3)),
    "png widened from 8 bits": encode_png(DARK_RGB.astype(int) * 257),
    "tiff BitsPerSample": encode_tiff(rescale_pixels(DARK_RGB, 0, 4095), bitspersample=12),
    "tiff MaxSampleValue": encode_tiff(rescale_pixels(DARK_RGB, 0, 1023), extratags=[(281, "H", 1, 1023)]),
    "ppm maxval": encode_pnm(rescale_pixels(DARK_RGB, 0, 1023), 1023),
    "ppm maxval below 255": encode_pnm(rescale_pixels(DARK_RGB, 0, 200), 200),
    "plain ppm": b"P3 192 144 4095\n" + " ".join(map(str, rescale_pixels(DARK_RGB, 0, 4095).flat)).encode(),
    "jpeg 2000 precision": encode_jpeg2000(rescale_pixels(DARK_RGB, 0, 4095), bitspersample=12),
}


@pytest.mark.parametrize("name", DECLARED_DEPTH_FILES)
def test_declared_bit_depth_keeps_dark_image_dark(name):
    assert_decodes_to(DECLARED_DEPTH_FILES[name], DARK_RGB)


@pytest.mark.parametrize(
    ("dtype", "outlier", "pixel_count", "expected_level"),
    [
        ("u2", 65535, 100, 255),
        ("u2", 0, 100, 0),
        ("f4", np.inf, 100, 255),
        ("f4", np.nan, 192 * 20, 0),
        ("f4", -3.4e38, 192 * 20, 0),
        ("i2", -9999, 192 * 20, 0),
    ],
)
def test_outliers_and_missing_values_do_not_change_range(dtype, outlier, pixel_count, expected_level):
    expected = np.vstack([np.full((20, 192), 128, np.uint8), GRAY])
    samples = rescale_pixels(expected, 7000, 9000, dtype)
    samples.flat[:pixel_count], expected.flat[:pixel_count] = outlier, expected_level
    assert_decodes_to(encode_tiff(samples), expected)


def test_declared_no_data_value_does_not_change_range():
    samples = np.vstack([np.zeros((40, 192), "u2"), rescale_pixels(GRAY, 7000, 9000)])
    data = encode_tiff(samples, extratags=[(42113, "s", 0, "0")])
    assert_decodes_to(data, np.vstack([np.zeros((40, 192), "u1"), GRAY]))


@pytest.mark.parametrize(("value", "expected_level"), [(0.2, 51), (np.nan, 0), (-5, 0)])
def test_constant_image_stays_constant(value, expected_level):
    assert (read_pixels(np.full((9, 9), value), SIZE) == expected_level).all()


def test_pixel_range_overrides_scaling_except_in_8_bit_images():
    samples = rescale_pixels(DARK, 1000, 3000)
    for source in (encode_png(samples, sBIT=b"\x0c"), encode_tiff(samples), Image.fromarray(samples), DARK):
        assert_decodes_to(source, DARK, pixel_range=(1000, 3000))


@pytest.mark.parametrize("pixel_range", [(5, 5), (9, 1), (0, np.inf), (np.nan, 1)])
def test_invalid_pixel_range_is_refused(pixel_range):
    with pytest.raises(InvalidInputError, match="pixel_range"):
        read_pixels(GRAY, SIZE, pixel_range=pixel_range)


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4"])
@pytest.mark.parametrize(
    ("bands", "options", "expected"),
    [
        (RGB, {"photometric": "rgb", "compression": "lzw", "predictor": True}, RGB),
        (RGB, {"photometric": "rgb", "compression": "zstd", "tile": (64, 64), "bigtiff": True}, RGB),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (RGB, {"photometric": "minisblack", "planarconfig": "contig"}, RGB),
        (np.dstack([RGB, GRAY]), {"photometric": "rgb", "extrasamples": [0]}, RGB),
        (np.dstack([RGB, GRAY, OPAQUE]), {"photometric": "rgb", "extrasamples": [0, 2]}, RGB),
        (np.dstack([RGB, OPAQUE]), {"photometric": "rgb", "extrasamples": [1]}, RGB),
        (np.dstack([GRAY, MASK]), {"photometric": "minisblack", "extrasamples": [2]}, GRAY | ~MASK),
        (GRAY, {"photometric": "miniswhite"}, 255 - GRAY),
        (np.rot90(GRAY), {"extratags": [(274, "H", 1, 6)]}, GRAY),
        (np.stack([GRAY, DARK]), {}, GRAY),
    ],
)
def test_tiff_layout_decodes_to_visible_bands(bands, options, expected, dtype):
    samples = rescale_pixels(bands, 0, {"u1": 255, ">u2": 4095, "f4": 1}[dtype], dtype)
    assert_decodes_to(encode_tiff(samples, **options), expected)


def test_faint_16_bit_alpha_stays_faint():
    samples = np.dstack([GRAY.astype(int) * 257, np.full(GRAY.shape, 13107)])  # 20% opaque
    assert_decodes_to(encode_png(samples), (0.2 * GRAY + 0.8 * 255).round().astype("u1"))
