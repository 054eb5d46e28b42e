"""Decoding of 8-bit images, and errors. Expected pixels come from Pillow and NumPy directly."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from dap_serve.errors import InvalidInputError
from dap_serve.image_files import find_images
from dap_serve.images import read_pixels
from helpers.images import SIZE, encode_png, encode_tiff, resize_reference
from helpers.samples import create_invalid_files, create_photo, create_valid_files, encode_image

VALID_FILES = create_valid_files()
RGB = np.asarray(create_photo())
GRAY = RGB[..., 0]
DICOM = bytes(128) + b"DICM" + bytes(64)
INVALID_FILES = create_invalid_files() | {
    "dicom": (DICOM, "DICOM"),
    "pdf": (b"%PDF-1.7\n", "PDF"),
    "svg": (b'<?xml version="1.0"?>\n<!-- logo -->\n<svg/>', "SVG"),
    "cr2": (b"II*\0\x10\0\0\0CR\x02\0", "RAW"),
    "cr3": (b"\0\0\0\x18ftypcrx \0\0\0\1", "RAW"),
    "dng": (encode_tiff(RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "RAW"),
    "mp4": (b"\0\0\0\x18ftypmp42\0\0\0\0", "video"),
    "exr": (b"v/1\x01\x02\0\0\0", "EXR"),
    "tga": (encode_image(create_photo(), "TGA"), "TGA"),
    "sentinel": (encode_tiff(np.zeros((8, 8, 13), "u2"), photometric=1, planarconfig=1), "13 bands"),
    "paged-bands": (encode_tiff(np.zeros((64, 64, 13), "u2")), "13 bands"),
    "radar": (encode_tiff(np.zeros((8, 8), "c8")), "complex"),
    "slide": (encode_tiff(RGB, compression="jpeg2000"), "JPEG2000"),
    "header-only": (encode_tiff(RGB)[:8], "TIFF"),
    "cut-16-bit": (encode_png(RGB.astype("u2"))[:2000], "cannot be read"),
    "cut-float": (encode_tiff(RGB.astype("f"), photometric="rgb")[:2000], "cannot be read"),
    "cut-webp": (encode_image(create_photo(), "WEBP")[:500], "cannot be read"),
    "cut-pgm": (b"P5 8 8 4095\n\0\0", "truncated"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_read_pixels_matches_viewer(name):
    data, expected = VALID_FILES[name]
    assert np.abs(read_pixels(data, SIZE) - resize_reference(expected)).mean() < 4


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_pixels_error_names_file_and_cause(name):
    data, cause = INVALID_FILES[name]
    with pytest.raises(InvalidInputError, match=f"{name} .*{cause}"):
        read_pixels(data, SIZE, name)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("shape", [(21, 33), (752, 400), (753, 400), (30, 9000)])  # both pass orders
def test_read_pixels_in_strips_equals_whole_image_operations(shape, orientation):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 4), np.uint8))
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    assert np.array_equal(read_pixels(image, SIZE), resize_reference(expected))


def test_read_pixels_accepts_every_source_type(tmp_path):
    create_photo().save(path := tmp_path / "photo.png")
    for source in (path, str(path), path.read_bytes(), create_photo(), RGB):
        assert np.array_equal(read_pixels(source, SIZE), resize_reference(RGB))


@pytest.mark.parametrize(
    "array", [RGB.astype("f"), RGB.astype(int), RGB.transpose(2, 0, 1), RGB[None], RGB[0, 0], RGB[:0]]
)
def test_read_pixels_error_names_array_dtype_and_shape(array):
    with pytest.raises(InvalidInputError) as error:
        read_pixels(array, SIZE)
    assert f"dtype {array.dtype}" in str(error.value) and str(array.shape) in str(error.value)


@pytest.mark.parametrize("bit_depth", [1, 2, 4, 8, 16])
def test_read_pixels_scales_png_bit_depth_and_applies_color_key(bit_depth):
    maximum = 2**bit_depth - 1
    samples = np.round(GRAY / 255 * maximum).astype(int)
    expected = np.round(samples * 255 / maximum).astype(np.uint8)
    assert np.array_equal(read_pixels(encode_png(samples, bit_depth), SIZE), resize_reference(expected))
    expected[samples == samples[0, 0]] = 255
    keyed = encode_png(samples, bit_depth, tRNS=struct.pack(">H", samples[0, 0]), gAMA=(35000).to_bytes(4))
    assert np.array_equal(read_pixels(keyed, SIZE), resize_reference(expected))


def test_read_pixels_ignores_empty_alpha():
    data = encode_png(np.dstack([RGB, np.zeros_like(GRAY)]), 8)
    assert np.array_equal(read_pixels(data, SIZE), resize_reference(RGB))


@pytest.mark.parametrize(("stroke_level", "background_level"), [(255, 0), (245, 0), (0, 255), (128, 255)])
def test_read_pixels_keeps_strokes_on_transparent_canvas_visible(stroke_level, background_level):
    canvas, expected = np.zeros((90, 90, 4), np.uint8), np.full((90, 90), background_level, np.uint8)
    canvas[30:40], expected[30:40] = (stroke_level,) * 3 + (255,), stroke_level
    assert np.array_equal(read_pixels(encode_png(canvas, 8), SIZE), resize_reference(expected))


def test_read_pixels_renders_blank_canvas_white():
    assert (read_pixels(Image.new("RGBA", (9, 9)), SIZE) == 255).all()


@pytest.mark.parametrize("profile_bytes", [0, 3_000_000])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_read_pixels_applies_icc_profile(image_format, profile_bytes):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    profile = profile.ljust(profile_bytes, b"\0")  # swaps red and blue
    data = encode_image(create_photo(), image_format, icc_profile=profile, lossless=image_format == "WEBP")
    assert np.abs(read_pixels(data, SIZE) - resize_reference(RGB[..., ::-1])).mean() < 3


def test_find_images_includes_unsupported_images_but_not_documents(tmp_path):
    files = {"a": encode_png(RGB, 8), "b.dcm": DICOM, "c.pdf": b"%PDF-1.7", "d.csv": b"BMI,P1\n" * 9}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert [path.name for path in find_images([tmp_path])] == ["a", "b.dcm"]


@pytest.mark.parametrize("orientation", [1, 6])
def test_read_pixels_decodes_avif_above_pillow_limit(monkeypatch, orientation):
    monkeypatch.setattr("dap_serve.images.decoders.heif._MAX_PILLOW_AVIF_PIXELS", 0)
    (exif := Image.Exif())[0x0112] = orientation
    data = encode_image(create_photo().rotate(90 * (orientation == 6), expand=True), "AVIF", exif=exif)
    assert np.abs(read_pixels(data, SIZE) - resize_reference(RGB)).mean() < 3
