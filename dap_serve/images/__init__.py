"""Image decoding. Training and serving both get their pixels from `read_pixels`."""

from dap_serve.images.budget import SizeClass
from dap_serve.images.reader import ImageSource, get_size_class, read_pixels, try_read_small_image

__all__ = ["ImageSource", "SizeClass", "get_size_class", "read_pixels", "try_read_small_image"]
