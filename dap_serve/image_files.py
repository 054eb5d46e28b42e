"""Find the files in a directory that are meant as images."""

import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import IO

from PIL import Image

from dap_serve.errors import InvalidInputError
from dap_serve.images.signatures import FORMATS, SIGNATURE_LENGTH, has_image_signature

_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_IMAGE_SUFFIXES = {
    suffix for suffix, image_format in Image.registered_extensions().items() if image_format in FORMATS
}


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is hidden, or is metadata of an operating system or a tool."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def has_image_suffix(path: PurePath) -> bool:
    """Return whether the suffix of `path` belongs to a supported format."""
    return path.suffix.lower() in _IMAGE_SUFFIXES


def is_image(path: PurePath, opener: Callable[[], IO[bytes]] | None = None) -> bool:
    """Return False only if neither the suffix nor the first bytes are those of an image.

    Unreadable files and unsupported image formats count, so that `read_pixels` reports their cause.
    `opener` opens a file that is not on disk, such as an archive member.
    """
    if has_image_suffix(path):
        return True
    try:
        with opener() if opener else Path(path).open("rb") as file:
            return has_image_signature(file.read(SIGNATURE_LENGTH))
    except Exception:  # archive readers raise many types
        return True


def walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every file below `directory` in name order, following symbolic links except into `ancestors`.

    Broken links and unreadable subdirectories are yielded, so that the caller reports them. Pipes and
    devices, which would block a reader, are not.
    """
    resolved_directory = Path(os.path.realpath(directory))
    if resolved_directory in ancestors:
        return
    try:
        paths = sorted(path for path in directory.iterdir() if not is_ignored_name(path.name))
    except OSError as error:
        if not ancestors:
            raise InvalidInputError(f"{directory} cannot be read as a directory: {error.strerror}.") from None
        yield directory
        return
    for path in paths:
        try:
            mode = path.stat().st_mode
        except OSError:
            mode = stat.S_IFREG
        if stat.S_ISDIR(mode):
            yield from walk_directory(path, ancestors | {resolved_directory})
        elif stat.S_ISREG(mode):
            yield path


def find_images(paths: list[Path]) -> Iterator[Path]:
    """Yield the files in `paths` and the images below its directories.

    Raises `InvalidInputError` before the first result if a directory has no images.
    """
    groups: list[Iterable[Path]] = []
    for path in paths:
        images = filter(is_image, walk_directory(path)) if path.is_dir() else iter([path])
        if (first_image := next(images, None)) is None:
            raise InvalidInputError(f"{path} holds no images.")
        groups += [[first_image], images]
    return itertools.chain.from_iterable(groups)
