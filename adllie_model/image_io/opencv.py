"""OpenCV's codecs. Importing OpenCV may require libGL, so `formats` loads this module only for rare variants."""

import re

import cv2
import numpy as np

from adllie_arch.errors import UserError
from adllie_model.image_io.pixels import ORIENTATION_TRANSFORMS, InvalidImageError, from_unit_range

_WRITABLE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm"})
_16BIT_SUFFIXES = frozenset({".png", ".tif", ".tiff", ".ppm"})
_NETPBM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*[\r\n])+(\d{1,10})){3}")  # the last number is maxval
_READ_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
_FLIP_CODES = {(-1, 1): 0, (1, -1): 1, (-1, -1): -1}  # by row step and column step


def swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def decode_rgb(content: bytes, orientation: int = 1) -> np.ndarray:
    """Return (H, W, 3) RGB at the file's bit depth with the EXIF `orientation` applied."""
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), _READ_FLAGS)
    except cv2.error:
        image = None
    if image is None or image.dtype not in (np.uint8, np.uint16):
        raise InvalidImageError("it is damaged; check the file")
    header = _NETPBM_HEADER.match(content)
    if header and (header[1] in b"56" or image.dtype == np.uint16):  # OpenCV applies maxval only to 8-bit ASCII files
        image = from_unit_range(image / np.float32(int(header[2])), image.dtype)
    # NumPy is much slower at copying a transposed or flipped view of 3-channel pixels.
    transpose, row_step, column_step = ORIENTATION_TRANSFORMS[orientation]
    if transpose:
        image = cv2.transpose(image)
    if (row_step, column_step) in _FLIP_CODES:
        image = cv2.flip(image, _FLIP_CODES[row_step, column_step])
    return swap_red_and_blue(image)


def encode_rgb(image: np.ndarray, suffix: str) -> bytes:
    """Encode RGB or RGBA pixels without metadata, in the format that `suffix` selects."""
    suffix = suffix.lower()
    if suffix not in _WRITABLE_SUFFIXES:
        raise UserError(f"cannot write a color image as '{suffix}': end the name in .png, .tif or .jpg")
    if image.dtype == np.uint16 and suffix not in _16BIT_SUFFIXES:
        image = (image / 257).round().astype(np.uint8)  # OpenCV would saturate instead of scaling
    return cv2.imencode(suffix, swap_red_and_blue(image))[1].tobytes()
