"""Runs a sequence of local layers on patches or bands, so that its intermediate tensors stay in the CPU cache.

At full size each takes hundreds of megabytes, which the operating system maps, zeroes and unmaps in more time than the
arithmetic takes. GPU execution, compiled code and the backward pass are faster on the full feature map.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from adllie_arch.cpu.dispatch import is_patching_enabled

Maps = TypeVar("Maps", bound=Tensor | tuple[Tensor, ...])
PATCH_ELEMENTS = 2**18  # per patch of the first map
_DENSE_PATCH_FACTOR = 4
_SIDE_PER_HALO = 32  # limits the computation repeated in halos to about 1/8
_MIN_PATCH_SIDE = 32  # below this, call overhead exceeds the computation
BAND_ELEMENTS = 2**20  # per band of the first map; smaller bands gain nothing from a second thread
_MIN_UTILIZATION = 0.8  # of the workers; splitting each operator reaches about this


def _use_one_thread() -> None:
    torch.get_num_threads()  # initializes the thread's count, which would otherwise be reset on first use
    torch.set_num_threads(1)


def run_tasks(function: Callable[[Any], None], items: Sequence[Any], use_workers: bool) -> None:
    """Call `function` on each item without gradients, in any order.

    Single-threaded workers scale better than splitting each operator among the threads.
    Autocast and modes are thread-local. The calls stay in this thread unless each active mode `is_thread_safe`.
    """
    thread_count, is_inference_mode = torch.get_num_threads(), torch.is_inference_mode_enabled()
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    is_thread_safe = all(getattr(mode, "is_thread_safe", False) for mode in modes)
    has_enough_items = thread_count > 1 and len(items) >= _MIN_UTILIZATION * (len(items) + -len(items) % thread_count)
    if not (use_workers and has_enough_items and is_thread_safe) or torch.is_autocast_enabled("cpu"):
        for item in items:
            function(item)
        return

    def run_item(item: Any) -> None:
        with torch.inference_mode(is_inference_mode), torch.no_grad(), contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            function(item)

    try:
        with ThreadPoolExecutor(thread_count, initializer=_use_one_thread) as executor:
            list(executor.map(run_item, items))
    finally:
        torch.set_num_threads(thread_count)  # the workers also changed the default for new threads


class Span(NamedTuple):
    """The interval from `start` to `stop`, on an axis of `length` pixels."""

    start: int
    stop: int
    length: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def add_halo(self, halo: int) -> "Span":
        return Span(max(self.start - halo, 0), min(self.stop + halo, self.length), self.length)

    def locate_in_halo(self, halo: int) -> "Span":
        """Return this interval in the coordinates of `add_halo(halo)`."""
        outer = self.add_halo(halo)
        return Span(self.start - outer.start, self.stop - outer.start, outer.size)

    def to_slice(self, length: int) -> slice:
        """Return the corresponding slice of an axis of `length` pixels."""
        return slice(self.start * length // self.length, self.stop * length // self.length)


def split_axis(length: int, step: int) -> list[Span]:
    return [Span(start, min(start + step, length), length) for start in range(0, length, step)]


def crop_window(features: Tensor, rows: Span, columns: Span) -> Tensor:
    """Return a view of a (B, C, H, W) map, which may have another resolution than `rows` and `columns`."""
    return features[..., rows.to_slice(features.shape[2]), columns.to_slice(features.shape[3])]


def _allocate_result(part: Tensor, rows: Span, columns: Span, force_channels_last: bool) -> Tensor:
    batch, channels, height, width = part.shape
    height, width = height * rows.length // rows.size, width * columns.length // columns.size
    if force_channels_last or part.stride(1) == 1:
        return part.new_empty(batch, height, width, channels).permute(0, 3, 1, 2)
    return part.new_empty(batch, channels, height, width)


def assemble_windows(
    compute_window: Callable[[Span, Span], Maps],
    row_spans: Sequence[Span],
    column_spans: Sequence[Span],
    *,
    force_channels_last: bool,
    use_workers: bool = False,
) -> Maps:
    """Copy `compute_window(rows, columns)`, a map or a tuple of maps without halo, into full-size results.

    A result has the memory format of its first window, unless `force_channels_last` is set. With `use_workers`,
    `compute_window` may be called from other threads.
    """
    results: list[Tensor] = []
    lock, is_tuple = threading.Lock(), False

    def store_window(window: tuple[Span, Span]) -> None:
        nonlocal is_tuple
        output: Any = compute_window(*window)
        is_tuple = isinstance(output, tuple)
        parts = output if is_tuple else (output,)
        with lock:
            results[:] = results or [_allocate_result(part, *window, force_channels_last) for part in parts]
        for result, part in zip(results, parts, strict=True):
            crop_window(result, *window).copy_(part)

    run_tasks(store_window, list(itertools.product(row_spans, column_spans)), use_workers)
    return tuple(results) if is_tuple else results[0]  # type: ignore[return-value]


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


def apply_in_bands(
    function: Callable[..., Maps], *maps: Tensor, halo: int = 0, multiple: int = 1, half_size: bool = False
) -> Maps:
    """Return `function(*maps)`: one (B, C, H, W) map, or a tuple of them, all of the same height.

    Unlike a patch, a band of rows is a view in any memory format, which suits spectra, and `halo` is any number.
    Bands start at multiples of `multiple`. With a `halo`, `function` receives up to that many more rows on each side,
    and the keyword `output_rows`: the slice of its input rows to return. `half_size` halves the bands, for a `function`
    whose intermediate tensors have many more channels than its input.
    """
    element_count = maps[0].numel() * (2 if half_size else 1)
    if not is_patching_enabled(maps[0]) or element_count <= BAND_ELEMENTS:
        return function(*maps, **({"output_rows": slice(None)} if halo else {}))
    height, width = maps[0].shape[2:]
    step = math.ceil(height / math.ceil(element_count / BAND_ELEMENTS) / multiple) * multiple

    def compute_band(rows: Span, columns: Span) -> Maps:
        interior = rows.locate_in_halo(halo)
        keywords = {"output_rows": slice(interior.start, interior.stop)} if halo else {}
        return function(*(crop_window(features, rows.add_halo(halo), columns) for features in maps), **keywords)

    return assemble_windows(compute_band, split_axis(height, step), split_axis(width, width), force_channels_last=False)
