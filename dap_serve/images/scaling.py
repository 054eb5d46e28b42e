"""Map samples that are not 8-bit to 0-255. docs/images.md states the rule."""

import math

import numpy as np

type PixelRange = tuple[float, float]

SCALING_BYTES = 14 * 2**20  # peak temporary memory of `select_range` and of scaling one strip
MAX_SAMPLED_PIXELS = 2**18  # the range is measured on a regular grid of about this many pixels
OUTLIER_FRACTION = 0.005  # of the samples, at each end, may be outliers
OUTLIER_GAP = 1 / 8  # of the other samples' span separates outliers from them
RANGE_TOLERANCE = 0.05  # of a range, by which values may overshoot it and still fit
_CONVENTIONAL_NO_DATA_VALUES = (-9999, -32767, -32768, -(2**31))
_MAX_MAGNITUDE = np.float64(1e30)  # GIS tools mark missing floats with about ±3.4e38


def select_range(
    samples: np.ndarray, declared_maxima: tuple[float, ...] = (), no_data_value: float | None = None
) -> PixelRange:
    """Return the sample values that map to black and to white.

    Args:
        samples: colour samples [height, width, channels]. All channels share one range.
        declared_maxima: white levels that the file declares, ascending. The first that fits is used.
        no_data_value: the value that the file declares for missing samples.
    """
    values = _sample_valid_values(samples, no_data_value)
    if not values.size:
        return 0, 1
    low, high = _measure_range(values)

    def fits_range(maximum: float) -> bool:
        return low >= -RANGE_TOLERANCE * maximum and high <= (1 + RANGE_TOLERANCE) * maximum

    if maximum := next(filter(fits_range, declared_maxima), None):
        return 0, maximum
    if samples.dtype.kind == "u" and samples.itemsize == 2:
        is_widened_8_bit = not (values % 257).any()
        if high - low > 65535 / 4 or is_widened_8_bit or low == high:
            return 0, 65535
    elif (maximum := next(filter(fits_range, (1, 255, 65535)), None)) and (
        high - low > maximum / 2 or low == high
    ):
        return 0, maximum
    return (low, high) if low < high else (low, low + max(1, abs(low)))


def scale_samples(samples: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Map `pixel_range` linearly to uint8 0-255, clipping values outside it.

    A NaN in `samples` [height, width, channels] takes its right neighbour's value, or else maps to 0.
    """
    low, high = pixel_range
    with np.errstate(over="ignore", invalid="ignore"):
        values = samples.astype(np.float64)
        values -= low
        values *= 255 / (high - low)
    if samples.dtype.kind == "f" and (is_nan := np.isnan(values[:, :-1])).any():
        values[:, :-1][is_nan] = values[:, 1:][is_nan]
    np.fmin(np.fmax(values, 0, out=values), 255, out=values)  # unlike clip, fmax replaces NaN
    return np.rint(values, out=values).astype(np.uint8)


def _sample_valid_values(samples: np.ndarray, no_data_value: float | None) -> np.ndarray:
    """Return a sorted float64 sample [n], without NaN, infinities and no-data markers."""
    step = math.ceil(math.sqrt(samples.shape[0] * samples.shape[1] / MAX_SAMPLED_PIXELS))
    with np.errstate(invalid="ignore"):  # signalling NaNs
        values = samples[::step, ::step].astype(np.float64).ravel()
    is_valid = np.abs(values) < _MAX_MAGNITUDE
    for marker in (*_CONVENTIONAL_NO_DATA_VALUES, no_data_value):
        if marker is not None:
            is_valid &= values != marker
    values = values[is_valid]
    values.sort()
    return values


def _measure_range(values: np.ndarray) -> PixelRange:
    """Return the extremes of the sorted `values` [n], without outliers such as hot and dead pixels."""
    tail_length = int(OUTLIER_FRACTION * len(values)) + 1
    low_tail, high_tail = values[:tail_length][::-1], values[-tail_length:]  # both ordered outwards
    max_gap = OUTLIER_GAP * (high_tail[0] - low_tail[0]) or math.inf

    def find_last_inlier(tail: np.ndarray) -> float:
        gap_indices = np.flatnonzero(np.abs(np.diff(tail)) > max_gap)
        return float(tail[gap_indices[0] if gap_indices.size else -1])

    return find_last_inlier(low_tail), find_last_inlier(high_tail)
