"""One labelled image, which is read on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dap_serve.errors import InvalidInputError
from dap_serve.images import read_pixels
from dap_serve.schemas.datasets import Split
from dap_serve.storage.store import compute_digest

type ContentReader = Callable[[], Path | bytes]


@dataclass(frozen=True)
class Example:
    name: str  # the image's path within the data set
    label: str
    read_content: ContentReader
    split: Split = "train"

    def read_pixels(self, size: int, pixel_range: tuple[float, float] | None = None) -> np.ndarray:
        """Decode the image to uint8 [size, size, 3]."""
        return read_pixels(self.read_content(), size, self.name, pixel_range=pixel_range)

    def hash_content(self) -> str:
        """Return the digest of the encoded file, or "" if it is unreadable."""
        try:
            content = self.read_content()
            return compute_digest(content if isinstance(content, bytes) else content.read_bytes())
        except OSError, InvalidInputError:
            return ""
