"""WebP. Still images go to libwebp's plain decoder, which needs half the memory of Pillow's."""

from typing import BinaryIO

from PIL.WebPImagePlugin import WebPImageFile

from dap_serve.images.decoders.pillow import estimate_profile_bytes, plan_pillow_image
from dap_serve.images.raster import ArrayRaster, DecodePlan, Raster, read_orientation, split_alpha

_ANIMATION_FLAG = 0x02


def plan_webp(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    header = file.read(21)
    file.seek(0)
    image = WebPImageFile(file)
    if header[12:16] == b"VP8X" and header[20] & _ANIMATION_FLAG:
        return plan_pillow_image(image, 17, 3 * file_size)

    def decode() -> Raster:
        import imagecodecs

        file.seek(0)
        color, alpha = split_alpha(imagecodecs.webp_decode(file.read()))
        return ArrayRaster(color, alpha, read_orientation(image), image.info.get("icc_profile"))

    bytes_per_pixel = len(image.mode) + 5.2  # the output, a lossless ARGB buffer and an alpha plane
    peak_bytes = image.width * image.height * bytes_per_pixel + 3 * file_size + estimate_profile_bytes(image)
    return DecodePlan(*image.size, peak_bytes, decode)
