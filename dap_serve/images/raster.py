"""What a decoder produces: decoded samples that can be cropped to 8 bits without a full-size copy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import ExifTags, Image

from dap_serve.images.scaling import PixelRange, scale_samples, select_range

type Box = tuple[int, int, int, int]  # left, top, right, bottom
type Raster = PillowRaster | ArrayRaster


@dataclass(frozen=True)
class DecodePlan:
    """An image whose header has been parsed. `peak_bytes` estimates the peak memory of `decode`."""

    width: int
    height: int
    peak_bytes: float
    decode: Callable[[], Raster]


@dataclass(frozen=True)
class PillowRaster:
    """A loaded Pillow image with at most 8 bits per sample."""

    image: Image.Image
    orientation: int
    icc_profile: bytes | None

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    @property
    def has_alpha(self) -> bool:
        return self.image.has_transparency_data

    @property
    def is_resizable(self) -> bool:
        """Whether the image can be resized as it is, with no copy to orient or convert it."""
        return self.orientation == 1 and self.image.mode in ("RGB", "L") and not self.has_alpha

    def crop(self, box: Box, pixel_range: PixelRange | None) -> Image.Image:
        """Return the pixels in `box`. `pixel_range` does not apply to 8-bit samples."""
        return self.image if box == (0, 0, *self.size) else self.image.crop(box)


@dataclass(frozen=True)
class ArrayRaster:
    """Samples of any real dtype: `color` [height, width, 1 or 3], and `alpha` [height, width, 1] if any."""

    color: np.ndarray
    alpha: np.ndarray | None = None
    orientation: int = 1
    icc_profile: bytes | None = None
    declared_maxima: tuple[float, ...] = ()
    no_data_value: float | None = None
    is_inverted: bool = False  # the lowest value is white
    is_premultiplied: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.color.shape[1], self.color.shape[0]

    @property
    def has_alpha(self) -> bool:
        return self.alpha is not None

    def crop(self, box: Box, pixel_range: PixelRange | None) -> Image.Image:
        """Return the pixels in `box`, scaled to 8 bits by `pixel_range` or else by the automatic rule."""
        left, top, right, bottom = box
        pixels = self.color[top:bottom, left:right]
        if pixels.dtype != np.uint8:
            pixels = scale_samples(pixels, pixel_range or self._color_range)
        if self.is_inverted:
            pixels = 255 - pixels
        mode = "L" if pixels.shape[2] == 1 else "RGB"
        if self.alpha is not None:
            alpha = self.alpha[top:bottom, left:right]
            if alpha.dtype != np.uint8:
                alpha = scale_samples(alpha, self._alpha_range)
            pixels = np.concatenate([pixels, alpha], axis=2)
            mode += "a" if self.is_premultiplied else "A"
        image = Image.frombytes(mode, (right - left, bottom - top), pixels.tobytes())
        return image.convert(mode.upper()) if mode.endswith("a") else image

    @cached_property
    def _color_range(self) -> PixelRange:
        return select_range(self.color, self.declared_maxima, self.no_data_value)

    @cached_property
    def _alpha_range(self) -> PixelRange:
        """Unless the colour uses all 16 bits, opaque is the first usual maximum that fits the alpha."""
        assert self.alpha is not None
        if self._color_range == (0, 65535):
            return self._color_range
        return select_range(self.alpha, (1, 255, 1023, 4095, 16383, 65535, 2**32 - 1))


def split_alpha(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Split [height, width] or [height, width, 1 to 4] into views of colour and alpha (channel 2 or 4)."""
    samples = np.atleast_3d(samples)
    return (samples, None) if samples.shape[2] % 2 else (samples[..., :-1], samples[..., -1:])


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF or XMP orientation of `image` without decoding it, or 1 if it is absent or invalid."""
    try:
        # The PNG plugin's override of `getexif` decodes the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers ignore damaged EXIF too
        return 1


def load_pillow_raster(image: Image.Image) -> Raster:
    """Decode `image`, if Pillow has not yet, and wrap it."""
    image.load()  # applies a TIFF's orientation and removes the tag
    orientation, icc_profile = read_orientation(image), image.info.get("icc_profile")
    if not image.mode.startswith(("I", "F")):
        return PillowRaster(image, orientation, icc_profile)
    color = np.atleast_3d(np.asarray(image))
    color_key = image.info.get("transparency")
    alpha = None if color_key is None else (color != color_key) * np.uint8(255)
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return ArrayRaster(color, alpha, orientation, icc_profile, is_inverted=is_inverted)
