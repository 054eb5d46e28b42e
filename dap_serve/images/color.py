"""Convert an image from its ICC profile to sRGB."""

import io
from functools import lru_cache

from PIL import Image, ImageCms

# A transform keeps its profile, so the cache is bounded by the product of these two.
MAX_CACHED_PROFILE_BYTES = 2 * 2**20
MAX_CACHED_PROFILE_COUNT = 8


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return `image` (mode L, RGB or CMYK) in mode RGB. A damaged or mismatched profile is ignored."""
    if icc_profile:
        is_cacheable = len(icc_profile) <= MAX_CACHED_PROFILE_BYTES
        if transform := (_get_cached_transform if is_cacheable else _build_transform)(
            icc_profile, image.mode
        ):
            return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


_get_cached_transform = lru_cache(MAX_CACHED_PROFILE_COUNT)(_build_transform)
