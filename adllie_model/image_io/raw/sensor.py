"""The values that a raw file's sensor recorded, with their levels and color calibration."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags

from adllie_model.image_io.decoded_image import add_path_to_errors
from adllie_model.image_io.raw.dng import get_origin, read_black_terms
from adllie_model.image_io.raw.float_dng import FLOAT_BLACK_LEVEL, FLOAT_WHITE_LEVEL, is_float_dng
from adllie_model.image_io.raw.libraw import open_raw
from adllie_model.image_io.raw.tags import RawTags

_Tag = ExifTags.Base
_SRGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_MAX_CONDITION_NUMBER = 1000  # a camera's matrix has under 10


@dataclasses.dataclass(frozen=True, eq=False)
class SensorImage:
    """A channel index is 0 for red, 1 for green, 2 for blue, and 3 for a Bayer pattern's second green."""

    values: np.ndarray  # uint16, in stored order without the masked margins: (H, W), or (H, W, 3) if demosaiced
    pattern: np.ndarray | None  # the (N, N) channel indices that tile `values`; None if demosaiced or monochrome
    black_levels: np.ndarray  # (4,), by channel index
    white_level: float
    white_balance: np.ndarray | None  # (3,): the as-shot gains, with 1 for green
    camera_to_srgb: np.ndarray | None  # (3, 3), from white-balanced values to linear sRGB; each row sums to 1
    tags: RawTags
    origin: tuple[int, int]  # of `values` in a DNG's ActiveArea: LibRaw rounds odd margins up
    black_terms: list[np.ndarray] | None = None  # a DNG's exact black level, of which `black_levels` has the means

    @property
    def black_tiles(self) -> list[np.ndarray]:
        """The tiles whose `sum_tiles` is the black level of each value."""
        return self.black_terms or [self.black_levels[self.channel_indices]]

    @property
    def channel_indices(self) -> np.ndarray:
        """(N, N, C) indices that tile `np.atleast_3d(values)`."""
        if self.pattern is not None:
            return self.pattern[..., None]
        return np.arange(np.atleast_3d(self.values).shape[2])[None, None]


def _average_black_terms(terms: list[np.ndarray], indices: np.ndarray) -> np.ndarray:
    """Return the mean by channel index. LibRaw drops the fractions, which tint the shadows of a dark 10-bit shot."""
    levels, indices = np.broadcast_arrays(
        np.tile(terms[0], (*indices.shape[:2], 1)), np.tile(indices, (*terms[0].shape[:2], 1))
    )
    means = [levels[indices == index].mean() if index in indices else levels.mean() for index in range(4)]
    return np.array(means) + sum(term.mean() for term in terms[1:])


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
    sensor = SensorImage(
        values if values.ndim == 2 else values[..., :3] if is_color else values[..., 0],
        _get_pattern(raw) if is_color and values.ndim == 2 else None,
        np.array(raw.black_level_per_channel, np.float64),
        _get_white_level(raw),
        normalize_gains(raw.camera_whitebalance) if is_color else None,
        _get_camera_to_srgb(raw) if raw.num_colors == 3 else None,
        tags,
        get_origin(tags, raw.sizes.top_margin, raw.sizes.left_margin),
    )
    if is_float_dng(tags):
        black_levels = np.full(4, float(FLOAT_BLACK_LEVEL))
        return dataclasses.replace(sensor, black_levels=black_levels, white_level=FLOAT_WHITE_LEVEL)
    if _Tag.DNGVersion not in tags.main:
        return sensor
    terms = read_black_terms(tags, sensor.origin)
    return dataclasses.replace(
        sensor, black_levels=_average_black_terms(terms, sensor.channel_indices), black_terms=terms
    )


def read_sensor_image(path: Path) -> SensorImage:
    """Raises a UserError that names `path` if rawpy is missing, or the file is damaged, unsupported or too large."""
    with add_path_to_errors(path), path.open("rb") as file, open_raw(file) as (raw, tags):
        sensor = describe_sensor(raw, tags)
        return dataclasses.replace(sensor, values=sensor.values.copy())
