"""Opens a raw file with LibRaw, through rawpy, and turns each failure into one UserError."""

import contextlib
import io
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from PIL import ExifTags

from adllie_arch.errors import UserError, require_extra
from adllie_model.image_io.pixels import check_size
from adllie_model.image_io.raw.dng import check_layout
from adllie_model.image_io.raw.float_dng import is_float_dng, load_float_values
from adllie_model.image_io.raw.tags import RAW_PHOTOMETRICS, RawTags, parse_raw_tags, parse_tiff_tags

MAX_FILE_BYTES = 2 * 10**9  # the largest cameras write 0.8 GB
_Tag = ExifTags.Base
_RW2_DATA_OFFSET, _RW2_FORMAT = 0x118, 0x2D
_RW2_FIXED_RATE_FORMATS, _RW2_MIN_BYTES_PER_PIXEL = (4, 5, 6, 7), 16 / 14
_DEFLATE = 8
_STDERR_DESCRIPTOR = 2
_LIBRAW_MESSAGE = re.compile(rb"unknown file: (?:Unexpected end of file|data corrupted at \d+)\r?\n")
_stderr_lock = threading.Lock()


@contextlib.contextmanager
def _filter_libraw_messages() -> Iterator[None]:
    """LibRaw prints its data errors from C, without the file's name. Other threads' output is only delayed."""
    with _stderr_lock, tempfile.TemporaryFile() as capture, open(os.dup(_STDERR_DESCRIPTOR), "wb") as stderr:
        try:
            os.dup2(capture.fileno(), _STDERR_DESCRIPTOR)
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR_DESCRIPTOR)
            capture.seek(0)
            stderr.write(_LIBRAW_MESSAGE.sub(b"", capture.read()))


def _compute_min_file_size(content: bytes, tags: RawTags, pixel_count: int) -> float:
    """Return where the sensor data ends, or 0 if unknown. Some of LibRaw's decoders ignore the end of the file."""
    if content.startswith(b"IIU\0"):
        rw2_tags = parse_tiff_tags(content)
        is_fixed_rate = rw2_tags.main.get(_RW2_FORMAT) in _RW2_FIXED_RATE_FORMATS
        return rw2_tags.get_numbers(_RW2_DATA_OFFSET).sum() + is_fixed_rate * pixel_count * _RW2_MIN_BYTES_PER_PIXEL
    if tags.main.get(_Tag.PhotometricInterpretation) not in RAW_PHOTOMETRICS:
        return 0
    is_tiled = _Tag.TileOffsets in tags.main
    pair = (_Tag.TileOffsets, _Tag.TileByteCounts) if is_tiled else (_Tag.StripOffsets, _Tag.StripByteCounts)
    return max(map(sum, zip(*map(tags.get_numbers, pair), strict=False)), default=0)


@contextlib.contextmanager
def open_raw(file: BinaryIO) -> Iterator[tuple[Any, RawTags]]:
    """Yield an unpacked `rawpy.RawPy`, and the tags. The caller adds the file's name to a UserError."""
    rawpy = require_extra("rawpy", "a raw file")
    if (file_size := file.seek(0, io.SEEK_END)) > MAX_FILE_BYTES:
        raise UserError(f"it has {file_size / 1e9:.1f} GB, and the limit for a raw file is {MAX_FILE_BYTES / 1e9:g} GB")
    file.seek(0)
    tags = parse_raw_tags(content := file.read())
    if _Tag.DNGVersion in tags.main:
        check_layout(tags)
    is_deflate = _Tag.DNGVersion in tags.main and tags.main.get(_Tag.Compression) == _DEFLATE
    try:
        with rawpy.RawPy() as raw:
            with _filter_libraw_messages():
                raw.open_buffer(io.BytesIO(content))  # given a path, LibRaw may also open a JPEG beside it
                width, height = raw.sizes.raw_width, raw.sizes.raw_height
                check_size(width, height)
                if _compute_min_file_size(content, tags, width * height) > file_size:
                    raise UserError("it is a camera's raw file that is truncated; copy it again")
                if is_deflate and not is_float_dng(tags):
                    raise UserError("LibRaw reads Deflate only with floating-point data; save the DNG uncompressed")
                raw.unpack()
            if is_float_dng(tags):
                load_float_values(content, tags, raw.raw_image)
            yield raw, tags
    except (rawpy.LibRawFileUnsupportedError, rawpy.LibRawNotImplementedError) as error:
        raise UserError(
            f"it is not a camera's raw file that LibRaw {'.'.join(map(str, rawpy.libraw_version))} supports; "
            "check the file, upgrade rawpy, or convert it to a DNG of version 1.4"
        ) from error
    except rawpy.LibRawError as error:
        raise UserError("it is a camera's raw file that is truncated or damaged; copy it again") from error
