"""Decodes floating-point DNG data with tifffile.

LibRaw rounds it to 14 bits, and misreads Deflate without a predictor, and half floats without a WhiteLevel.
"""

import io

import numpy as np
import tifffile
from PIL import ExifTags

from adllie_arch.errors import UserError, summarize_error
from adllie_model.image_io.exif import PARSE_ERRORS
from adllie_model.image_io.raw.dng import get_origin, read_black_terms, sum_tiles
from adllie_model.image_io.raw.tags import RAW_PHOTOMETRICS, RawTags

FLOAT_BLACK_LEVEL, FLOAT_WHITE_LEVEL = 1024, 65535  # the black level leaves room for negative noise
_Tag = ExifTags.Base


def is_float_dng(tags: RawTags) -> bool:
    return _Tag.DNGVersion in tags.main and tifffile.SAMPLEFORMAT.IEEEFP in tags.get_numbers(_Tag.SampleFormat)


def _decode_values(content: bytes, size: tuple[int, ...]) -> np.ndarray:
    """Return (H, W, C) for the page whose (H, W) is `size`, which the caller has checked against the pixel limit."""
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        for page in (tiff.pages.first, *(tiff.pages.first.pages or ())):
            assert isinstance(page, tifffile.TiffPage)
            if page.photometric in RAW_PHOTOMETRICS and page.shape in (size, (*size, 3)):
                return np.atleast_3d(page.asarray()).astype(np.float32, copy=False)
    raise ValueError("no page has the sensor's size")


def load_float_values(content: bytes, tags: RawTags, output: np.ndarray) -> None:
    """Overwrite LibRaw's uint16 `output` with the values, scaled to FLOAT_BLACK_LEVEL and FLOAT_WHITE_LEVEL."""
    try:
        values = np.nan_to_num(_decode_values(content, output.shape[:2]), copy=False, posinf=0, neginf=0)
    except (*PARSE_ERRORS, RuntimeError) as error:
        raise UserError(f"its floating-point data is damaged ({summarize_error(error)}); copy it again") from error
    black_terms = read_black_terms(tags, get_origin(tags, 0, 0))
    black_level = float(sum(term.mean() for term in black_terms))
    white_level = max(float(values.max()), *tags.get_numbers(_Tag.WhiteLevel), 1)  # an HDR merge may exceed its tag
    if white_level <= black_level:
        raise UserError(f"its black level is not below its white level, {white_level:g}; check the file")
    values -= sum_tiles(black_terms, values.shape, slice(None))
    values *= (FLOAT_WHITE_LEVEL - FLOAT_BLACK_LEVEL) / (white_level - black_level)
    values += FLOAT_BLACK_LEVEL + 0.5  # the assignment truncates
    np.atleast_3d(output)[..., : values.shape[2]] = values.clip(1, FLOAT_WHITE_LEVEL, out=values)
