"""Develops sensor values to 16-bit sRGB. Brightness does not depend on the scene, so shots stay comparable.

LibRaw clips noise at the black level before it applies the white balance, which turns dark areas magenta. So it only
demosaics here, on values that are raised by a pedestal, and the other steps are done in float.
"""

import math
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags

from adllie_arch.errors import UserError
from adllie_model.image_io.color import build_profile
from adllie_model.image_io.pixels import (
    RAW_FORMAT,
    DecodedImage,
    apply_orientation,
    from_unit_range,
    iterate_row_slices,
)
from adllie_model.image_io.raw.dng import (
    GainMap,
    apply_gain_map,
    is_float_dng,
    list_rendering_tags,
    parse_opcodes,
    sum_tiles,
)
from adllie_model.image_io.raw.hot_pixels import remove_hot_pixels
from adllie_model.image_io.raw.sensor import SensorImage, describe_sensor, normalize_gains, open_raw
from adllie_model.image_io.raw.tags import RawTags, build_exif, build_xmp
from adllie_model.srgb import apply_soft_gain, encode_srgb

_WINDOW_SIZE = 15  # in samples of one position of the pattern
_ZERO_FRACTION_RANGE = (0.1, 0.9)  # outside it, a window has too few samples on one side of 0
_MAX_NOISE_STD = 0.02  # as a fraction of white; larger estimates come from edges
_MAX_DEPTH = 2  # no expected value is more standard deviations below 0
_THRESHOLD = 0.5  # values below it were stored as 0
_Tag = ExifTags.Base
_MAX_VALUE = 65535
_MAX_PEDESTAL = 0.25  # as a fraction of white
_MIN_SATURATION = 0.75  # a sensor may saturate this far below its declared white level
_MIN_EV, _MAX_EV = 1.0, 10.0  # a camera's tone curve raises the midtones by about 1 EV
_BASELINE_OFFSET_EV = 0.5  # so that an ordinary BaselineExposure, up to 0.5, gives the same result as none
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # EXIF's value for each of LibRaw's `flip`
_LINEAR_OUTPUT = {"output_bps": 16, "gamma": (1, 1), "no_auto_bright": True, "user_flip": 0}
_DPI = (300, 300)  # a sensor has none, and this is the convention of raw converters


def _compute_quantile_and_density(zero_fraction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean's distance above the threshold in standard deviations, and the normal density there."""
    from scipy import special  # slow to import

    quantile = -special.ndtri(zero_fraction)
    return quantile, np.exp(-quantile * quantile / 2) / math.sqrt(2 * math.pi)


def _estimate_noise_std(plane: np.ndarray) -> float:
    """Return the median estimate of the partly clipped windows, or 0 if there is none."""
    row_count, column_count = (side // _WINDOW_SIZE for side in plane.shape)
    windows = plane[: row_count * _WINDOW_SIZE, : column_count * _WINDOW_SIZE]
    windows = windows.reshape(row_count, _WINDOW_SIZE, column_count, _WINDOW_SIZE)
    zero_fraction = (windows == 0).mean((1, 3))
    is_usable = zero_fraction == zero_fraction.clip(*_ZERO_FRACTION_RANGE)
    if not is_usable.any():
        return 0.0
    positive_fraction, mean = 1 - zero_fraction[is_usable], windows.mean((1, 3))[is_usable]
    quantile, density = _compute_quantile_and_density(1 - positive_fraction)
    return float(np.median((mean - _THRESHOLD * positive_fraction) / (density + quantile * positive_fraction)))


def restore_clipped_noise(sensor: SensorImage) -> SensorImage:
    """Rescale the values in place, to make room below black, and return `sensor` with the new levels.

    Nikon's older models clip noise at a black level of 0. That raises the mean of each channel, and the white balance
    then makes dark areas magenta. So each 0 is replaced by its expected value under Gaussian noise, given the fraction
    of zeros around it.
    """
    if sensor.values.ndim != 2 or any(tile.any() for tile in sensor.black_tiles):
        return sensor
    period = len(sensor.channel_indices)
    planes = [sensor.values[row::period, column::period] for row, column in np.ndindex(period, period)]
    stds = [std if (std := _estimate_noise_std(plane)) < _MAX_NOISE_STD * sensor.white_level else 0 for plane in planes]
    pedestal = math.ceil(_MAX_DEPTH * max(stds)) + 1
    scale = np.iinfo(np.uint16).max // (max(int(sensor.values.max()), 1) + pedestal)
    if not (scale and any(stds)):
        return sensor
    from scipy import ndimage

    for plane, std in zip(planes, stds, strict=True):
        is_zero = plane == 0
        zero_fraction = ndimage.uniform_filter(is_zero.astype(np.float32), _WINDOW_SIZE)[is_zero]
        zero_fraction = zero_fraction.clip(_WINDOW_SIZE**-2, _ZERO_FRACTION_RANGE[1])
        quantile, density = _compute_quantile_and_density(zero_fraction)
        plane[:] = (plane + pedestal) * scale
        if std:
            plane[is_zero] = np.rint((_THRESHOLD + std * (quantile - density / zero_fraction) + pedestal) * scale)
    return sensor.replace_levels(pedestal * scale, (sensor.white_level + pedestal) * scale)


def _has_plain_layout(raw: Any, sensor: SensorImage) -> bool:
    """Return False if the values need one of LibRaw's own corrections, or its own color conversion."""
    if is_float_dng(sensor.tags):  # LibRaw's levels do not apply to its values
        return True
    has_known_color = raw.num_colors == 1 or sensor.camera_to_srgb is not None
    is_rotated = sensor.values.shape[:2] != (raw.sizes.height, raw.sizes.width)  # Super CCD
    # Foveon and small raw files, which may be white-balanced already, and Phase One's per-row black levels.
    is_proprietary = sensor.values.ndim == 3 or (sensor.tags.make or "").startswith(("Phase One", "Leaf", "Mamiya"))
    return has_known_color and not is_rotated and (sensor.tags.is_dng or not is_proprietary)


def _balance_values(raw: Any, sensor: SensorImage, gain_maps: list[GainMap]) -> tuple[int, int]:
    """Overwrite the sensor's values with white-balanced ones, and return their black level and their range above it."""
    values, indices, black_levels = np.atleast_3d(sensor.values), sensor.channel_indices, sensor.black_levels
    ranges = sensor.white_level - black_levels
    if ranges[indices].min() <= 0:
        raise UserError(f"its black level is not below its white level, {sensor.white_level:g}; check the file")
    candidates = (sensor.white_balance, normalize_gains(raw.daylight_whitebalance), np.ones(3))
    gains = next(gains for gains in candidates if gains is not None)[[0, 1, 2, 1]]
    gains = gains / gains[indices].min() / ranges
    # All channels are clipped where the first one saturates. Otherwise the others would turn highlights pink.
    saturation = (float(values.max()) - black_levels[indices].max()) / ranges[indices].max()
    saturation = saturation if _MIN_SATURATION < saturation < 1 else 1
    pedestal = float(np.clip(((black_levels - values.min()) * gains)[indices].max(), 0, _MAX_PEDESTAL))
    scale = int(_MAX_VALUE / (1 + pedestal))
    top, left = sensor.origin
    for rows in iterate_row_slices(values):
        strip = values[rows] - sum_tiles(sensor.black_tiles, values.shape, rows)
        strip *= sum_tiles([gains[indices]], values.shape, rows)
        for gain_map in gain_maps:
            apply_gain_map(strip, gain_map, (top + rows.start, left), values.shape)
        strip = np.rint(np.minimum(strip, np.float32(saturation)) * scale + (_MAX_VALUE - scale)).clip(0, _MAX_VALUE)
        values[rows] = strip * (values[rows] > 0)  # Panasonic marks dead pixels with 0, which LibRaw interpolates
    return _MAX_VALUE - scale, scale


def _demosaic_values(raw: Any) -> np.ndarray:
    import rawpy

    return raw.postprocess(
        demosaic_algorithm=rawpy.DemosaicAlgorithm.AHD,
        user_black=0,
        user_cblack=[0] * 4,
        no_auto_scale=True,
        output_color=rawpy.ColorSpace.raw,
        **_LINEAR_OUTPUT,
    )


def _get_crop(sensor: SensorImage, sizes: Any, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the area of the camera's JPEG in demosaiced pixels of `shape`, or everything if the file gives none."""
    origin, size = (sensor.tags.get_numbers(tag)[::-1] for tag in (_Tag.DefaultCropOrigin, _Tag.DefaultCropSize))
    stored_shape = np.array([sizes.height, sizes.width])
    if sensor.tags.is_dng and size.size == 2:  # LibRaw ignores a crop that reaches an edge
        start = (origin if origin.size == 2 else np.zeros(2)) - sensor.origin
        bounds = np.array([start, start + size]).clip(0, stored_shape) * shape[:2] / stored_shape  # DefaultScale
    else:
        start = np.maximum([sizes.crop_top_margin - sizes.top_margin, sizes.crop_left_margin - sizes.left_margin], 0)
        is_resampled = shape[:2] != (sizes.height, sizes.width)
        bounds = np.array([start, start + (0 if is_resampled else np.array([sizes.crop_height, sizes.crop_width]))])
    (top, left), (bottom, right) = np.rint(bounds).astype(int)
    is_valid = top < bottom <= shape[0] and left < right <= shape[1]
    return (slice(top, bottom), slice(left, right)) if is_valid else (slice(0, None), slice(0, None))


def _develop_raw(raw: Any, tags: RawTags) -> tuple[np.ndarray, list[str]]:
    """Return uint16 sRGB, (H, W, 3) or (H, W, 1), and the names of ignored tags. It overwrites `raw`."""
    sensor, sizes = describe_sensor(raw, tags), raw.sizes
    is_plain, size = _has_plain_layout(raw, sensor), sensor.values.shape[:2]
    ignored = list_rendering_tags(tags) + parse_opcodes(tags, 1, None)[1]
    mosaic_maps, ignored_opcodes = parse_opcodes(tags, 2, size if is_plain else None)
    if is_plain:
        remove_hot_pixels(sensor := restore_clipped_noise(sensor))
        black_level, scale = _balance_values(raw, sensor, mosaic_maps)
        pixels, matrix = _demosaic_values(raw), sensor.camera_to_srgb
    else:
        ignored += ["BlackLevelDelta"] if any(term.any() for term in sensor.black_tiles[1:]) else []
        black_level, scale = 0, _MAX_VALUE
        pixels, matrix = raw.postprocess(use_camera_wb=True, **_LINEAR_OUTPUT), None
    color_maps, later_opcodes = parse_opcodes(tags, 3, size if is_plain and pixels.shape[:2] == size else None)
    crop = _get_crop(sensor, sizes, pixels.shape)
    pixels, top, left = pixels[crop], sensor.origin[0] + crop[0].start, sensor.origin[1] + crop[1].start
    baseline_ev = tags.get_numbers(_Tag.BaselineExposure)[:1].sum()
    gain = 2 ** float(np.clip(baseline_ev + _BASELINE_OFFSET_EV, _MIN_EV, _MAX_EV))
    srgb = np.empty(pixels.shape, np.uint16)
    for rows in iterate_row_slices(pixels):
        linear = (pixels[rows] - np.float32(black_level)) / scale
        for gain_map in color_maps:
            apply_gain_map(linear, gain_map, (top + rows.start, left), size)
        linear = np.minimum(linear, 1)  # unequal gains would tint saturated highlights
        linear = linear if matrix is None else linear @ matrix.T.astype(np.float32)
        srgb[rows] = from_unit_range(encode_srgb(apply_soft_gain(linear.clip(0, 1), gain)), srgb.dtype)
    return srgb, ignored + ignored_opcodes + later_opcodes


def read_raw(file: BinaryIO) -> DecodedImage:
    """Return the upright developed image, with the metadata of the shot."""
    with open_raw(file) as (raw, tags):
        flip = raw.sizes.flip  # development resets it
        pixels, ignored = _develop_raw(raw, tags)
        is_color = pixels.shape[2] > 1
        return DecodedImage(
            apply_orientation(pixels, _ORIENTATIONS[flip % len(_ORIENTATIONS)]),
            "RGB" if is_color else "L",
            profile=build_profile() if is_color else None,
            exif=build_exif(raw, tags),
            xmp=build_xmp(tags),
            dpi=_DPI,
            format=RAW_FORMAT,
            ignored=tuple(dict.fromkeys(ignored)),
        )
