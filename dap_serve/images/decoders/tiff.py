"""TIFF. Pillow decodes ordinary 8-bit files, and tifffile other sample types and band layouts."""

import math
import re
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL.TiffImagePlugin import TiffImageFile

from dap_serve.errors import InvalidInputError
from dap_serve.images.decoders.pillow import PROFILE_COPY_COUNT, get_pixel_bytes, plan_pillow_image
from dap_serve.images.raster import ArrayRaster, DecodePlan, Raster
from dap_serve.images.scaling import SCALING_BYTES

if TYPE_CHECKING:
    from tifffile import TiffPage

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _COLOR_FILTER_ARRAY = 0, 1, 2, 32803  # PhotometricInterpretation
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2  # ExtraSamples
_UNCOMPRESSED = 1
# None, LZW, Deflate, PackBits, Deflate, LZMA and Zstandard. Unlike an embedded image codec's, their output
# is limited to the segment size in the TIFF header, on which the memory estimate depends.
_BYTE_STREAM_COMPRESSIONS = (_UNCOMPRESSED, 5, 8, 32773, 32946, 34925, 50000)
_PILLOW_ONLY_COMPRESSIONS = (2, 3, 4, 6, 7, 32771, 32809)  # CCITT, JPEG and ThunderScan
_MAX_UNLABELLED_BAND_COUNT = 4  # red, green, blue and near-infrared
_READ_BUFFER_BYTES = 2**20


def plan_tiff(file: BinaryIO, file_size: int, size: int) -> DecodePlan:
    import tifffile

    try:
        # The vendor flags would make tifffile scan every page of such a file.
        page = tifffile.TiffFile(
            file, name="image", is_lsm=False, is_ndpi=False, is_scanimage=False
        ).pages.first
    except Exception as error:
        raise SyntaxError(str(error) or "no image directory") from error
    _validate_page(page)
    if _needs_tifffile(page):
        return _plan_array(page, file_size)
    file.seek(0)
    image = TiffImageFile(file)
    pixel_count = image.width * image.height
    # Pillow first buffers one decompressed segment, and then transposes into a second image.
    is_compressed = page.compression != _UNCOMPRESSED
    segment_bytes = is_compressed * (_estimate_segment_bytes(page) + min(file_size, sum(page.databytecounts)))
    transposed_bytes = pixel_count * get_pixel_bytes(image) * (page.tags.valueof("Orientation", 1) != 1)
    return plan_pillow_image(image, get_pixel_bytes(image), max(segment_bytes, transposed_bytes))


def _validate_page(page: TiffPage) -> None:
    is_raw_preview = page.is_reduced and "Make" in page.tags and "SubIFDs" in page.tags
    if page.is_dng or is_raw_preview or page.photometric == _COLOR_FILTER_ARRAY:
        raise InvalidInputError("is a camera RAW file, which is not supported. Convert it to JPEG or TIFF.")
    paged_band_count = _count_paged_bands(page)
    is_grayscale = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK)
    if paged_band_count or (is_grayscale and page.samplesperpixel > _MAX_UNLABELLED_BAND_COUNT):
        raise InvalidInputError(
            f"is a TIFF with {paged_band_count or page.samplesperpixel} bands, and does not declare which "
            "are red, green and blue. Export 1 or 3 of them."
        )
    if page.compression not in _BYTE_STREAM_COMPRESSIONS + _PILLOW_ONLY_COMPRESSIONS:
        raise InvalidInputError(
            f"is a TIFF with {getattr(page.compression, 'name', page.compression)} compression, which is not "
            "supported. Save it with Deflate or LZW."
        )
    if page.dtype is None or page.dtype.kind == "c":
        raise InvalidInputError(
            f"is a TIFF with {page.bitspersample}-bit samples of type {page.dtype or page.sampleformat}, "
            "which is not supported. Save it with real integers or floats."
        )


def _count_paged_bands(page: TiffPage) -> int:
    """Return the band count of a [height, width, bands] array that tifffile wrote one row to a page, or 0."""
    match = re.match(r'\{"shape": \[(\d+), (\d+), (\d+)\]', page.description)
    if not match or page.samplesperpixel > 1:
        return 0
    height, width, band_count = map(int, match.groups())
    return band_count if 1 < band_count < min(height, width) / 2 else 0


def _needs_tifffile(page: TiffPage) -> bool:
    if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB):
        return False
    if page.compression not in _BYTE_STREAM_COMPRESSIONS or page.bitspersample in (1, 2, 4):
        return False
    expected_count = (3 if page.photometric == _RGB else 1) + (_find_alpha_index(page) is not None)
    is_interleaved = page.shaped[0] == 1
    return not (
        page.bitspersample == 8
        and page.dtype == np.uint8
        and page.samplesperpixel == expected_count
        and is_interleaved
    )


def _find_alpha_index(page: TiffPage) -> int | None:
    """Return the index of the band that ExtraSamples declares as alpha, if any."""
    for index, meaning in enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples)):
        if meaning in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA):
            return index
    return None


def _estimate_segment_bytes(page: TiffPage) -> int:
    """Return the size of one decompressed strip or tile. libtiff expands YCbCr to 4 samples."""
    assert page.dtype is not None
    return math.prod(page.chunks) * page.dtype.itemsize * 4 // 3


def _plan_array(page: TiffPage, file_size: int) -> DecodePlan:
    icc_profile = page.tags.valueof("InterColorProfile")

    def decode() -> Raster:
        # [planes, depth, height, width, interleaved bands], where planes or interleaved bands is 1
        samples = page.asarray(squeeze=False, maxworkers=1, buffersize=_READ_BUFFER_BYTES)[:, 0]
        bands = samples[0] if len(samples) == 1 else np.moveaxis(samples[..., 0], 0, -1)
        alpha_index = _find_alpha_index(page)
        color_count = 3 if (alpha_index or page.samplesperpixel) >= 3 else 1
        return ArrayRaster(
            color=bands[..., :color_count],
            alpha=None if alpha_index is None else bands[..., alpha_index : alpha_index + 1],
            orientation=page.tags.valueof("Orientation", 1),
            icc_profile=icc_profile,
            declared_maxima=_list_declared_maxima(page),
            no_data_value=page.nodata if "GDAL_NODATA" in page.tags else None,
            is_inverted=page.tags.valueof("PhotometricInterpretation") == _MIN_IS_WHITE,
            is_premultiplied=_PREMULTIPLIED_ALPHA in page.extrasamples,
        )

    peak_bytes: float = page.nbytes + SCALING_BYTES + PROFILE_COPY_COUNT * len(icc_profile or b"")
    if not page.is_contiguous:
        peak_bytes += 1.5 * _estimate_segment_bytes(page) + 2 * min(file_size, max(page.databytecounts))
    return DecodePlan(page.imagewidth, page.imagelength, peak_bytes, decode)


def _list_declared_maxima(page: TiffPage) -> tuple[float, ...]:
    """Return the white levels that MaxSampleValue and BitsPerSample give, other than the container's own."""
    assert page.dtype is not None
    if page.dtype.kind != "u":
        return ()
    maxima = (np.max(page.tags.valueof("MaxSampleValue", 0)), 2 ** int(np.max(page.bitspersample)) - 1)
    return tuple(float(maximum) for maximum in maxima if 0 < maximum < np.iinfo(page.dtype).max)
