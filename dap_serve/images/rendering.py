"""Turn a raster into model input: orient, composite, resize and convert to sRGB, one strip at a time."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from dap_serve.images.color import convert_to_srgb
from dap_serve.images.raster import Box, PillowRaster, Raster
from dap_serve.images.scaling import PixelRange

STRIP_PIXELS = 2**18  # bounds the copies that transposing, scaling and compositing make
BLANK_LEVEL = 235  # a composite over white with no darker sample counts as blank
_STRIP_BYTES_PER_PIXEL = 20
_RESAMPLING = Image.Resampling.BICUBIC
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_REVERSES_ROWS = (3, 4, 7, 8)  # orientations whose upright top row is stored last
_REVERSES_COLUMNS = (2, 3, 6, 7)  # orientations whose upright left column is stored last


def estimate_render_bytes(width: int, height: int, size: int) -> int:
    """Return the memory that `render_raster` needs: one strip, the first pass and the filter weights."""
    strip_bytes = _STRIP_BYTES_PER_PIXEL * min(width * height, STRIP_PIXELS)
    first_pass_bytes = 4 * size * min(max(width, height), 2 * min(width, height))
    return strip_bytes + first_pass_bytes + 96 * max(width, height)


def render_raster(raster: Raster, size: int, pixel_range: PixelRange | None) -> np.ndarray:
    """Return `raster` upright, opaque and in sRGB, as uint8 [size, size, 3]."""
    if raster.has_alpha:
        image = _resize_transparent_raster(raster, size, pixel_range)
    else:
        image = _resize_raster(raster, size, pixel_range, background=None)
    return np.asarray(convert_to_srgb(image, raster.icc_profile))


def _resize_transparent_raster(raster: Raster, size: int, pixel_range: PixelRange | None) -> Image.Image:
    """Composite over white. If that is blank, composite over black, or else ignore an empty alpha channel."""
    over_white = _resize_raster(raster, size, pixel_range, "white")
    darkest_level = int(np.asarray(over_white).min())
    if darkest_level < BLANK_LEVEL:
        return over_white
    over_black = _resize_raster(raster, size, pixel_range, "black")
    if np.asarray(over_black).max() > 255 - darkest_level:
        return over_black
    if darkest_level < 255:
        return over_white
    opaque = _resize_raster(raster, size, pixel_range, background=None)
    return opaque if np.ptp(np.asarray(opaque), axis=(0, 1)).any() else over_white


def _resize_raster(
    raster: Raster, size: int, pixel_range: PixelRange | None, background: str | None
) -> Image.Image:
    """Run the first of Pillow's two resizing passes on strips, which gives the same pixels as one call."""

    def read_strip(box: Box) -> Image.Image:
        strip = raster.crop(box, pixel_range)
        if raster.orientation in _TRANSPOSITIONS:
            strip = strip.transpose(_TRANSPOSITIONS[raster.orientation])
        return _flatten_image(strip, background)

    width, height = raster.size
    if width * height <= STRIP_PIXELS or (isinstance(raster, PillowRaster) and raster.is_resizable):
        return read_strip((0, 0, width, height)).resize((size, size), _RESAMPLING)
    swaps_axes = raster.orientation in _AXIS_SWAPPING_ORIENTATIONS
    upright_width, upright_height = (height, width) if swaps_axes else (width, height)
    # Pillow's choice of pass order, which affects rounding. `dap_export.graphs.resize` has it in ONNX.
    is_vertical_first = upright_height - size > max(0, 2 * (upright_width - size))
    is_reversed = raster.orientation in (_REVERSES_COLUMNS if is_vertical_first else _REVERSES_ROWS)
    first_pass = None
    for offset, box in _iter_strips(width, height, is_vertical_first != swaps_axes, is_reversed):
        strip = read_strip(box)
        if is_vertical_first:
            first_pass = first_pass or Image.new(strip.mode, (upright_width, size))
            first_pass.paste(strip.resize((strip.width, size), _RESAMPLING), (offset, 0))
        else:
            first_pass = first_pass or Image.new(strip.mode, (size, upright_height))
            first_pass.paste(strip.resize((size, strip.height), _RESAMPLING), (0, offset))
    assert first_pass is not None
    return first_pass.resize((size, size), _RESAMPLING)


def _iter_strips(width: int, height: int, by_column: bool, is_reversed: bool) -> Iterator[tuple[int, Box]]:
    """Yield strips of stored rows or columns: the offset in the upright image, and the stored box."""
    line_count, line_length = (width, height) if by_column else (height, width)
    lines_per_strip = max(1, STRIP_PIXELS // line_length)
    for start in range(0, line_count, lines_per_strip):
        stop = min(start + lines_per_strip, line_count)
        box = (start, 0, stop, height) if by_column else (0, start, width, stop)
        yield line_count - stop if is_reversed else start, box


def _flatten_image(image: Image.Image, background: str | None) -> Image.Image:
    """Return `image` in mode L, RGB or CMYK, composited over `background`, or with its alpha dropped."""
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")
    rgba = image.convert("RGBA")
    if background:
        rgba = Image.alpha_composite(Image.new("RGBA", image.size, background), rgba)
    return rgba.convert("L" if image.mode in ("L", "LA") else "RGB")
