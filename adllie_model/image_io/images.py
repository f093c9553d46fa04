"""Images for scoring and data sets: upright sRGB (H, W, 3) arrays of 8 or 16 bits, and (3, H, W) tensors in [0, 1]."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_model.files import open_atomic
from adllie_model.image_io.color import to_srgb
from adllie_model.image_io.decoded_image import InvalidImageError
from adllie_model.image_io.formats import decode_file
from adllie_model.image_io.headers import read_size_if_complete, read_srgb_orientation
from adllie_model.image_io.opencv import decode_rgb, encode_rgb, swap_red_and_blue
from adllie_model.image_io.pixels import MAX_UNIT_VALUE, from_unit_range, to_unit_range

ARRAY_SUFFIX = ".npy"
_MAX_UNIT_OUTLIER = 4  # the unclamped output of a network exceeds 1 in a few pixels


def decode_image(content: bytes, source: object) -> np.ndarray:
    """Return the upright sRGB pixels that `adllie enhance` passes to the network. `source` names the file in errors.

    The result has the file's bit depth, or 16 bits if the file is float or needs a color conversion.
    """
    try:
        if orientation := read_srgb_orientation(content):
            return decode_rgb(content, orientation)  # the same pixels, from the decoder that BasicSR trains with
        srgb = to_srgb(decode_file(io.BytesIO(content), Path(str(source)).suffix))
    except InvalidImageError:
        raise UserError(f"{source} is damaged, or not an image of 8 or 16 bits: replace or remove it") from None
    except UserError as error:
        raise UserError(f"cannot read {source}: {error}") from None
    return (
        from_unit_range(to_unit_range(srgb), np.dtype(np.uint16))
        if srgb.dtype.kind == "f"
        else np.array(srgb, order="C")
    )


def _fits_unit_range(array: np.ndarray) -> bool:
    return bool(array.max() < _MAX_UNIT_OUTLIER and np.mean(array > MAX_UNIT_VALUE) < 0.01)


def exceeds_unit_range(path: Path) -> bool:
    """Return True if an .npy file has values that no image in [0, 1] has, even if it is not clamped."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, EOFError, TypeError, AttributeError):
        return bool(np.load(path, mmap_mode="r").max() > _MAX_UNIT_OUTLIER**2)
    return False


def decode_array(content: bytes, source: object, is_8bit_range: Callable[[], bool] = lambda: False) -> np.ndarray:
    """Return RGB from an .npy file in SID's layout: (H, W, 3), BGR, in [0, 255]. Fractional values give 16 bits.

    Fractional values that also fit [0, 1] are ambiguous: they raise UserError unless `is_8bit_range()` is True.
    """
    try:
        array = np.load(io.BytesIO(content))
        is_valid = array.shape[2:] == (3,) and np.abs(array).max() < 512  # resampling overshoots 255
    except (ValueError, EOFError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise UserError(f"{source} is damaged, or not an H x W x 3 array in [0, 255]: replace or remove it")
    image = array.astype(np.uint8, order="C")
    if not np.array_equal(image, array):
        if _fits_unit_range(array) and not is_8bit_range():
            raise UserError(
                f"{source} has float values from {array.min():.3g} to {array.max():.3g}, so its range may be [0, 1] "
                "or [0, 255]: save it as uint8 BGR in [0, 255], or as a PNG or a float TIFF in [0, 1]"
            )
        image = (array.clip(0, 255).astype(np.float32) * 257).round().astype(np.uint16, order="C")
    return swap_red_and_blue(image)


def read_size(path: Path) -> tuple[int, ...] | None:
    """Return (height, width) without decoding, or None if only decoding can show that the file is complete."""
    if path.suffix.lower() != ARRAY_SUFFIX:
        return read_size_if_complete(path)
    with contextlib.suppress(OSError, SyntaxError, ValueError, EOFError):
        shape = np.load(path, mmap_mode="r").shape  # mapping checks the file's length
        return shape[:2] if shape[2:] == (3,) else None
    return None


def write_image(path: Path, image: np.ndarray) -> None:
    """Write an RGB array atomically, without metadata."""
    content = encode_rgb(image, path.suffix)
    with open_atomic(path) as file:
        file.write(content)


def to_tensor(image: np.ndarray) -> Tensor:
    return torch.from_numpy(to_unit_range(image.transpose(2, 0, 1)))


def to_array(image: Tensor, levels: int = 255) -> np.ndarray:
    values = (image.detach().float().clamp(0, 1) * levels).round().permute(1, 2, 0).cpu().numpy()
    return values.astype(np.min_scalar_type(levels), order="C")
