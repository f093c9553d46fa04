"""Estimates how many pixels fit in one forward pass. Networks differ tenfold, so their tensors are measured."""

import functools
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adllie_arch.errors import UserError

MAX_BYTES_PER_PIXEL = 10_000  # more than any of the nine networks needs at its published size
_CPU_BUDGET = 2.5e9  # bytes. With PyTorch itself and three photos of 24 megapixels in flight, that stays under 4 GB.
_OVERHEAD_FACTOR = 1.5  # for allocator fragmentation and kernel workspaces
_MAX_BATCH_PIXELS = 2**21  # eight images of 400 x 600: enough to amortize the kernel launches
_MIN_PROBE_SIDE = 128
_MAX_PROBE_BYTES = 0.5e9  # of a probe that does not depend on the budget
_MAX_GPU_TENSOR_ELEMENTS = 0.9 * 2**31  # some kernels use 32-bit indices; the factor allows for padding


def _get_cgroup_free_bytes() -> float:
    """psutil reports the host's memory, regardless of a container's limit."""
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
    except (OSError, ValueError):
        return float("inf")


def get_free_bytes(device: torch.device) -> float:
    if device.type == "cuda":  # PyTorch reuses the blocks that it has cached
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    return min(psutil.virtual_memory().available, _get_cgroup_free_bytes())


def choose_memory_budget(device: torch.device) -> float:
    """Return bytes. The CPU budget is fixed if memory allows, so that a photo is tiled alike on every machine."""
    budget_bytes = 0.6 * get_free_bytes(device)  # cuDNN's workspaces need part of the free memory
    return budget_bytes if device.type == "cuda" else min(_CPU_BUDGET, budget_bytes)


def choose_batch_pixels(device: torch.device, memory_bytes: float) -> int:
    """Return the pixel budget of a batch. It is 0, so one image per batch, on every device but CUDA."""
    if device.type != "cuda":
        return 0
    return int(min(_MAX_BATCH_PIXELS, memory_bytes / MAX_BYTES_PER_PIXEL))


class PeakMemoryMode(TorchFunctionMode):
    """Counts the bytes of live tensors. Unlike the resident set size, the count is deterministic."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.peak_bytes = self.max_elements = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        weight_storages = [arg.untyped_storage() for arg in args if isinstance(arg, torch.nn.Parameter)]
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in weight_storages:
                self.live_bytes[storage] = storage.nbytes()
                self.max_elements = max(self.max_elements, tensor.numel())
        self.peak_bytes = max(self.peak_bytes, sum(self.live_bytes.values()))
        return result


class _PixelCost(NamedTuple):
    peak_bytes: float
    max_elements: float  # of the largest tensor


class MemoryEstimator:
    def __init__(self, network: Callable[[Tensor], Tensor], device: torch.device, budget_bytes: float) -> None:
        self.network, self.device, self.budget_bytes = network, device, budget_bytes
        self._get_pixel_cost = functools.cache(self._measure_pixel_cost)

    @torch.no_grad()
    def _measure_pixel_cost(self, side: int) -> _PixelCost:
        with PeakMemoryMode() as tracker:
            self.network(torch.linspace(0, 0.2, 3 * side**2, device=self.device).view(1, 3, side, side))
        return _PixelCost(_OVERHEAD_FACTOR * tracker.peak_bytes / side**2, tracker.max_elements / side**2)

    def count_indexable_pixels(self, pixel_count: int) -> int:
        """Return how many of `pixel_count` pixels keep every tensor on a GPU under 2^31 elements."""
        if self.device.type == "cpu" or pixel_count * MAX_BYTES_PER_PIXEL <= _MAX_GPU_TENSOR_ELEMENTS:
            return pixel_count
        return min(int(_MAX_GPU_TENSOR_ELEMENTS / self._get_pixel_cost(_MIN_PROBE_SIDE).max_elements), pixel_count)

    def check_indexable(self, pixel_count: int) -> None:
        """Raise UserError if one pass over `pixel_count` pixels would exceed `count_indexable_pixels`."""
        if (max_pixels := self.count_indexable_pixels(pixel_count)) < pixel_count:
            raise UserError(
                f"an untiled pass would exceed 2^31 elements in one tensor on {self.device}: "
                f"run on the CPU, or downscale the image to {max_pixels // 10**5 / 10} megapixels"
            )

    def estimate_required_bytes(self, pixel_count: int) -> float:
        """Return the peak of one pass. It does not depend on the budget, so it can be quoted as a sufficient one."""
        side, max_probe_pixels = _MIN_PROBE_SIDE, min(pixel_count / 6, 2**20)
        while (2 * side) ** 2 <= min(max_probe_pixels, _MAX_PROBE_BYTES / self._get_pixel_cost(side).peak_bytes):
            side *= 2
        bytes_per_pixel = self._get_pixel_cost(side).peak_bytes
        if bytes_per_pixel > 2 * self._get_pixel_cost(side // 2).peak_bytes:  # attention between all pairs of pixels
            bytes_per_pixel *= pixel_count / side**2
        return bytes_per_pixel * pixel_count

    def check_untiled_pass(self, pixel_count: int, may_exceed_budget: bool) -> None:
        """Raise UserError unless a network with global context can run on `pixel_count` pixels at once."""
        self.check_indexable(pixel_count)
        required_bytes = self.estimate_required_bytes(pixel_count)
        limit_bytes = 0.9 * get_free_bytes(self.device) if may_exceed_budget else self.budget_bytes
        if required_bytes > limit_bytes:
            required_gb = math.ceil(required_bytes / 1e8) / 10
            raise UserError(
                f"the network has global context, so it cannot run in tiles, and {pixel_count / 1e6:.1f} megapixels "
                f"need {required_gb} GB where {'the free memory allows' if may_exceed_budget else 'the budget is'} "
                f"{limit_bytes / 1e9:.3g} GB: pass --memory {required_gb} on a machine with that much free, "
                "or downscale the image"
            )

    def count_fitting_pixels(self, pixel_count: int) -> int:
        """Return how many of `pixel_count` pixels fit in the budget and are indexable.

        Fixed allocations inflate a small probe's bytes per pixel, so larger probes follow while they are cheap.
        """
        capacity, side = self.budget_bytes / MAX_BYTES_PER_PIXEL, _MIN_PROBE_SIDE
        max_probe_pixels = min(pixel_count / 6, (512 if self.device.type == "cpu" else 1024) ** 2)
        while capacity < pixel_count and (side == _MIN_PROBE_SIDE or side**2 <= min(capacity, max_probe_pixels)):
            capacity, side = self.budget_bytes / self._get_pixel_cost(side).peak_bytes, 2 * side
        return self.count_indexable_pixels(min(int(capacity), pixel_count))
