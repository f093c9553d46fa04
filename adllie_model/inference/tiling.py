"""Runs a local network in overlapping tiles, on an image that exceeds the memory budget.

The overlap covers the network's measured receptive field. All tiles receive the same values for the `whole_frame`
statistics: these come from a pass over a subsampled copy, and additive ones are then accumulated over all tiles.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone
from adllie_arch.frame import Statistics, record_statistics
from adllie_model.image_io.color import get_intermediate_dtype
from adllie_model.image_io.pixels import from_unit_range, to_unit_range

Forward = Callable[[np.ndarray], Tensor]  # from (H, W, 3) pixels to a (1, 3, H, W) result on the network's device
ProgressCallback = Callable[[float], object]  # receives each finished fraction of an image
Grid = tuple[list[slice], list[slice]]  # rows and columns

ALIGNMENT = 64  # of tile origins: a multiple of the usual strides, as a third-party network may not declare its own
MIN_TILE_PIXELS = 320**2  # smaller tiles would be mostly overlap
_FADE_WIDTH = 16  # of the cross-fade in the middle of an overlap
_SAMPLE_PIXELS = 128**2  # of the subsampled copy on which two sets of statistics are compared
_STATISTICS_TOLERANCE = 0.01  # RMS difference between their results: 40 dB
MAX_RADIUS = 320  # pixels; a dependence beyond it is global context
_PIXEL_RANGES = ((0, 32), (128, 255))  # dark and bright
# Both tolerances are relative to the mean output, which tone mapping may amplify.
_GLOBAL_TOLERANCE = 1e-6  # inputs of one shape run the same kernels, so a local network's difference is 0
_BORDER_TOLERANCE = 4e-3  # RMS: half of an 8-bit level at mid-grey


class GlobalContextError(Exception):
    """Tiles would not reproduce the untiled result."""


class TileLayout(NamedTuple):
    alignment: int  # of tile origins
    overlap: int


def _run_strip(
    forward: Forward, strip: np.ndarray, is_vertical: bool, overrides: Sequence[Tensor] = ()
) -> tuple[Tensor, Statistics]:
    """Run an (H, W, 3) strip, transposed if `is_vertical`. The result's last axis is the strip's W."""
    with record_statistics(overrides) as statistics:
        output = forward(strip.swapaxes(0, 1) if is_vertical else strip)[0]
    return (output.mT if is_vertical else output), statistics


def _measure_strip_radius(
    forward: Forward, strip: np.ndarray, perturbed: np.ndarray, tile: slice, is_vertical: bool
) -> int | None:
    """`perturbed` equals `strip` within the columns `tile`."""
    baseline, statistics = _run_strip(forward, strip, is_vertical)
    expected = _run_strip(forward, perturbed, is_vertical, statistics)[0][..., tile]
    mean_output = expected.abs().mean()
    if (expected - baseline[..., tile])[..., MAX_RADIUS:-MAX_RADIUS].abs().max() > _GLOBAL_TOLERANCE * mean_output:
        return None
    # Besides the border error, this detects a dependence on the position or on the input's size.
    actual = _run_strip(forward, strip[:, tile], is_vertical, statistics)[0]
    is_inexact = ((actual - expected).square().mean((0, 1)).sqrt() > _BORDER_TOLERANCE * mean_output).cpu()
    positions = torch.arange(len(is_inexact))
    radius = int((torch.minimum(positions + 1, len(positions) - positions) * is_inexact).max())
    return radius if radius <= MAX_RADIUS else None


def measure_tile_layout(forward: Forward, network: Backbone) -> TileLayout | None:
    """Measure the width of a tile's border that differs from the untiled result. Return None for global context.

    The probe is a strip of noise, along each axis. A tile in its middle is dark and the rest bright, then the reverse.
    """
    alignment = math.lcm(ALIGNMENT, network.size_multiple)
    random, radii = np.random.default_rng(0), []
    tile_length = (math.ceil(2 * MAX_RADIUS / alignment) + 1) * alignment
    tile = slice(3 * alignment, 3 * alignment + tile_length)
    shape = (alignment, tile.stop + tile.start, 3)
    for pixel_ranges, is_vertical in itertools.product(itertools.permutations(_PIXEL_RANGES), (False, True)):
        strip, perturbed = (random.integers(low, high, shape, np.uint8) for low, high in pixel_ranges)
        perturbed[:, tile] = strip[:, tile]
        if (radius := _measure_strip_radius(forward, strip, perturbed, tile, is_vertical)) is None:
            return None
        radii.append(radius)
    # Tiles end on this multiple too, so that none is padded inside the image.
    multiple = alignment if network.is_third_party else math.lcm(_FADE_WIDTH, network.size_multiple)
    return TileLayout(alignment, math.ceil((2 * max(radii) + _FADE_WIDTH) / multiple) * multiple)


def _split_axis(length: int, max_length: int, layout: TileLayout) -> list[slice]:
    """Cover an axis with the fewest overlapping spans, of nearly equal length."""
    if length <= max_length:
        return [slice(0, length)]
    alignment, overlap = layout
    span_count = math.ceil((length - overlap) / ((max_length - overlap) // alignment * alignment))
    step = math.ceil((length - overlap) / span_count / alignment) * alignment
    return [slice(start, min(start + step + overlap, length)) for start in range(0, length - overlap, step)]


def _choose_grid(height: int, width: int, tile_pixels: int, layout: TileLayout) -> Grid:
    """Return the grid that repeats the fewest pixels. Its tiles are at least twice the overlap long."""
    tile_pixels = max(tile_pixels, (2 * layout.overlap) ** 2)
    short_side = min(height, width, math.isqrt(tile_pixels))
    long_side = tile_pixels // max(short_side, layout.alignment)  # a network pads a thinner strip
    shapes = [(short_side, long_side) if height < width else (long_side, short_side)]
    for side in range(2 * layout.overlap + layout.alignment, 2 * short_side, layout.alignment):
        side = _split_axis(height, side, layout)[0].stop
        if (other_side := tile_pixels // max(side, layout.alignment)) >= 2 * layout.overlap + layout.alignment:
            shapes.append((side, other_side))
    grids = [(_split_axis(height, rows, layout), _split_axis(width, columns, layout)) for rows, columns in shapes]
    return min(grids, key=lambda grid: math.prod(sum(span.stop - span.start for span in spans) for spans in grid))


def _compute_blend_weights(span: slice, length: int, overlap: int) -> Tensor:
    """Return a tile's weights along one axis. The weights of overlapping tiles sum to 1."""
    weights = torch.ones(span.stop - span.start)
    ramp = ((torch.arange(overlap) + 0.5 - overlap / 2) / _FADE_WIDTH + 0.5).clamp(0, 1)
    if span.start:
        weights[:overlap] *= ramp
    if span.stop < length:
        weights[-overlap:] *= 1 - ramp
    return weights


def _add_tile(result: np.ndarray, tile: Tensor, rows: slice, columns: slice, overlap: int) -> None:
    """Blend a (1, 3, H, W) tile into the (H, W, 3) `result` of the whole image."""
    row_weights = _compute_blend_weights(rows, result.shape[0], overlap).to(tile)
    column_weights = _compute_blend_weights(columns, result.shape[1], overlap).to(tile)
    weighted = tile[0].clamp(0, 1).mul_(row_weights[:, None] * column_weights)
    total = weighted.permute(1, 2, 0).contiguous().cpu().numpy()
    total += to_unit_range(result[rows, columns])
    result[rows, columns] = from_unit_range(total, result.dtype)


def _list_signed_spans(spans: list[slice]) -> list[tuple[slice, int]]:
    overlaps = [slice(second.start, first.stop) for first, second in itertools.pairwise(spans)]
    return [(span, 1) for span in spans] + [(overlap, -1) for overlap in overlaps]


def _accumulate_statistics(
    forward: Forward, image: np.ndarray, grid: Grid, statistics: list[Tensor], tile_callback: Callable[[], object]
) -> list[Tensor]:
    """Sum the additive statistics. Subtracting the overlaps counts each pixel once, and cancels tile border effects."""
    totals: dict[int, Tensor] = {}
    for (rows, row_sign), (columns, column_sign) in itertools.product(*map(_list_signed_spans, grid)):
        with record_statistics(statistics) as recorded:
            forward(image[rows, columns])
        sign = row_sign * column_sign
        totals = {index: totals.get(index, 0) + sign * recorded[index] for index in recorded.additive_indices}
        if row_sign == column_sign == 1:
            tile_callback()
    return [totals.get(index, statistic) for index, statistic in enumerate(statistics)]


def _gives_same_result(forward: Forward, sample: np.ndarray, first: list[Tensor], second: list[Tensor]) -> bool:
    """Return True if two sets of statistics give the same result for `sample`, within the tolerance."""
    with record_statistics(first):
        baseline = forward(sample).clamp(0, 1)
    with record_statistics(second):
        return bool((forward(sample).clamp(0, 1) - baseline).square().mean().sqrt() < _STATISTICS_TOLERANCE)


def _compute_stride(image: np.ndarray, max_pixels: int) -> int:
    """Return the smallest stride that leaves at most `max_pixels`. Averaging pixels would remove the noise."""
    height, width = image.shape[:2]
    return next(n for n in itertools.count(1) if math.ceil(height / n) * math.ceil(width / n) <= max_pixels)


def _check_subsampling(forward: Forward, tile: np.ndarray, stride: int, sample: np.ndarray) -> None:
    """Raise GlobalContextError if subsampling `tile` changes a statistic that is not additive."""
    with record_statistics() as exact:
        forward(tile)
    with record_statistics() as subsampled:
        forward(tile[::stride, ::stride])
    approximate = [(exact if index in exact.additive_indices else subsampled)[index] for index in range(len(exact))]
    if not _gives_same_result(forward, sample, exact, approximate):
        raise GlobalContextError


def _compute_statistics(
    forward: Forward, image: np.ndarray, grid: Grid, tile_pixels: int, progress_callback: ProgressCallback
) -> tuple[list[Tensor], float]:
    """Return the image's `whole_frame` statistics, and the fraction of the progress that is left to report."""
    stride, sample_stride = _compute_stride(image, tile_pixels), _compute_stride(image, _SAMPLE_PIXELS)
    sample = image[::sample_stride, ::sample_stride]
    with record_statistics() as initial:
        forward(image[::stride, ::stride])
    if len(initial.additive_indices) < len(initial):
        for rows, columns in itertools.product(*grid):
            _check_subsampling(forward, image[rows, columns], stride, sample)
    report_tile = functools.partial(progress_callback, 0.5 / (len(grid[0]) * len(grid[1])))
    statistics = list(initial)
    # A layer's sum depends on those of earlier layers, so each pass makes at least one more of them exact.
    for pass_index in range(len(initial.additive_indices)):
        previous = statistics
        statistics = _accumulate_statistics(
            forward, image, grid, previous, (lambda: None) if pass_index else report_tile
        )
        if _gives_same_result(forward, sample, previous, statistics):
            break
    return statistics, 0.5 if initial.additive_indices else 1


def run_in_tiles(
    forward: Forward,
    image: np.ndarray,
    tile_pixels: int,
    layout: TileLayout,
    progress_callback: ProgressCallback,
) -> np.ndarray:
    """Return the clamped result for (H, W, 3), in passes of about `tile_pixels` at most."""
    height, width = image.shape[:2]
    grid = _choose_grid(height, width, tile_pixels, layout)
    with record_statistics() as recorded:
        forward(image[: layout.alignment, : layout.alignment])
    statistics, remaining_progress = (
        _compute_statistics(forward, image, grid, tile_pixels, progress_callback) if recorded else ([], 1)
    )
    result = np.zeros(image.shape, get_intermediate_dtype(image))
    for rows, columns in itertools.product(*grid):
        with record_statistics(statistics):
            _add_tile(result, forward(image[rows, columns]), rows, columns, layout.overlap)
        progress_callback(remaining_progress / (len(grid[0]) * len(grid[1])))
    return result
