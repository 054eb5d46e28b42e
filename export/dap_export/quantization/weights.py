"""Prepares a linear layer's weight matrix for int8 products, in compiled graphs and in training."""

import math

import numpy as np
from scipy.linalg import hadamard

HADAMARD_SIZE = 32
# This layer's inputs have outliers of 30 times the rest, and no rotation can be folded through the
# activation before it.
ROTATED_LAYER = "fc2"


def quantize_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[in, out] → int8 [in, out] and a scale for each output.

    Without VNNI, x86 adds the products of two adjacent inputs in 16 bits, which saturates. So the scale
    keeps the sum of each pair's positive weights, and of its negative ones, within 128: 255 · 128 < 2¹⁵.
    """
    pairs = weight.reshape(-1, 2, weight.shape[1])
    max_sums = np.maximum(pairs.clip(min=0).sum(1), -pairs.clip(max=0).sum(1)).max(0)
    scales = np.maximum(max_sums / 127, np.finfo(np.float32).tiny)  # rounding adds at most 1 to a pair
    return np.round(weight / scales).astype(np.int8), scales.astype(np.float32)


def rotate_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a Hadamard rotation [g, g], and `weight` [in, out] for inputs that it rotates in groups of g."""
    size = math.gcd(HADAMARD_SIZE, len(weight))
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    rotation = (signs * hadamard(size) / size**0.5).astype(np.float32)
    return rotation, (rotation.T @ weight.reshape(-1, size, weight.shape[1])).reshape(weight.shape)
