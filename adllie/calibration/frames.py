"""Decodes a file to blocks of one colour each, in which the noise is white and has the variance of Eq. 2."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from adllie_arch.errors import UserError
from adllie_model.image_io.pixels import DecodedImage, crop_center, get_max_value, to_unit_range
from adllie_model.image_io.raw.dng import sum_tiles
from adllie_model.image_io.raw.sensor import SensorImage
from adllie_model.pds import PDS
from adllie_model.pds.cameras import srgb_to_camera
from adllie_model.pds.pipeline import GAMMA
from adllie_model.srgb import SRGB_TO_XYZ

BLOCK_SIZE = 8
_MAX_BLOCK_COUNT = 2**17  # of a frame: 8 megapixels, which is ample, and bounds the time and the memory
_MIN_BLOCK_COUNT = 64
_CROP_SIZE = 512
_SATURATION_LEVEL = 0.92  # many sensors saturate below their nominal white level
# A developed image's noise is correlated between neighbours. An odd spacing also visits every Bayer position.
_DEVELOPED_SPACING = 3
_DEMOSAIC_VARIANCES = np.array([9, 10, 9]) / 16  # the mean variance of bilinearly interpolated unit noise, by colour


@dataclass(frozen=True, eq=False)
class Frame:
    """Levels are relative to the sensor's range: 0 is black, and 1 is white."""

    blocks: np.ndarray  # (N, 64)
    levels: np.ndarray  # (N,)
    is_unclipped: np.ndarray  # (N,)
    floor_fractions: np.ndarray  # (N,): of each block's pixels, those at the lower end of `level_range`
    level_range: tuple[float, float]  # the levels at which the noise is clipped
    clipped_fraction: float  # of the image: saturated, or so far below black that no noise remains
    crop: np.ndarray  # the centre, in which a shift is measured; a single colour plane would miss odd shifts
    size: tuple[int, ...]
    is_developed: bool = False


def _split_blocks(values: np.ndarray, spacing: int) -> np.ndarray:
    """Return (N, spacing, spacing, C, 64) for (H, W, C). A block has every `spacing`th pixel of a square."""
    span = BLOCK_SIZE * spacing
    row_count, column_count, channel_count = len(values) // span, values.shape[1] // span, values.shape[2]
    if (block_count := row_count * column_count * spacing**2) < _MIN_BLOCK_COUNT:
        raise UserError(f"has only {values.shape[1]} x {len(values)} pixels: use a larger image")
    grid = values[: row_count * span, : column_count * span].reshape(
        row_count, BLOCK_SIZE, spacing, column_count, BLOCK_SIZE, spacing, channel_count
    )
    rows = grid[:: math.ceil(block_count / _MAX_BLOCK_COUNT)]
    return rows.transpose(0, 3, 2, 5, 6, 1, 4).reshape(-1, spacing, spacing, channel_count, BLOCK_SIZE**2)


def _crop_plane(plane: np.ndarray) -> np.ndarray:
    return crop_center(plane, _CROP_SIZE, _CROP_SIZE).astype(np.float32)


def _build_sensor_frame(values: np.ndarray, black_levels: np.ndarray, white_level: float) -> Frame:
    """`values` is (H, W, C). `black_levels` is (N, N), and tiles it as the colour filter does."""
    spacing, black = len(black_levels), black_levels.astype(np.float32)[:, :, None, None]
    if white_level <= black.max():
        raise UserError(f"has a white level of {white_level:g}, which is not above its black level: check the file")
    blocks = ((_split_blocks(values, spacing) - black) / (np.float32(white_level) - black)).reshape(-1, BLOCK_SIZE**2)
    maxima = blocks.max(1)
    minimum, maximum = float(blocks.min()), float(maxima.max())
    is_saturated_early = maximum > 0.2 and (blocks == maximum).mean() > 0.002
    ceiling = _SATURATION_LEVEL * (min(maximum, 1) if is_saturated_early else 1)
    is_black = maxima == minimum
    return Frame(
        blocks,
        blocks.mean(1),
        (maxima < ceiling) & ~is_black,
        (blocks == minimum).mean(1),
        (minimum, ceiling),
        float((blocks >= ceiling).mean() + is_black.mean()),
        _crop_plane(values[..., 0]),
        values.shape,
    )


def build_raw_frame(sensor: SensorImage) -> Frame:
    if sensor.values.ndim == 3:
        raise UserError("is already demosaiced, which changes its noise: use the camera's full-size raw mode")
    pattern = np.zeros((1, 1), int) if sensor.pattern is None else sensor.pattern
    values, black_levels = sensor.values[..., None], sensor.black_levels[pattern]
    if len(sensor.black_tiles) > 1:  # the black level varies by row or by column
        values = values - sum_tiles([*sensor.black_tiles, -black_levels[..., None]], values.shape, slice(None))
    return _build_sensor_frame(values, black_levels, sensor.white_level)


def build_linear_frame(image: DecodedImage, black_level: int, white_level: int) -> Frame:
    """`image` is a Bayer mosaic, a monochrome image, or colour planes. The levels are in the file's own units."""
    pixels = image.color
    if image.stored_max_value and white_level <= image.stored_max_value:  # a higher one refers to the rescaled pixels
        pixels = np.rint(pixels * np.float32(image.stored_max_value / get_max_value(pixels.dtype)))
    if (maximum := pixels.max()) > white_level:
        raise UserError(f"has values up to {maximum:g}, above the white level {white_level}: correct --linear")
    return _build_sensor_frame(pixels, np.full((2, 2), black_level), white_level)


@functools.cache
def _compute_luminance_weights() -> tuple[np.ndarray, float]:
    """Return weights w and a gain g, so that PDS gives the luminance of linear sRGB c the variance g (k w c + sigma^2).

    They are means over PDS's cameras, at its central white balance: a developed image records neither.
    """
    gains = np.array([np.mean(PDS.red_gain), 1, np.mean(PDS.blue_gain)])
    srgb_to_raw = [srgb_to_camera(camera) / gains[:, None] for camera in PDS.cameras]
    variances = [(SRGB_TO_XYZ[1] @ np.linalg.inv(matrix)) ** 2 * _DEMOSAIC_VARIANCES for matrix in srgb_to_raw]
    total = np.sum(variances)
    weights = sum(row @ matrix for row, matrix in zip(variances, srgb_to_raw, strict=True)) / total
    return weights, float(total / len(variances))


def build_developed_frame(srgb: np.ndarray) -> Frame:
    """Measure luminance, whose noise a camera's processing and JPEG change least, in the units of PDS."""
    colors = to_unit_range(_split_blocks(srgb, _DEVELOPED_SPACING).reshape(-1, 3, BLOCK_SIZE**2))
    brightest = colors.max(1)
    is_saturated, is_black = brightest > 0.99, brightest.max(1) == 0
    is_unclipped = ~is_saturated.any(1) & ((colors == 0).mean((1, 2)) < 0.05)
    level_weights, gain = _compute_luminance_weights()
    colors **= GAMMA
    return Frame(
        np.einsum("c,nci->ni", (SRGB_TO_XYZ[1] / gain**0.5).astype(np.float32), colors),
        colors.mean(2) @ level_weights,
        is_unclipped,
        np.zeros(len(colors)),
        (0, 1),
        float(is_saturated.mean() + is_black.mean()),
        _crop_plane(srgb[..., 1]),
        srgb.shape,
        is_developed=True,
    )
