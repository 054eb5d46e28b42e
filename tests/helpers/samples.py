"""Sample image files, data sets, modified checkpoints and captures."""

import io
import shutil
import time
import zipfile
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from dap_serve import Checkpoint
from dap_serve.formats.review import Capture, encode_query
from dap_serve.formats.stored_names import CHECKPOINT_TENSORS
from dap_serve.schemas.predictions import create_id
from dap_serve.storage.store import compute_digest


def create_photo():
    field = np.random.default_rng(1).integers(30, 226, (5, 6, 3), np.uint8)
    return Image.fromarray(field).resize((192, 144), Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def create_valid_files():
    """Map a case's name to the file's bytes and the image that a viewer shows."""
    rgb = create_photo()
    gray = rgb.convert("L")
    gray_16_bit = np.asarray(gray).astype(np.uint16) * 257
    transparent, expected = np.array(rgb.convert("RGBA")), np.array(rgb)
    transparent[:, :48], expected[:, :48] = (255, 0, 255, 0), 255
    transparent, expected = Image.fromarray(transparent), Image.fromarray(expected)
    lab = ImageCms.profileToProfile(
        rgb, ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), outputMode="LAB"
    )
    files = {
        "12 megapixels": (encode_image(rgb.resize((4032, 3024)), "JPEG", quality=90), rgb),
        "cmyk": (encode_image(rgb.convert("CMYK"), "JPEG", quality=95), rgb),
        "lab": (encode_image(lab, "TIFF"), rgb),
        "animated": (encode_image(rgb, "GIF", save_all=True, append_images=[gray.convert("RGB")]), rgb),
        "16-bit png": (encode_image(Image.fromarray(gray_16_bit)), gray),
        "16-bit tiff": (encode_image(Image.fromarray(gray_16_bit), "TIFF"), gray),
        "big-endian tiff": (
            encode_image(Image.frombytes("I;16B", gray.size, gray_16_bit.astype(">u2").tobytes()), "TIFF"),
            gray,
        ),
        "float tiff": (encode_image(Image.fromarray(gray_16_bit / np.float32(65535)), "TIFF"), gray),
        "hot float tiff": (
            encode_image(
                Image.fromarray(
                    np.where(gray_16_bit == gray_16_bit.max(), 1.2, gray_16_bit / 65535).astype("f")
                ),
                "TIFF",
            ),
            gray,
        ),
        "16-bit pgm": (encode_image(Image.fromarray(gray_16_bit), "PPM"), gray),
        "invalid exif": (encode_image(rgb, "WEBP", exif=b"junk" * 8), rgb),
        "alpha": (encode_image(transparent), expected),
        "gray alpha": (encode_image(transparent.convert("LA")), expected.convert("L")),
        "palette alpha": (encode_image(transparent.quantize(dither=0)), expected),
        "webp alpha": (encode_image(transparent, "WEBP", lossless=True, exact=True), expected),
        "colour key": (encode_image(transparent.convert("RGB"), transparency=(255, 0, 255)), expected),
    }
    for image_format in ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"):
        for orientation, transposition in {
            2: Image.Transpose.FLIP_LEFT_RIGHT,
            6: Image.Transpose.ROTATE_90,
            8: Image.Transpose.ROTATE_270,
        }.items():
            exif = Image.Exif()
            exif[0x0112] = orientation
            files[f"{image_format} orientation {orientation}"] = (
                encode_image(rgb.transpose(transposition), image_format, exif=exif.tobytes()),
                rgb,
            )
    return files


def create_invalid_files():
    """Map a file name to its bytes and the cause that its error must name."""
    jpeg = encode_image(create_photo(), "JPEG")
    return {
        "cut.jpg": (jpeg[: len(jpeg) // 2], "truncated"),
        "empty.jpg": (b"", "empty"),
        "page.jpg": (b"<!doctype html><title>404</title>", "HTML"),
        "huge.png": (encode_image(Image.new("1", (12_000, 12_000))), "megapixels"),
    }


def create_zip(directory):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(directory.rglob("*")):
            archive.write(path, path.relative_to(directory.parent))
    return buffer.getvalue()


def create_labelled_directory(directory, **labels):
    for label, images in labels.items():
        (directory / label).mkdir(parents=True)
        for image in images:
            shutil.copy(image, directory / label)
    return directory


CALIBRATION_TENSORS = [name for name in CHECKPOINT_TENSORS.values() if name.startswith("probes.")]
NO_CALIBRATION_SET = dict.fromkeys(CALIBRATION_TENSORS, lambda tensor: tensor[:0])


def modify_checkpoint(checkpoint, tensors=None, **fields):
    """`tensors` maps a tensor's name to a function of it."""
    content = torch.load(io.BytesIO(checkpoint.data), weights_only=True) | fields
    for name, change in (tensors or {}).items():
        content["tensors"][name] = change(content["tensors"][name])
    torch.save(content, buffer := io.BytesIO())
    return Checkpoint(buffer.getvalue())


def approximate(value):
    """Return JSON `value` with its floats compared approximately, since batches round differently.

    Any `id` matches, since each prediction has its own.
    """
    if isinstance(value, dict):
        return {key: ANY if key == "id" else approximate(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximate, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def add_capture(queue, image=None, query=(1, 0), reasons=("unknown",), age_seconds=0):
    """Store a capture with the label `predicted`. By default, `image` is unique bytes."""
    image = image or create_id().encode()
    capture = Capture(
        format=Capture.FORMAT,
        id=f"{time.time_ns() - age_seconds * 10**9:016x}{create_id()[16:]}",
        image=compute_digest(image),
        image_bytes=len(image),
        reasons=reasons,
        prediction={"label": "predicted", "confidence": 0.5, "task": "task", "unknown": True, "version": 1},
        query=encode_query(np.array(query)),
    )
    queue.add(capture, image)
    return capture
