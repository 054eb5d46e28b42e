"""The zoom view of an image: its centre, enlarged and mirrored."""

from functools import cache

import numpy as np

MARGIN = 1 / 8  # cropped from each side
WEIGHT_STEPS = 64  # weights in 64ths keep the float32 sums exact, so every runtime gives the same pixels
CUBIC_COEFFICIENT = -0.75  # of the Keys kernel


@cache
def get_zoom_matrix(size: int) -> np.ndarray:
    """Return the [size, size] matrix that crops one axis and resizes it bicubically. Each row sums to 1."""
    margin, a = int(MARGIN * size), CUBIC_COEFFICIENT
    crop_size = size - 2 * margin
    positions = (np.arange(size)[:, None] + 0.5) * crop_size / size - 0.5
    taps = np.floor(positions) + np.arange(-1, 3)  # [size, 4]
    x = np.abs(positions - taps)
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)
    matrix = np.zeros((size, size))
    np.add.at(matrix, (np.arange(size)[:, None], margin + taps.clip(0, crop_size - 1).astype(int)), weights)
    return (np.diff(np.round(WEIGHT_STEPS * matrix.cumsum(1)), prepend=0) / WEIGHT_STEPS).astype(np.float32)


def create_zoom_views(pixels: np.ndarray) -> np.ndarray:
    """uint8 [N, size, size, 3] → the same."""
    matrix = get_zoom_matrix(pixels.shape[1])
    planes = matrix @ pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") @ matrix[::-1].T.copy()
    return planes.round().clip(0, 255).transpose(0, 2, 3, 1).astype(np.uint8, order="C")
