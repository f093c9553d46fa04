"""A decoded image, and operations on its (H, W, C) pixels: uint8, uint16, or float in [0, 1]."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from adllie_arch.errors import UserError

ColorMode = Literal["L", "RGB", "CMYK"]  # one letter per channel
MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
MAX_UNIT_VALUE = 1.25  # resampling overshoots 1
_PIXELS_PER_SLICE = 1 << 16  # fits in the cache
_COPY_COLUMNS = 256
# EXIF orientation: (transpose, row step, column step), from the stored pixels to the upright ones.
ORIENTATION_TRANSFORMS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
RAW_FORMAT = "raw"  # the `format` of a developed raw file
ImageT = TypeVar("ImageT", bound="DecodedImage")
_TIFF_UNSPECIFIED_SAMPLE = 0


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


def convert_pixels(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a copy that is rescaled to the range of `dtype`."""
    result = np.empty(pixels.shape, dtype)
    for rows in iterate_row_slices(pixels):
        result[rows] = from_unit_range(to_unit_range(pixels[rows]), dtype)
    return result


def make_contiguous(pixels: np.ndarray) -> np.ndarray:
    """Like `np.ascontiguousarray`, but moves whole pixels, which is several times faster for a rotated view."""
    if pixels.flags.c_contiguous or pixels.strides[2] != pixels.itemsize:
        return np.ascontiguousarray(pixels)
    result = np.empty(pixels.shape, pixels.dtype)
    source, target = (array.view(f"V{pixels[0, 0].nbytes}") for array in (pixels, result))
    for left in range(0, pixels.shape[1], _COPY_COLUMNS):
        target[:, left : left + _COPY_COLUMNS] = source[:, left : left + _COPY_COLUMNS]
    return result


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of stored pixels with the EXIF `orientation` applied."""
    transpose, row_step, column_step = ORIENTATION_TRANSFORMS[orientation]
    return (pixels.swapaxes(0, 1) if transpose else pixels)[::row_step, ::column_step]


def undo_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of upright pixels in the order that a file with this EXIF `orientation` stores them."""
    transpose, row_step, column_step = ORIENTATION_TRANSFORMS[orientation]
    return pixels[::row_step, ::column_step].swapaxes(0, 1) if transpose else pixels[::row_step, ::column_step]


class InvalidImageError(UserError):
    """The content is corrupt, or has no known signature."""


@contextlib.contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Turn a decoder's UserError, or an OSError, into a UserError that names `path`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"cannot read {path}: {error}") from error.__cause__
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the file") from error


@dataclasses.dataclass(frozen=True, eq=False)
class DecodedImage:
    """`pixels` is (H, W, C): the color channels, then any alpha. It is uint8, uint16, or float in [0, 1]."""

    pixels: np.ndarray
    color_mode: ColorMode = "RGB"
    premultiplied: bool = False
    profile: bytes | None = None  # ICC
    exif: bytes | None = None
    xmp: bytes | None = None
    dpi: tuple[float, float] | None = None
    format: str | None = None
    suffix: str | None = None  # of the source file; it may not match `format`
    encoder_options: dict[str, Any] = dataclasses.field(default_factory=dict)  # valid only for `format`
    format_metadata: dict[str, Any] = dataclasses.field(default_factory=dict)  # IPTC and text; valid only for `format`
    color_codes: tuple[int, ...] = ()  # ITU-T H.273's primaries and transfer function, if the file has them
    stored_max_value: int | None = None  # the file's white level, if `pixels` is rescaled from it: 1023 for 10 bits
    ignored: tuple[str, ...] = ()  # names of the file's contents that are neither applied nor written

    @property
    def color(self) -> np.ndarray:
        return self.pixels[..., : len(self.color_mode)]

    @property
    def alpha(self) -> np.ndarray:
        """(H, W, 0) if there is no alpha channel. A TIFF may have extra channels after it."""
        return self.pixels[..., len(self.color_mode) :]

    @property
    def has_transparency(self) -> bool:
        """True if `alpha[..., 0]` is opacity. A TIFF's unspecified extra sample, such as a saved selection, is not."""
        extra_samples = self.encoder_options.get("extrasamples") or ()
        return bool(self.alpha.size) and tuple(extra_samples[:1]) != (_TIFF_UNSPECIFIED_SAMPLE,)

    @property
    def is_raw(self) -> bool:
        """True if the pixels are the development of a raw file, which has no tone curve."""
        return self.format == RAW_FORMAT

    def get_opacity(self) -> np.ndarray | None:
        """Return (H, W), or None if there is none, or it is all 0: some programs leave an unused alpha channel so."""
        return self.alpha[..., 0] if self.has_transparency and self.alpha[..., 0].any() else None

    def replace_fields(self: ImageT, **changes: Any) -> ImageT:
        """Return a copy with the given fields replaced."""
        return dataclasses.replace(self, **changes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels = np.asarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels, dtype)
        return pixels.copy() if copy else pixels


def crop_center(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a view of the central `height` x `width` pixels, or fewer along a shorter side."""
    top, left = max(image.shape[0] - height, 0) // 2, max(image.shape[1] - width, 0) // 2
    return image[top : top + height, left : left + width]
