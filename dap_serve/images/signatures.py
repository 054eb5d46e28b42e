"""Identify a file's format from its first bytes."""

import re

SIGNATURE_LENGTH = 512

_SUPPORTED_SIGNATURES = {  # the keys are Pillow's format names
    "JPEG": rb"\xff\xd8\xff(?!\xf7)",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"(?:II|MM)(?:[*+]\0|\0[*+])(?!....CR\x02)",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,8}avi[fs])",
    "HEIF": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n",
    "PPM": rb"P[1-6f]\s+[#\d]",
}
_UNSUPPORTED_IMAGE_SIGNATURES = {
    "a DICOM file": rb".{128}DICM|\x08\0[\0\x05\x08]\0(?:UL|CS|[\x04-\x40]\0\0\0)",
    "a camera RAW file": rb"II\*\0....CR\x02|....ftypcrx |FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|II....HEAPCCDR|FOVb",
    "an OpenEXR image": rb"v/1\x01",
    "a Radiance HDR image": rb"#\?(?:RADIANCE|RGBE)",
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG XR image": rb"II\xbc",
    "a JPEG-LS image": rb"\xff\xd8\xff\xf7",
    "a Photoshop document": rb"8BPS",
    "a GIMP document": rb"gimp xcf",
    "an SVG drawing": rb"(?:\xef\xbb\xbf)?\s*(?:<(?:\?xml|!--|!DOCTYPE svg)[^>]*>\s*)*<(?:!DOCTYPE )?svg",
    "a FITS image": rb"SIMPLE  =",
    "a NIfTI volume": rb".{344}n[+i]1\0|....n[+i]2\0",
    "an NRRD volume": rb"NRRD000",
    "an MRC volume": rb".{208}MAP [\x44\x11]",
    "a Zeiss CZI image": rb"ZISRAWFILE",
    "a Nikon ND2 image": rb"\xda\xce\xbe\x0a",
    "a Leica LIF image": rb"\x70\0\0\0....\x2a",
    "an ERDAS IMAGINE raster": rb"EHFA_HEADER_TAG",
    "a NITF image": rb"NITF0\d",
    "a DirectDraw texture": rb"DDS \x7c",
    "a QOI image": rb"qoif",
    "a PCX image": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]",
    "a PAM image": rb"P7\n",
    "a colour PFM image": rb"PF\s+\d",
}
_OTHER_SIGNATURES = {
    "a PDF document": rb"%PDF-",
    "a PostScript document": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a video": rb"....(?:ftyp|moov|mdat)|RIFF....AVI |\x1a\x45\xdf\xa3|\0\0\x01[\xba\xb3]|FLV\x01|0&\xb2u",
    "an icon file": rb"\0\0[\x01\x02]\0[^\0]\0|icns",
    "a TGA image": rb".[\0\x01][\x01-\x03\x09-\x0b]\0\0.{11}[\x08\x10\x18\x20]",
    "a NumPy file": rb"\x93NUMPY",
    "an HDF5 or netCDF file": rb"\x89HDF|CDF[\x01\x02]",
    "a zip archive": rb"PK\x03\x04",
    "a gzip file": rb"\x1f\x8b",
    "a Git LFS pointer": rb"version https://git-lfs",
    "an HTML page": rb"(?i:(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html))",
    "base64 text": rb"data:image/|/9j/|iVBORw0KGgo",
}
FORMATS = tuple(_SUPPORTED_SIGNATURES)


def _compile_signatures(signatures: dict[str, bytes]) -> dict[str, re.Pattern[bytes]]:
    return {name: re.compile(signature, re.DOTALL) for name, signature in signatures.items()}


_SUPPORTED_PATTERNS = _compile_signatures(_SUPPORTED_SIGNATURES)
_UNSUPPORTED_PATTERNS = _compile_signatures(_UNSUPPORTED_IMAGE_SIGNATURES | _OTHER_SIGNATURES)


def _match_signature(patterns: dict[str, re.Pattern[bytes]], prefix: bytes) -> str | None:
    for name, pattern in patterns.items():
        if pattern.match(prefix):
            return name
    return None


def identify_format(prefix: bytes) -> str | None:
    """Return the member of `FORMATS` that a file starting with `prefix` has, if any."""
    return _match_signature(_SUPPORTED_PATTERNS, prefix)


def has_image_signature(prefix: bytes) -> bool:
    """Return whether `prefix` starts a still image, in a supported format or not."""
    return bool(
        identify_format(prefix)
        or _match_signature(_UNSUPPORTED_PATTERNS, prefix) in _UNSUPPORTED_IMAGE_SIGNATURES
    )


def describe_unsupported_file(prefix: bytes) -> str:
    """Return why a file that starts with `prefix` cannot be decoded, as a sentence without its subject."""
    if not prefix:
        return "is empty."
    if description := _match_signature(_UNSUPPORTED_PATTERNS, prefix):
        return f"is {description}, not an image in a supported format. Convert it to PNG, JPEG or TIFF."
    return f"is not an image in a supported format ({', '.join(FORMATS)}): it starts with {prefix[:12]!r}."
