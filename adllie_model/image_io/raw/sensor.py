"""Reads the values that a raw file's sensor recorded, with their levels and color calibration, through LibRaw."""

import contextlib
import dataclasses
import io
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags

from adllie_arch.errors import UserError, require_extra
from adllie_model.image_io.pixels import add_path_to_errors, check_size
from adllie_model.image_io.raw.dng import (
    FLOAT_BLACK_LEVEL,
    FLOAT_WHITE_LEVEL,
    check_layout,
    get_origin,
    is_float_dng,
    load_float_values,
    read_black_terms,
)
from adllie_model.image_io.raw.tags import RAW_PHOTOMETRICS, RawTags, parse_raw_tags, parse_tiff_tags

_Tag = ExifTags.Base
MAX_FILE_BYTES = 2 * 10**9  # the largest cameras write 0.8 GB
_RW2_DATA_OFFSET, _RW2_FORMAT = 0x118, 0x2D
_RW2_FIXED_RATE_FORMATS, _RW2_MIN_BYTES_PER_PIXEL = (4, 5, 6, 7), 16 / 14
_DEFLATE = 8
_STDERR_DESCRIPTOR = 2
_LIBRAW_MESSAGE = re.compile(rb"unknown file: (?:Unexpected end of file|data corrupted at \d+)\r?\n")
_stderr_lock = threading.Lock()
# IEC 61966-2-1's rounded values. With `srgb.SRGB_TO_XYZ`, developed images would change by about 0.1% at most.
_SRGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_MAX_CONDITION_NUMBER = 1000  # a camera's matrix has under 10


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
    if tags.is_dng:
        check_layout(tags)
    try:
        with rawpy.RawPy() as raw:
            with _filter_libraw_messages():
                raw.open_buffer(io.BytesIO(content))  # given a path, LibRaw may also open a JPEG beside it
                width, height = raw.sizes.raw_width, raw.sizes.raw_height
                check_size(width, height)
                if _compute_min_file_size(content, tags, width * height) > file_size:
                    raise UserError("it is a camera's raw file that is truncated; copy it again")
                if tags.is_dng and tags.main.get(_Tag.Compression) == _DEFLATE and not is_float_dng(tags):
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


@dataclasses.dataclass(frozen=True, eq=False)
class SensorImage:
    """A channel index is 0 for red, 1 for green, 2 for blue, and 3 for a Bayer pattern's second green."""

    values: np.ndarray  # uint16, in stored order without the masked margins: (H, W), or (H, W, 3) if demosaiced
    pattern: np.ndarray | None  # the (N, N) channel indices that tile `values`; None if demosaiced or monochrome
    black_tiles: list[np.ndarray]  # (rows, columns, planes) each; their `sum_tiles` is the black level of each value
    white_level: float
    white_balance: np.ndarray | None  # (3,): the as-shot gains, with 1 for green
    camera_to_srgb: np.ndarray | None  # (3, 3), from white-balanced values to linear sRGB; each row sums to 1
    tags: RawTags
    origin: tuple[int, int]  # of `values` in a DNG's ActiveArea: LibRaw rounds odd margins up

    @property
    def channel_indices(self) -> np.ndarray:
        """(N, N, C) indices that tile `np.atleast_3d(values)`."""
        if self.pattern is not None:
            return self.pattern[..., None]
        return np.arange(np.atleast_3d(self.values).shape[2])[None, None]

    @property
    def black_levels(self) -> np.ndarray:
        """(4,): the mean by channel index."""
        tile, indices = self.black_tiles[0], self.channel_indices
        levels, indices = np.broadcast_arrays(
            np.tile(tile, (*indices.shape[:2], 1)), np.tile(indices, (*tile.shape[:2], 1))
        )
        means = [levels[indices == index].mean() if index in indices else levels.mean() for index in range(4)]
        return np.array(means) + sum(deltas.mean() for deltas in self.black_tiles[1:])

    def replace_levels(self, black_levels: float | list[float], white_level: float) -> "SensorImage":
        """Return a copy with one black level, or one for each channel index."""
        tile = np.full(4, black_levels, np.float64)[self.channel_indices]
        return dataclasses.replace(self, black_tiles=[tile], white_level=white_level)


def _get_white_level(raw: Any) -> float:
    """Many sensors saturate below the maximum of their bit depth, at a level that the maker note gives."""
    levels = [level for level in raw.camera_white_level_per_channel or () if level > raw.white_level / 2]
    return float(min([raw.white_level, *levels]))


def _get_camera_to_srgb(raw: Any) -> np.ndarray | None:
    """Use the file's matrix, or else the one in LibRaw's table of cameras."""
    if raw.color_matrix[0, 0] > 0 and np.isfinite(raw.color_matrix).all():
        return raw.color_matrix[:, :3].astype(np.float64)
    srgb_to_camera = raw.rgb_xyz_matrix[:3] @ _SRGB_TO_XYZ
    white = srgb_to_camera.sum(1, keepdims=True)
    if not (np.isfinite(white).all() and white.min() > 0 and np.linalg.cond(srgb_to_camera) < _MAX_CONDITION_NUMBER):
        return None
    return np.linalg.inv(srgb_to_camera / white)


def _get_pattern(raw: Any) -> np.ndarray:
    """`raw_pattern` starts in the masked margin, where LibRaw's X-Trans lookup is out of range."""
    top, left, period = raw.sizes.top_margin, raw.sizes.left_margin, range(len(raw.raw_pattern))
    return np.array([[raw.raw_color(top + row, left + column) for column in period] for row in period], np.uint8)


def normalize_gains(gains: list[float]) -> np.ndarray | None:
    """Return LibRaw's white balance as (3,) with 1 for green, or None if it is absent or invalid."""
    return np.array(gains[:3]) / gains[1] if all(0 < gain < np.inf for gain in gains[:3]) else None


def describe_sensor(raw: Any, tags: RawTags) -> SensorImage:
    """The result's `values` is a view, which is valid only while `raw` is open."""
    values, is_color = raw.raw_image_visible, raw.num_colors > 1
    origin = get_origin(tags, raw.sizes.top_margin, raw.sizes.left_margin)
    sensor = SensorImage(
        values if values.ndim == 2 else values[..., :3] if is_color else values[..., 0],
        _get_pattern(raw) if is_color and values.ndim == 2 else None,
        read_black_terms(tags, origin),  # LibRaw drops the fractions, which tint the shadows of a dark 10-bit shot
        _get_white_level(raw),
        normalize_gains(raw.camera_whitebalance) if is_color else None,
        _get_camera_to_srgb(raw) if raw.num_colors == 3 else None,
        tags,
        origin,
    )
    if is_float_dng(tags):
        return sensor.replace_levels(FLOAT_BLACK_LEVEL, FLOAT_WHITE_LEVEL)
    return sensor if tags.is_dng else sensor.replace_levels(raw.black_level_per_channel, sensor.white_level)


def read_sensor_image(path: Path) -> SensorImage:
    """Raises a UserError that names `path` if rawpy is missing, or the file is damaged, unsupported or too large."""
    with add_path_to_errors(path), path.open("rb") as file, open_raw(file) as (raw, tags):
        sensor = describe_sensor(raw, tags)
        return dataclasses.replace(sensor, values=sensor.values.copy())
