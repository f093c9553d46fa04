"""Measures the noise variance at each range of levels, in one frame or in the difference of two.

In the difference of two frames of a still scene, texture and hot pixels cancel.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.fft import dctn
from scipy.special import ndtr, ndtri

from adllie.calibration.frames import BLOCK_SIZE, Frame

MAD_TO_STD = 1.4826
MIN_BLOCK_COUNT = 4  # of a point
OUTLIER_RATIO = 2.5  # of a block's variance to its bin's; noise alone exceeds it in fewer than 1 in 10,000 blocks
_LINEAR_SCALE, _BINS_PER_E_FOLD = 2.5e-4, 4
_MIN_FLOOR_DISTANCE, _MIN_CEILING_DISTANCE = 0.5, 3.5  # in standard deviations
_FREQUENCIES = np.add.outer(np.arange(BLOCK_SIZE), np.arange(BLOCK_SIZE)).ravel()
_BANDS = ((_FREQUENCIES > 1) & (_FREQUENCIES < 5), (_FREQUENCIES >= 5) & (_FREQUENCIES < 8), _FREQUENCIES >= 8)
_FLAT_FRACTIONS = (0.5, 0.15, 0.03)
_MAX_TEXTURE_RATIO = 1.05  # of the middle band's power to the high band's, which is 1 for white noise
_MAX_BLOCK_COUNT = 2**13  # bounds the time
_MIN_PIXEL_COUNT = 128  # of a point
_DARKEST_BIN_WIDTH = 2  # in standard deviations; a narrower bin would select its pixels by their noise
_MIN_SCENE_CONTRAST = 5  # the standard deviation of the levels over that of the noise
_MAX_SQUARED_DEVIATION = 9  # over its bin's 90th percentile: 4.9 standard deviations of normal noise
_DEGREES_OF_FREEDOM = BLOCK_SIZE**2 - 4  # each block's offset, gain and shift are fitted
_MAX_FLICKER = 0.15  # of the difference of two levels to their sum; it biases a variance by at most its square
_MAX_PIXEL_FRACTION = 0.3  # of a block's squared difference; more in one pixel is a blinking pixel or a cosmic ray
_MAX_CHANGED_FRACTION = 0.1
# Limits of a subpixel shift's effect on the flat blocks, from two estimates. In simulation, each adds 5-7% to k.
_MAX_SHIFT_EFFECTS = (0.008, 0.08)
_DEVELOPED_OUTLIER_RATIO = 8  # noise reduction and JPEG leave much more noise in some blocks than in others
_MIN_PEAK_HEIGHT = 8  # in standard deviations of the phase correlation of unrelated noise
_PEAK_RADIUS = 8
_MIN_SCENE_CORRELATION = 0.7
_EPSILON = 1e-30

Shift = tuple[int, int]  # rows and columns, modulo the size


class NoisePoints(NamedTuple):
    """Arrays of equal length."""

    levels: np.ndarray
    variances: np.ndarray
    floor_fractions: np.ndarray  # of the pixels, those clipped at black
    degrees_of_freedom: np.ndarray


def concatenate_points(parts: Sequence[NoisePoints]) -> NoisePoints:
    return NoisePoints(*np.concatenate([np.empty((len(NoisePoints._fields), 0)), *parts], 1))


def compute_bin_indices(levels: np.ndarray) -> np.ndarray:
    """Bins are logarithmic, except around black, where a level may be negative."""
    return np.rint(_BINS_PER_E_FOLD * np.arcsinh(levels / _LINEAR_SCALE)).astype(int)


def iterate_bins(levels: np.ndarray, texture: np.ndarray, is_valid: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of each bin's valid blocks, from the least `texture`."""
    indices = np.flatnonzero(is_valid)
    bin_indices = compute_bin_indices(levels[indices])
    order = np.lexsort((texture[indices], bin_indices))
    groups = np.split(indices[order], np.flatnonzero(np.diff(bin_indices[order])) + 1)
    return (group for group in groups if len(group) >= MIN_BLOCK_COUNT)


def select_inliers(indices: np.ndarray, variances: np.ndarray) -> np.ndarray:
    return indices[variances[indices] <= OUTLIER_RATIO * np.median(variances[indices])]


def correct_clipping(bins: Sequence[Sequence[float]], level_range: tuple[float, float]) -> NoisePoints:
    """Return the points that `bins`, one row of `NoisePoints` each, would give without clipping, where that is known.

    Many cameras clip the noise at black. A normal variable's distance from that floor determines the error of its mean
    and its variance, and follows from their ratio (Foi et al., 2008) or from the fraction that is clipped. Skewed shot
    noise lowers the first estimate, and coarse quantization the second, so the larger is used.
    """
    rows = [row for row in bins if row[1] > 0]
    levels, variances, floor_fractions, degrees_of_freedom = np.reshape(rows, (-1, len(NoisePoints._fields))).T
    grid = np.linspace(0, 6, 200)  # distances, in standard deviations
    density, probability = np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), ndtr(grid)
    clipped_means = grid * probability + density
    clipped_variances = (grid**2 + 1) * probability + grid * density - clipped_means**2

    floor, ceiling = level_range
    ratios = (levels - floor) / np.sqrt(variances)
    distances = np.maximum(np.interp(ratios, clipped_means / np.sqrt(clipped_variances), grid), -ndtri(floor_fractions))
    variances = variances / np.interp(distances, grid, clipped_variances)
    levels = levels - np.sqrt(variances) * np.interp(distances, grid, clipped_means - grid)
    is_known = (distances >= _MIN_FLOOR_DISTANCE) & (levels + _MIN_CEILING_DISTANCE * np.sqrt(variances) < ceiling)
    return NoisePoints(*(values[is_known] for values in (levels, variances, floor_fractions, degrees_of_freedom)))


def measure_single_frame(frame: Frame) -> NoisePoints:
    """Measure the highest DCT frequencies of the blocks that are flattest in the lowest.

    The DCT coefficients of white noise are independent, so selecting blocks by one band does not bias another.
    A level at which even the flattest blocks have texture gets no point.
    """
    coefficients = dctn(frame.blocks.reshape(-1, BLOCK_SIZE, BLOCK_SIZE), axes=(1, 2), norm="ortho")
    power = np.square(coefficients).reshape(frame.blocks.shape)
    low, middle, high = (power[:, band].mean(1) for band in _BANDS)
    bins = []
    for indices in iterate_bins(frame.levels, low, frame.is_unclipped):
        for fraction in _FLAT_FRACTIONS:
            flat = select_inliers(indices[: max(round(fraction * len(indices)), MIN_BLOCK_COUNT)], high)
            degrees_of_freedom = len(flat) * int(_BANDS[2].sum())
            tolerance = 3 / degrees_of_freedom**0.5  # 1.4 standard errors of the ratio
            if middle[flat].mean() <= (_MAX_TEXTURE_RATIO + tolerance) * high[flat].mean():
                level, variance, floor_fraction = (x[flat].mean() for x in (frame.levels, high, frame.floor_fractions))
                bins.append((level, variance, floor_fraction, degrees_of_freedom))
                break
    return correct_clipping(bins, frame.level_range)


def _measure_pixel_pairs(
    first: Frame, second: Frame, is_static: np.ndarray, level_range: tuple[float, float]
) -> NoisePoints:
    """Measure the `is_static` blocks pixel by pixel, binned by their mean, for scenes in which no whole block is dark.

    It corrects neither local flicker nor a subpixel shift, so it is used only if the blocks do not determine the fit.
    """
    block_indices = np.flatnonzero(is_static)
    block_indices = block_indices[:: len(block_indices) // _MAX_BLOCK_COUNT + 1]
    values = np.stack([frame.blocks[block_indices].ravel() for frame in (first, second)])
    levels, differences = values.mean(0), (values[0] - values[1]) * 0.5**0.5
    if len(levels) < _MIN_PIXEL_COUNT or levels.std() <= _MIN_SCENE_CONTRAST * differences.std():
        return correct_clipping([], level_range)
    differences -= levels * (differences @ levels / (levels @ levels))  # global flicker
    floor_fractions = (values <= level_range[0]).mean(0)

    darkest_indices = np.argsort(levels)[: 2 * _MIN_PIXEL_COUNT]
    darkest_limit = max(levels[darkest_indices].mean(), 0) + _DARKEST_BIN_WIDTH * differences[darkest_indices].std()
    bins = []
    for indices in iterate_bins(levels.clip(darkest_limit), levels, levels < level_range[1]):
        squares = np.square(differences[indices] - np.median(differences[indices]))
        is_inlier = squares <= _MAX_SQUARED_DEVIATION * np.percentile(squares, 90)
        if (pixel_count := int(is_inlier.sum())) >= _MIN_PIXEL_COUNT:
            level, floor_fraction = levels[indices].mean(), floor_fractions[indices].mean()
            bins.append((level, squares[is_inlier].mean(), floor_fraction, pixel_count))
    return correct_clipping(bins, level_range)


class PairResult(NamedTuple):
    """No field is set for frames of different scenes or exposures."""

    points: NoisePoints | None = None
    pixel_points: NoisePoints | None = None  # None for developed images, whose noise is not independent by pixel
    has_moved: bool = False


def _dot_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ni,ni->n", first, second)


def _find_shift(first: np.ndarray, second: np.ndarray) -> Shift | None:
    """Return the peak of the phase correlation, unless it is at zero. Shifted fine texture would pass for noise."""
    window = np.outer(*map(np.hanning, first.shape))
    spectra = [np.fft.rfft2((crop - crop.mean()) * window) for crop in (first, second)]
    cross_power = spectra[0] * spectra[1].conj()
    correlation = np.fft.irfft2(cross_power / (np.abs(cross_power) + _EPSILON), first.shape) * first.size**0.5
    shift = divmod(int(correlation.argmax()), first.shape[1])
    # Noise that is concentrated in a bright region has larger chance peaks.
    neighbours = np.roll(correlation, np.subtract(_PEAK_RADIUS, shift), (0, 1))[: 2 * _PEAK_RADIUS, : 2 * _PEAK_RADIUS]
    local_std = max(MAD_TO_STD * np.median(np.abs(neighbours)), 1)
    return shift if correlation.max() > max(_MIN_PEAK_HEIGHT * local_std, 1.5 * correlation[0, 0]) else None


def _estimate_squared_shift(first: np.ndarray, second: np.ndarray) -> float:
    """Return the square of a subpixel shift, from gradients at full resolution, which see the finest texture too."""
    gradients = np.stack([gradient[1:-1, 1:-1].ravel() for gradient in np.gradient((first + second) / 2)], 1)
    return float(np.square(np.linalg.lstsq(gradients, (first - second)[1:-1, 1:-1].ravel(), rcond=None)[0]).sum())


def _center_blocks(blocks: np.ndarray) -> np.ndarray:
    return blocks - blocks.mean(1, keepdims=True)


def _remove_projection(blocks: np.ndarray, directions: np.ndarray) -> None:
    blocks -= directions * (_dot_rows(blocks, directions) / (_dot_rows(directions, directions) + _EPSILON))[:, None]


def _remove_subpixel_shift(difference: np.ndarray, scene: np.ndarray) -> np.ndarray:
    """Work in place, and return the power that is removed from each block, less that expected by chance."""
    initial_power, directions = _dot_rows(difference, difference), [scene]
    for gradient in np.gradient(scene.reshape(-1, BLOCK_SIZE, BLOCK_SIZE), axis=(1, 2)):
        direction = _center_blocks(gradient.reshape(scene.shape))
        for previous_direction in directions:
            _remove_projection(direction, previous_direction)
        _remove_projection(difference, direction)
        directions.append(direction)
    return initial_power * _DEGREES_OF_FREEDOM / (_DEGREES_OF_FREEDOM + 2) - _dot_rows(difference, difference)


def _are_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    covariance = np.cov([np.sqrt(levels.clip(0)).ravel() for levels in (first, second)])
    return bool(covariance[0, 1] > _MIN_SCENE_CORRELATION * np.sqrt(covariance[0, 0] * covariance[1, 1]))


def _is_same_scene(first: Frame, second: Frame, shift: Shift | None) -> bool:
    """Return False for the same scene at another exposure, too."""
    first_mean, second_mean = first.levels.mean(), second.levels.mean()
    if abs(first_mean - second_mean) > _MAX_FLICKER * abs(first_mean + second_mean):
        return False
    if shift and _are_correlated(first.crop, np.roll(second.crop, shift, (0, 1))):
        return True
    return _are_correlated(first.levels, second.levels)


def measure_frame_pair(first: Frame, second: Frame) -> PairResult:
    """The sum and the difference of two frames have independent noise, so the sum may select and correct blocks."""
    if first.size != second.size or first.blocks.shape != second.blocks.shape:
        return PairResult()
    scene = _center_blocks(first.blocks + second.blocks)
    difference = _center_blocks(first.blocks - second.blocks) * np.float32(0.5**0.5)
    has_impulse = np.square(difference).max(1) > _MAX_PIXEL_FRACTION * _dot_rows(difference, difference)
    is_valid = first.is_unclipped & second.is_unclipped & ~has_impulse
    _remove_projection(difference, scene)  # flicker, which a rolling shutter makes local
    shift_powers, scene_powers = _remove_subpixel_shift(difference, scene), _dot_rows(scene, scene) / 2
    variances, levels = _dot_rows(difference, difference) / _DEGREES_OF_FREEDOM, (first.levels + second.levels) / 2
    floor_fractions = (first.floor_fractions + second.floor_fractions) / 2

    # A block's standard deviation is 5.7 standard errors of the difference of its two levels.
    is_changed = np.abs(first.levels - second.levels) > 2 * _MAX_FLICKER * np.abs(levels) + np.sqrt(variances)
    outlier_ratio, bins = _DEVELOPED_OUTLIER_RATIO if first.is_developed else OUTLIER_RATIO, []
    fine_texture = np.diff(np.diff(scene.reshape(-1, BLOCK_SIZE, BLOCK_SIZE), axis=1), axis=2)
    textures = np.stack([scene_powers / (BLOCK_SIZE**2 - 1), np.square(fine_texture).mean((1, 2)) / 8], 1)
    texture_ratios = []  # of all texture and of the finest, to the noise, in each bin's flat blocks
    for indices in iterate_bins(levels, scene_powers, is_valid & ~is_changed):
        flat = select_inliers(indices[: max(len(indices) // 2, MIN_BLOCK_COUNT)], variances)
        level, variance, floor_fraction = (values[flat].mean() for values in (levels, variances, floor_fractions))
        bins.append((level, variance, floor_fraction, len(flat) * _DEGREES_OF_FREEDOM))
        texture_ratios.append(textures[flat].mean(0) / (variance + _EPSILON) - 1)
        is_changed[indices] = variances[indices] > outlier_ratio * variance

    # A shift leaves a fraction of the texture in the difference. The blocks' edges show it for any motion, but not
    # for texture that is aliased in a colour plane. The brighter bins determine k.
    edge_fraction = shift_powers[is_valid].sum() / (scene_powers[is_valid].sum() + _EPSILON)
    fractions = np.array([edge_fraction, _estimate_squared_shift(first.crop, second.crop)])
    shift = _find_shift(first.crop, second.crop)
    if (
        shift
        or is_changed[is_valid].sum() > _MAX_CHANGED_FRACTION * is_valid.sum()
        or (fractions * np.median(texture_ratios[len(bins) // 2 :] or [0], 0) > _MAX_SHIFT_EFFECTS).any()
    ):
        return PairResult(has_moved=_is_same_scene(first, second, shift))
    floors, ceilings = zip(first.level_range, second.level_range, strict=True)
    level_range = min(floors), min(ceilings)
    pixel_points = None if first.is_developed else _measure_pixel_pairs(first, second, ~is_changed, level_range)
    return PairResult(correct_clipping(bins, level_range), pixel_points)
