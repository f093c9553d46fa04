"""Runs a network for `enhance`, `evaluate`, validation, the paper's figures and the export's comparison."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs
from adllie_arch.errors import UserError
from adllie_model.image_io.color import get_intermediate_dtype
from adllie_model.inference import tiling
from adllie_model.inference.batch_runner import BatchRunner, Result, RunOptions, check_finite, count_pixels
from adllie_model.inference.memory_budget import MemoryEstimator, choose_batch_pixels, choose_memory_budget
from adllie_model.inference.tiling import ProgressCallback
from adllie_model.inference.transfer import Image, quantize_images, upload_images
from adllie_model.runtime.device import choose_device, disable_cudnn_benchmark, get_network_device, use_precision

Item = TypeVar("Item")

# A CPU tile has the larger of these two sizes. Beyond that, page faults cost as much as the smaller overlap saves.
_CPU_TILE_PIXELS = 1280**2
_CPU_TILE_BUDGET_FRACTION = 0.75
_PROBE_SHAPE = (1, 3, 75, 101)  # odd, as MPS implements some operators only for divisible sizes


@torch.no_grad()
def matches_cpu_result(network: Backbone, device: str) -> bool:
    """Return True if a copy of `network` runs on `device`, with the same result as on the CPU."""
    probe = 0.2 * torch.rand(_PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
    replica = copy.deepcopy(network).cpu().eval()
    expected = replica(probe)
    try:
        return torch.allclose(replica.to(device)(probe.to(device)).cpu(), expected, rtol=1e-3, atol=2e-4)
    except (RuntimeError, TypeError):  # a missing operator, or float64
        return False


def choose_network_device(network: Backbone) -> torch.device:
    """Return CUDA if it is available, else Apple's MPS if `network` works there, else the CPU."""
    device = choose_device()
    if device.type == "cpu" and torch.backends.mps.is_available() and matches_cpu_result(network, "mps"):
        return choose_device("mps")
    return device


@torch.no_grad()
def compute_noise_row(network: Backbone, estimates: Sequence[Tensor]) -> Tensor | None:
    """Return k, sigma and both weights of each gate, on the device. None if there are no `estimates`.

    `estimates` has one (1, 2) tensor for each forward pass; those of a self-ensemble are averaged on the unit scale.
    """
    if not estimates:
        return None
    outputs = network.describe_noise(torch.stack(list(estimates)).mean(0))
    return torch.cat([outputs["noise_parameters"].flatten(), outputs["gate_weights"].flatten()])


def unpack_noise_row(row: Tensor | list[float]) -> dict[str, Any]:
    """Return the JSON record of a row of `compute_noise_row`."""
    shot, read, *weights = row.tolist() if isinstance(row, Tensor) else row
    pairs = zip(weights[::2], weights[1::2], strict=True)
    return {"shot": shot, "read": read, "gates": [{"gaussian": first, "poisson": second} for first, second in pairs]}


def ignore_progress(fraction: float) -> None:
    """The default progress callback."""


def _count_padded_pixels(image: np.ndarray) -> int:
    return math.prod(max(side, tiling.ALIGNMENT) for side in image.shape[:2])


class Engine:
    """Moves `network` to `device`, puts it in eval mode, and runs it in float32 without gradients.

    `device` defaults to CUDA, else MPS, else the CPU. `memory` is the network's budget in GB. `batch_pixels` is the
    pixel budget of a batch; by default only CUDA runs more than one image at a time.
    """

    def __init__(
        self,
        network: Backbone,
        device: str | torch.device | None = None,
        memory: float | None = None,
        batch_pixels: int | None = None,
    ) -> None:
        current_device = get_network_device(network)
        device = device or choose_network_device(network)
        self.device = current_device if device == current_device else choose_device(device)
        self.network = network.to(self.device).eval()
        budget_bytes = choose_memory_budget(self.device) if memory is None else memory * 1e9
        self.has_default_budget = memory is None
        self.memory_estimator = MemoryEstimator(self.network, self.device, budget_bytes)
        self.batch_pixels = choose_batch_pixels(self.device, budget_bytes) if batch_pixels is None else batch_pixels

    def create_runner(self, image_count: int, options: RunOptions) -> BatchRunner:
        """Each run has its own runner, so no compiled copy holds stale weights."""
        batch_pixels = self.batch_pixels
        if image_count > 1 and not self.network.is_third_party:  # otherwise no batch has two images
            batch_pixels = self.memory_estimator.count_indexable_pixels(batch_pixels)
        return BatchRunner(self.network, self.device, batch_pixels, image_count, options)

    def run_images(
        self, inputs: Iterable[tuple[Item, Image]], image_count: int, options: RunOptions
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item in order, with its untiled result. An error names `str(item)`.

        The caller passes `Result.is_finite` to `check_finite`, when it is ready to wait for the device.
        """
        with contextlib.closing(self.create_runner(image_count, options)) as runner:
            for item, outcome in runner.run_images(itertools.starmap(self._check_indexable, inputs)):
                if not isinstance(outcome, Result):
                    raise UserError(f"cannot enhance {item}: {outcome}")
                yield item, outcome

    def run_image(self, image: Image) -> Tensor:
        """Return the untiled, unclamped (3, H, W) output on the device. Raises UserError if it is not finite."""
        ((_, result),) = self.run_images([("the image", image)], 1, RunOptions())
        check_finite(result.is_finite)
        return result.image

    def restore_arrays(
        self,
        inputs: Iterable[tuple[Item, np.ndarray]],
        image_count: int,
        progress_callback: ProgressCallback = ignore_progress,
        get_frame_weight: Callable[[Item], float] | None = None,
    ) -> Iterator[tuple[Item, Image | UserError]]:
        """Yield each item in order, with the network's output for its (H, W, 3) sRGB image, or with its own error.

        Within the memory budget, an output is an unclamped tensor on the device; above it, an array from `run_tiled`.
        With `get_frame_weight`, the images are a video's frames, and a `Smoother` averages their conditioning.
        """

        def finish_untiled(outcome: Result | Exception) -> Tensor:
            if not isinstance(outcome, Result):
                raise outcome
            check_finite(outcome.is_finite)
            progress_callback(1)
            return outcome.image

        def run_over_budget(item: Item, image: np.ndarray, tile_pixels: int) -> np.ndarray:
            with self._inference_scope():
                conditioning = runner.smoother.smooth_statistics([item], self._compute_conditioning(image))
                return self._run_over_budget(image, tile_pixels, conditioning, progress_callback)

        options = RunOptions(get_frame_weight=get_frame_weight)
        with contextlib.closing(self.create_runner(image_count, options)) as runner:
            for tile_pixels, group in itertools.groupby(inputs, lambda entry: self._choose_tile_pixels(entry[1])):
                if tile_pixels is None:
                    for item, outcome in runner.run_images(group):
                        yield item, self._catch_error(finish_untiled, outcome)
                else:
                    for item, image in group:
                        yield item, self._catch_error(run_over_budget, item, image, tile_pixels)

    def run_tiled(
        self,
        image: np.ndarray,
        tile_pixels: int,
        conditioning: Outputs | None = None,
        progress_callback: ProgressCallback = ignore_progress,
    ) -> np.ndarray:
        """Return the network's output for (H, W, 3), as uint16 or float32, from tiles of at most `tile_pixels`.

        Raises GlobalContextError if tiles would not reproduce the untiled result.
        """
        if self.tile_layout is None:
            raise tiling.GlobalContextError
        tile_pixels = max(tile_pixels, tiling.MIN_TILE_PIXELS)
        with self._inference_scope():
            forward = functools.partial(self._run_array, conditioning or self._compute_conditioning(image))
            return tiling.run_in_tiles(forward, image, tile_pixels, self.tile_layout, progress_callback)

    def estimate_noise(self, image: np.ndarray) -> tuple[float, float]:
        """Return the shot gain k and the read deviation sigma of (H, W, 3). Requires `network.predicts_noise`."""
        record = self.describe_noise(image)
        return record["shot"], record["read"]

    def describe_noise(self, image: np.ndarray) -> dict[str, Any]:
        """Return "shot", "read" and "gates" for (H, W, 3) of any size. Requires `network.predicts_noise`."""
        with self._inference_scope():
            row = compute_noise_row(self.network, [self._compute_conditioning(image)["estimate"]])
        assert row is not None
        return unpack_noise_row(row)

    @functools.cached_property
    def tile_layout(self) -> tiling.TileLayout | None:
        """None if the network has global context."""
        dark_noise = np.random.default_rng(0).integers(0, 32, (64, 64, 3), np.uint8)
        with self._inference_scope():
            forward = functools.partial(self._run_array, self._compute_conditioning(dark_noise))
            return tiling.measure_tile_layout(forward, self.network)

    def _check_indexable(self, item: Item, image: Image) -> tuple[Item, Image]:
        try:
            self.memory_estimator.check_indexable(count_pixels(image))
        except UserError as error:
            raise UserError(f"cannot enhance {item}: {error}") from None
        return item, image

    @contextlib.contextmanager
    def _inference_scope(self) -> Iterator[None]:
        with torch.no_grad(), disable_cudnn_benchmark(), use_precision(self.device):
            yield

    def _upload_array(self, pixels: np.ndarray) -> Tensor:
        return upload_images([pixels], self.device)

    def _compute_conditioning(self, image: np.ndarray) -> Outputs:
        return self.network.compute_array_conditioning(image, self._upload_array)

    def _run_array(self, conditioning: Outputs, pixels: np.ndarray) -> Tensor:
        output = self.network(self._upload_array(pixels), **conditioning)
        check_finite(output.sum().isfinite())
        return output

    def _choose_tile_pixels(self, image: np.ndarray) -> int | None:
        """Return None if the image fits in the memory budget untiled."""
        pixel_count = _count_padded_pixels(image)
        with self._inference_scope():
            capacity = self.memory_estimator.count_fitting_pixels(pixel_count)
        if pixel_count <= max(capacity, tiling.MIN_TILE_PIXELS):
            return None
        if self.device.type != "cpu":
            return capacity
        return min(capacity, max(_CPU_TILE_PIXELS, int(_CPU_TILE_BUDGET_FRACTION * capacity)))

    def _run_over_budget(
        self, image: np.ndarray, tile_pixels: int, conditioning: Outputs, progress_callback: ProgressCallback
    ) -> np.ndarray:
        """Run in tiles. A network with global context runs untiled instead, and may exceed a default budget."""
        with contextlib.suppress(tiling.GlobalContextError):
            return self.run_tiled(image, tile_pixels, conditioning, progress_callback)
        self.memory_estimator.check_untiled_pass(_count_padded_pixels(image), self.has_default_budget)
        output = self._run_array(conditioning, image)
        progress_callback(1)
        return quantize_images(output, get_intermediate_dtype(image))[0].cpu().numpy()

    def _catch_error(self, function: Callable[..., Image], *arguments: Any) -> Image | UserError:
        """Return an error without its traceback, which holds the activations."""
        try:
            return function(*arguments)
        except UserError as error:
            return UserError(*error.args)
        except torch.OutOfMemoryError:
            return UserError(f"{self.device} ran out of memory: free some, or pass a lower --memory")
