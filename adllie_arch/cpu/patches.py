"""Runs a sequence of local layers patch by patch, so that its intermediate tensors stay in the CPU cache.

At full size each takes hundreds of megabytes, which the operating system maps, zeroes and unmaps in more time than the
arithmetic takes. GPU execution, compiled code and the backward pass are faster on the full feature map.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adllie_arch.cpu.dispatch import is_patching_enabled
from adllie_arch.cpu.windows import Maps, Span, assemble_windows, crop_window, split_axis

PATCH_ELEMENTS = 2**18  # per patch of the first map
_DENSE_PATCH_FACTOR = 4
_SIDE_PER_HALO = 32  # limits the computation repeated in halos to about 1/8
_MIN_PATCH_SIDE = 32  # below this, call overhead exceeds the computation


def _split_evenly(length: int, side: int, multiple: int) -> list[Span]:
    patch_count = max(round(length / side), 1)
    return split_axis(length, math.ceil(length / patch_count / multiple) * multiple)


def in_patches(
    function: Callable[..., Maps],
    *maps: Tensor,
    halo: int = 0,
    multiple: int = 1,
    postprocess: Callable[[Any], Any] = lambda output: output,
    is_dense: bool = False,
) -> Maps:
    """Return `function(*maps)`: one (B, C, H, W) map, or a tuple of them. CPU inference computes it patch by patch.

    An output pixel may depend on inputs up to `halo` pixels away. Patches start at multiples of `multiple`, which must
    divide `halo`. Both count pixels of the first map; other maps and the outputs may have other resolutions.
    `postprocess` is a per-pixel function of the output. It receives each pixel exactly once, so it can accumulate sums.
    `is_dense` selects larger patches, for dense convolutions: their halos cost more than cache misses do. These
    run in worker threads, so `function` must then use no thread-local state.
    """
    if not is_patching_enabled(maps[0]):
        return postprocess(function(*maps))
    batch, channels, height, width = maps[0].shape
    min_side = max(_SIDE_PER_HALO * halo, multiple, _MIN_PATCH_SIDE)
    element_count = PATCH_ELEMENTS * (_DENSE_PATCH_FACTOR if is_dense else 1)
    side = max(math.isqrt(element_count // max(batch * channels, 1)), min_side)
    row_spans, column_spans = _split_evenly(height, side, multiple), _split_evenly(width, side, multiple)
    if len(row_spans) * len(column_spans) <= 1:
        return postprocess(function(*maps))

    def compute_patch(rows: Span, columns: Span) -> Any:
        views = (crop_window(features, rows.add_halo(halo), columns.add_halo(halo)) for features in maps)
        output: Any = function(*(view.contiguous(memory_format=torch.channels_last) for view in views))
        interior = rows.locate_in_halo(halo), columns.locate_in_halo(halo)
        if isinstance(output, tuple):
            return postprocess(tuple(crop_window(part, *interior) for part in output))
        return postprocess(crop_window(output, *interior))

    return assemble_windows(compute_patch, row_spans, column_spans, force_channels_last=True, use_workers=is_dense)


def add_residual(branch: Callable[[Tensor], Tensor], features: Tensor, halo: int, is_dense: bool = False) -> Tensor:
    """Return `features + branch(features)`, computed with `in_patches`."""
    return in_patches(lambda patch: patch + branch(patch), features, halo=halo, is_dense=is_dense)


def concat_and_apply(layer: Callable[[Tensor], Tensor], *maps: Tensor, halo: int = 0) -> Tensor:
    """Return `layer(torch.cat(maps, 1))`, computed with `in_patches`."""
    return in_patches(lambda *patches: layer(torch.cat(patches, 1)), *maps, halo=halo)
