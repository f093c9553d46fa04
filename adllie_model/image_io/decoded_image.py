"""The pixels and metadata of an image file, as the decoders return them and the encoders take them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from adllie_arch.errors import UserError
from adllie_model.image_io.pixels import ColorMode

ImageT = TypeVar("ImageT", bound="DecodedImage")
_TIFF_UNSPECIFIED_SAMPLE = 0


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

    def replace_fields(self: ImageT, **changes: Any) -> ImageT:
        """Return a copy with the given fields replaced."""
        return dataclasses.replace(self, **changes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels = np.asarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels, dtype)
        return pixels.copy() if copy else pixels
