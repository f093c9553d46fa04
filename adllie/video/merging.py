"""Temporal denoising: a motion-compensated recursive average of the enhanced frames.

It follows the network and the tone mapping: on compressed footage, an average ahead of the network gains less. The
analysis and the flow run in parallel over frames. Only `_RecursiveAverage` is sequential, and OpenCV splits its most
expensive steps, the warp and the blend, among the cores.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np

from adllie.video.smoothing import LEVEL, Frame
from adllie_model.inference.threads import PoolSize, prefetch_items

# The constants were chosen on the tuning clips of benchmarks/video_quality.py.
_CELL_SIZE = 4  # in pixels; noise and weights have one value for each cell
_MIN_FLOW_SIDE, _MAX_FLOW_SIDE = 32, 320  # DIS needs several patches on each side
_STATIC_ERROR_RATIOS = (1.1, 1.35)  # error without flow over error with it: from no flow to all of it
_MIN_WEIGHT = 0.1  # of a new frame
_FINE_WEIGHT, _COARSE_WEIGHT = 1.5, 2.0  # of squared differences between pixels and between regions; cells have 1
_MISMATCH_THRESHOLD, _MISMATCH_GAIN = 0.5, 0.3  # on their sum, relative to the noise variance
_EDGE_GAIN = 1.5  # on the squared difference of one pixel, relative to the noise variance
_MIN_VARIANCE = 1  # in squared 16-bit steps; less is a synthetic area, such as a black bar


class _Analysis(NamedTuple):
    frame: Frame
    pixels: np.ndarray  # enhanced, as float32
    cells: np.ndarray  # the mean colours of `pixels`
    noise_variance: np.ndarray  # that each cell would have without the network
    luma: np.ndarray  # at the size of the flow, in 8-bit levels


def _blur_image(image: np.ndarray, deviation: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), deviation)


def _resize_image(image: np.ndarray, shape: Any) -> np.ndarray:
    interpolation = cv2.INTER_AREA if shape[0] < len(image) else cv2.INTER_LINEAR
    return cv2.resize(image, (int(shape[1]), int(shape[0])), interpolation=interpolation)


def _sum_channels(image: np.ndarray) -> np.ndarray:
    return cv2.transform(image, np.ones((1, 3)))


def _compute_luma(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _convert_flow(flow: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the (x, y) source coordinates of each pixel in an image of `shape`."""
    coordinates = _resize_image(cv2.transform(flow, np.diag([shape[1] / flow.shape[1], shape[0] / len(flow)])), shape)
    coordinates[..., 0] += np.arange(shape[1], dtype=np.float32)
    coordinates[..., 1] += np.arange(shape[0], dtype=np.float32)[:, None]
    return coordinates


def _warp_image(image: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Repeated bilinear warps would blur the average."""
    return cv2.remap(image, coordinates, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def _estimate_noise_variance(noisy_cells: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Measure what the network removed, at the input's exposure, and amplify it by the local gain.

    This needs no noise model, so it holds for any weights and any codec. It is near 0 for clean footage.
    """
    noisy_mean, mean = _blur_image(noisy_cells, 2), _blur_image(cells, 2)
    gain = (_sum_channels(mean) + LEVEL) / (_sum_channels(noisy_mean) + LEVEL)
    removed = noisy_cells - noisy_mean - (cells - mean) / gain[..., None]
    variances = _blur_image(_sum_channels(removed**2), 2)[::2, ::2]
    variances = variances[variances > _MIN_VARIANCE]
    return (np.median(variances) if variances.size else 0) * gain**2 + _MIN_VARIANCE


def _analyze_frame(result: tuple[Frame, np.ndarray]) -> _Analysis:
    frame, pixels = result[0], result[1].astype(np.float32)
    shape = np.ceil(np.divide(pixels.shape[:2], _CELL_SIZE))
    cells = _resize_image(pixels, shape)
    noise_variance = _estimate_noise_variance(_resize_image(frame.pixels, shape).astype(np.float32), cells)
    flow_shape = np.maximum(np.rint(shape * min(_MAX_FLOW_SIDE / shape.max(), _CELL_SIZE / 2)), _MIN_FLOW_SIDE)
    return _Analysis(frame, pixels, cells, noise_variance, _resize_image(_compute_luma(pixels), flow_shape) / LEVEL)


def _estimate_flow(previous: np.ndarray, luma: np.ndarray) -> np.ndarray:
    """Return the displacement from `luma` to `previous`. It is 0 where it explains little, or noise would shake it."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(0)
    flow = estimator.calc(cv2.convertScaleAbs(luma), cv2.convertScaleAbs(previous), None)  # type: ignore[call-overload]
    warped = _warp_image(previous, _convert_flow(flow, luma.shape))
    static_error, error = (_blur_image((luma - image) ** 2, 4) for image in (previous, warped))
    return flow * np.interp(static_error / (error + 1e-6), _STATIC_ERROR_RATIOS, (0, 1)).astype(np.float32)[..., None]


def _measure_mismatch(difference: np.ndarray, pixel_energy: np.ndarray) -> np.ndarray:
    """Add two scales to the cells' `difference`: pixels reveal misaligned texture, and regions a faint subject."""
    energy = _sum_channels(difference**2 + _COARSE_WEIGHT * _blur_image(difference, 2) ** 2)
    return _blur_image(energy + _FINE_WEIGHT * _resize_image(pixel_energy, energy.shape), 1.2)


class _RecursiveAverage:
    """A Kalman filter for each cell. `variance` is that of the average, relative to one frame's."""

    def __init__(self) -> None:
        self.pixels: np.ndarray = np.zeros(0)
        self.variance: np.ndarray = np.zeros(0)

    def merge_frame(self, entry: tuple[_Analysis, list[np.ndarray]]) -> tuple[Frame, np.ndarray]:
        current, coordinates = entry
        if not coordinates:
            self.pixels, self.variance = current.pixels, np.ones_like(current.noise_variance)
            return current.frame, self.pixels
        warped = _warp_image(self.pixels, coordinates[0])
        cells = _resize_image(warped, current.cells.shape)
        # Without this, the average would lag behind a fade or a change of exposure.
        gain = np.median((_sum_channels(current.cells)[::2, ::2] + LEVEL) / (_sum_channels(cells)[::2, ::2] + LEVEL))
        warped *= gain
        pixel_energy = (_compute_luma(current.pixels) - _compute_luma(warped)) ** 2
        mismatch = _measure_mismatch(current.cells - gain * cells, pixel_energy) / current.noise_variance
        variance = cv2.remap(self.variance, coordinates[1], None, cv2.INTER_LINEAR, borderValue=1)
        variance += _MISMATCH_GAIN * np.maximum(mismatch - _MISMATCH_THRESHOLD, 0) ** 2
        self.variance = np.maximum(variance / (1 + variance), _MIN_WEIGHT)
        weights = _resize_image(self.variance, warped.shape)
        # A moving edge is too thin to change a cell. `blendLinear` divides by the sum of the weights.
        pixel_energy *= _resize_image(_EDGE_GAIN / current.noise_variance, warped.shape)
        self.pixels = cv2.blendLinear(current.pixels, warped, weights + pixel_energy, 1 - weights, warped)
        return current.frame, self.pixels


def _align_pair(pair: tuple[Any, Any]) -> tuple[_Analysis, list[np.ndarray]]:
    """Return the second analysis, and its pixels' and cells' coordinates in the first. A cut has none."""
    previous, current = pair
    if previous is None or current.frame.weight == 1:
        return current, []
    flow = _estimate_flow(previous.luma, current.luma)
    return current, [_convert_flow(flow, image.shape) for image in (current.pixels, current.cells)]


@contextlib.contextmanager
def merge_frames(
    results: Iterable[tuple[Frame, np.ndarray]], pool: PoolSize
) -> Iterator[Iterator[tuple[Frame, np.ndarray]]]:
    """Provide each input frame with the average at its (H, W, 3) uint16 result, as unclamped float32 on that scale."""
    with (
        prefetch_items(_analyze_frame, results, pool) as analyses,
        prefetch_items(_align_pair, itertools.pairwise(itertools.chain([None], analyses)), pool) as aligned,
        prefetch_items(_RecursiveAverage().merge_frame, aligned, pool._replace(thread_count=1)) as merged,
    ):
        yield merged
