"""Images for scoring and data sets: upright sRGB (H, W, 3) arrays of 8 or 16 bits, and (3, H, W) tensors in [0, 1]."""

import contextlib
import io
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import JpegImagePlugin, PngImagePlugin
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_model.files import open_atomic
from adllie_model.image_io.color import get_effective_profile, to_srgb
from adllie_model.image_io.formats.pillow import MAX_METADATA_BYTES, override_pillow_limits
from adllie_model.image_io.formats.png import TEXT_CHUNKS, list_chunks
from adllie_model.image_io.metadata import get_orientation
from adllie_model.image_io.opencv import decode_rgb, encode_rgb, swap_red_and_blue
from adllie_model.image_io.photo import decode_file, detect_format
from adllie_model.image_io.pixels import (
    MAX_UNIT_VALUE,
    ORIENTATION_TRANSFORMS,
    ColorMode,
    InvalidImageError,
    from_unit_range,
    to_unit_range,
)

_HEADER_READERS = {b"IEND\xaeB`\x82": PngImagePlugin.PngImageFile, b"\xff\xd9": JpegImagePlugin.JpegImageFile}
_HEADER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, zlib.error)
_PNG_FULL_DECODER_CHUNKS = (b"acTL", b"cICP")  # an animation, and a transfer function that may be HDR
_PNG_EXIF_KEYWORDS = (b"exif\0", b"Raw profile type exif\0")  # ImageMagick stores EXIF in a text chunk
# A simple WebP file, or an extended one whose flags are at most alpha (0x10) and XMP (0x04).
_WEBP_WITHOUT_METADATA = re.compile(rb"RIFF....WEBPVP8(?:[ L]|X....[\x00\x04\x10\x14])", re.DOTALL)
ARRAY_SUFFIX = ".npy"
_MAX_UNIT_OUTLIER = 4  # the unclamped output of a network exceeds 1 in a few pixels


class _Header(NamedTuple):
    color_mode: ColorMode = "RGB"
    profile: bytes | None = None
    exif: bytes | None = None


def _parse_png_header(content: bytes) -> _Header | None:
    """Scan all chunks, as EXIF may follow the pixels. Return None for a file that only the full decoder interprets."""
    profile = exif = None
    for chunk_type, start, end in list_chunks(content):
        if chunk_type == b"iCCP":
            compressed = content[start:end].partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(compressed, MAX_METADATA_BYTES)
        elif chunk_type == b"eXIf":
            exif = content[start:end]
        elif chunk_type in _PNG_FULL_DECODER_CHUNKS or (
            chunk_type in TEXT_CHUNKS and content.startswith(_PNG_EXIF_KEYWORDS, start)
        ):
            return None
    return _Header("L" if content[25:26] in b"\x00\x04" else "RGB", profile, exif)  # byte 25 is the color type


def _parse_jpeg_header(content: bytes) -> _Header:
    with override_pillow_limits():
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    color_mode: ColorMode = "L" if image.mode == "L" else "CMYK" if image.mode == "CMYK" else "RGB"
    return _Header(color_mode, image.info.get("icc_profile"), image.info.get("exif"))


def _parse_header(content: bytes) -> _Header | None:
    format_name = detect_format(content)
    try:
        if format_name in ("png", "jpeg"):
            return _parse_png_header(content) if format_name == "png" else _parse_jpeg_header(content)
    except _HEADER_ERRORS:  # viewers ignore unreadable metadata too; the decoder reports corrupt pixels
        return _Header()
    is_simple_bmp = format_name == "bmp" and content[28:30] != b"\x10\0"  # OpenCV does not rescale 5-bit channels
    return _Header() if is_simple_bmp or format_name == "netpbm" or _WEBP_WITHOUT_METADATA.match(content) else None


def _read_srgb_orientation(content: bytes) -> int | None:
    """Return the EXIF orientation if the header shows that the stored pixels are sRGB, and None otherwise."""
    header = _parse_header(content)
    if header is None or header.color_mode == "CMYK" or get_effective_profile(header.color_mode, header.profile):
        return None
    return None if b"cicp" in (header.profile or b"") else get_orientation(header.exif)  # the tag may declare HDR


def is_plain_png(content: bytes) -> bool:
    """Return True for a PNG whose stored pixels are upright sRGB, so that a decoder may ignore its metadata."""
    return detect_format(content) == "png" and _read_srgb_orientation(content) == 1


def decode_image(content: bytes, source: object) -> np.ndarray:
    """Return the upright sRGB pixels that `adllie enhance` passes to the network. `source` names the file in errors.

    The result has the file's bit depth, or 16 bits if the file is float or needs a color conversion.
    """
    try:
        if orientation := _read_srgb_orientation(content):
            return decode_rgb(content, orientation)  # the same pixels, from the decoder that BasicSR trains with
        srgb = to_srgb(decode_file(io.BytesIO(content), Path(str(source)).suffix))
    except InvalidImageError:
        raise UserError(f"{source} is damaged, or not an image of 8 or 16 bits: replace or remove it") from None
    except UserError as error:
        raise UserError(f"cannot read {source}: {error}") from None
    if srgb.dtype.kind == "f":
        return from_unit_range(to_unit_range(srgb), np.dtype(np.uint16))
    return np.array(srgb, order="C")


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
        fits_unit_range = array.max() < _MAX_UNIT_OUTLIER and np.mean(array > MAX_UNIT_VALUE) < 0.01
        if fits_unit_range and not is_8bit_range():
            raise UserError(
                f"{source} has float values from {array.min():.3g} to {array.max():.3g}, so its range may be [0, 1] "
                "or [0, 255]: save it as uint8 BGR in [0, 255], or as a PNG or a float TIFF in [0, 1]"
            )
        image = (array.clip(0, 255).astype(np.float32) * 257).round().astype(np.uint16, order="C")
    return swap_red_and_blue(image)


def read_size(path: Path) -> tuple[int, ...] | None:
    """Return the upright (height, width), or None if only decoding can show that the file is complete."""
    with contextlib.suppress(*_HEADER_ERRORS), override_pillow_limits(), path.open("rb") as file:
        if path.suffix.lower() == ARRAY_SUFFIX:
            shape = np.load(path, mmap_mode="r").shape  # mapping checks the file's length
            return shape[:2] if shape[2:] == (3,) else None
        file.seek(-8, io.SEEK_END)
        trailer = file.read()
        file.seek(0)
        for image in (reader(file) for end_marker, reader in _HEADER_READERS.items() if trailer.endswith(end_marker)):
            is_transposed = ORIENTATION_TRANSFORMS[get_orientation(image.info.get("exif"))][0]
            return image.size if is_transposed else (image.height, image.width)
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
