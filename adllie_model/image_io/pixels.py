"""Operations on (H, W, C) arrays of uint8, uint16, or float in [0, 1]."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from adllie_arch.errors import UserError

ColorMode = Literal["L", "RGB", "CMYK"]  # one letter per channel
MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
MAX_UNIT_VALUE = 1.25  # resampling overshoots 1
_PIXELS_PER_SLICE = 1 << 19
# EXIF orientation: (transpose, row step, column step), from the stored pixels to the upright ones.
_ORIENTATION_TRANSFORMS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise UserError(f"it is {width} x {height}, and the limits are 1 pixel and {MAX_PIXELS // 10**6} megapixels")


def check_unit_range(pixels: np.ndarray) -> None:
    """Raise UserError if float pixels are outside [0, 1] by more than the overshoot of resampling."""
    minimum, maximum = pixels.min(), pixels.max()
    if not -0.25 <= minimum <= maximum <= MAX_UNIT_VALUE:
        raise UserError(f"its float values range from {minimum:g} to {maximum:g}; scale them to [0, 1]")


def iterate_row_slices(pixels: np.ndarray) -> Iterator[slice]:
    """Yield slices of rows, to bound the memory of float arithmetic."""
    row_count = max(1, _PIXELS_PER_SLICE // pixels.shape[1])
    return (slice(top, top + row_count) for top in range(0, len(pixels), row_count))


def get_max_value(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    """Return a float32 copy in [0, 1]."""
    values = pixels.astype(np.float32, order="C")
    values /= get_max_value(pixels.dtype)
    return values


def from_unit_range(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    values = values.clip(0, 1)
    if dtype.kind != "f":
        np.rint(np.multiply(values, get_max_value(dtype), out=values), out=values)
    return values.astype(dtype, copy=False)


def get_orientation_transform(orientation: Any) -> tuple[bool, int, int]:
    """Return (transpose, row step, column step). An invalid `orientation` gives the identity."""
    return _ORIENTATION_TRANSFORMS.get(orientation, _ORIENTATION_TRANSFORMS[1])


def apply_orientation(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    """Return a view of stored pixels with the EXIF `orientation` applied."""
    transpose, row_step, column_step = get_orientation_transform(orientation)
    return (pixels.swapaxes(0, 1) if transpose else pixels)[::row_step, ::column_step]


def undo_orientation(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    """Return a view of upright pixels in the order that a file with this EXIF `orientation` stores them."""
    transpose, row_step, column_step = get_orientation_transform(orientation)
    return pixels[::row_step, ::column_step].swapaxes(0, 1) if transpose else pixels[::row_step, ::column_step]


def cmyk_to_rgb(cmyk: np.ndarray) -> np.ndarray:
    """Convert CMYK without an ICC profile to RGB. Both are in [0, 1]."""
    return (1 - cmyk[..., :3]) * (1 - cmyk[..., 3:])
