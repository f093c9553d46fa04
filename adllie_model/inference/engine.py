"""Runs a network for `enhance`, `evaluate`, validation, the paper's figures and the export's comparison."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs
from adllie_arch.errors import UserError
from adllie_model.image_io.color import get_intermediate_dtype
from adllie_model.inference import tiling
from adllie_model.inference.batch_runner import BatchRunner, Outcome, Result, RunOptions
from adllie_model.inference.batching import choose_batch_pixels, count_pixels
from adllie_model.inference.forward import check_finite, compute_finite_flags, get_network_device, use_precision
from adllie_model.inference.memory_budget import MemoryEstimator, choose_memory_budget
from adllie_model.inference.network_device import choose_network_device
from adllie_model.inference.noise_estimates import compute_noise_row, unpack_noise_row
from adllie_model.inference.smoothing import Smooth, Smoother, skip_smoothing
from adllie_model.inference.tiling import ProgressCallback, ignore_progress
from adllie_model.inference.tone import DEFAULT_TONE, ToneOptions, tone_map_array
from adllie_model.inference.transfer import Image, quantize_images, upload_images
from adllie_model.runtime.acceleration import disable_cudnn_benchmark
from adllie_model.runtime.device import choose_device

Item = TypeVar("Item")

# A CPU tile has the larger of these two sizes. Beyond that, page faults cost as much as the smaller overlap saves.
_CPU_TILE_PIXELS = 1280**2
_CPU_TILE_BUDGET_FRACTION = 0.75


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
        for item, outcome in self.create_runner(image_count, options).run_images(self._check_indexable(inputs)):
            if not isinstance(outcome, Result):
                raise UserError(f"cannot enhance {item}: {outcome}")
            yield item, outcome

    def run_image(self, image: Image, tone: ToneOptions | None = DEFAULT_TONE) -> Tensor:
        """Return the untiled (3, H, W) result on the device. Raises UserError if it is not finite."""
        ((_, result),) = self.run_images([("the image", image)], 1, RunOptions(tone=tone))
        check_finite(result.is_finite)
        return result.image

    def enhance_arrays(
        self,
        inputs: Iterable[tuple[Item, np.ndarray | None]],
        image_count: int,
        progress_callback: ProgressCallback = ignore_progress,
        tone: ToneOptions | None = DEFAULT_TONE,
        get_output_dtype: Callable[[np.ndarray], np.dtype] = get_intermediate_dtype,
        get_frame_weight: Callable[[Item], float] | None = None,
    ) -> Iterator[tuple[Item, np.ndarray | UserError | None]]:
        """Yield each item in order, with its result or its error, or with None if it has no image.

        Images are (H, W, 3) sRGB, and are tiled if they exceed the memory budget. `tone` applies to a network with
        `needs_tone_mapping`. A result has at least the precision of `get_output_dtype(image)`.

        With `get_frame_weight`, the images are frames of one size, and a `Smoother` averages their conditioning and
        exposure.
        """
        tone = tone if self.network.needs_tone_mapping else None
        if tone and not tone.denoise:  # the network's result would have no weight
            smoother = Smoother(get_frame_weight)
            for item, image in inputs:
                mapped = None
                if image is not None:
                    with smoother.open_batch([item]) as smooth:
                        mapped = tone_map_array(image, image, tone, self.device, get_output_dtype(image), smooth)
                yield item, mapped
            return
        untiled_inputs = (
            ((item, image), image if image is not None and self._choose_tile_pixels(image) is None else None)
            for item, image in inputs
        )
        get_weight = (lambda entry: get_frame_weight(entry[0])) if get_frame_weight else None
        options = RunOptions(get_output_dtype=get_output_dtype, tone=tone, get_frame_weight=get_weight)
        runner = self.create_runner(image_count, options)
        for (item, image), outcome in runner.run_images(untiled_inputs):
            with runner.smoother.open_batch([(item, image)]) as smooth:  # only a tiled image calls `smooth`
                result = self._finish_array(image, outcome, progress_callback, smooth)
                if tone and outcome is None and image is not None and isinstance(result, np.ndarray):  # it was tiled
                    result = tone_map_array(image, result, tone, self.device, get_output_dtype(image), smooth)
            yield item, result
            del result  # or it would stay in memory while the next image is enhanced

    def run_tiled(
        self,
        image: np.ndarray,
        tile_pixels: int,
        progress_callback: ProgressCallback = ignore_progress,
        smooth: Smooth = skip_smoothing,
    ) -> np.ndarray:
        """Return the network's result for (H, W, 3), as uint16 or float32, from tiles of at most `tile_pixels`.

        Raises GlobalContextError if tiles would not reproduce the untiled result.
        """
        if self.tile_layout is None:
            raise tiling.GlobalContextError
        tile_pixels = max(tile_pixels, tiling.MIN_TILE_PIXELS)
        with self._inference_scope():
            forward = self._bind_conditioning(image, smooth)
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
            return tiling.measure_tile_layout(self._bind_conditioning(dark_noise), self.network)

    def _check_indexable(self, inputs: Iterable[tuple[Item, Image]]) -> Iterator[tuple[Item, Image]]:
        for item, image in inputs:
            try:
                self.memory_estimator.check_indexable(count_pixels(image))
            except UserError as error:
                raise UserError(f"cannot enhance {item}: {error}") from None
            yield item, image

    @contextlib.contextmanager
    def _inference_scope(self) -> Iterator[None]:
        with torch.no_grad(), disable_cudnn_benchmark(), use_precision(self.device):
            yield

    def _upload_array(self, pixels: np.ndarray) -> Tensor:
        return upload_images([pixels], self.device)

    def _compute_conditioning(self, image: np.ndarray) -> Outputs:
        return self.network.compute_array_conditioning(image, self._upload_array)

    def _bind_conditioning(self, image: np.ndarray, smooth: Smooth = skip_smoothing) -> tiling.Forward:
        """Return a forward function for parts of `image`, conditioned on all of it."""
        conditioning = smooth(self._compute_conditioning(image))

        def run_tile(pixels: np.ndarray) -> Tensor:
            output = self.network(self._upload_array(pixels), **conditioning)
            check_finite(compute_finite_flags(output))
            return output

        return run_tile

    def _choose_tile_pixels(self, image: np.ndarray) -> int | None:
        """Return None if the image fits in the memory budget untiled."""
        height, width = (max(side, tiling.ALIGNMENT) for side in image.shape[:2])  # a network may pad it
        with self._inference_scope():
            capacity = self.memory_estimator.count_fitting_pixels(height * width)
        if height * width <= max(capacity, tiling.MIN_TILE_PIXELS):
            return None
        if self.device.type != "cpu":
            return capacity
        return min(capacity, max(_CPU_TILE_PIXELS, int(_CPU_TILE_BUDGET_FRACTION * capacity)))

    def _run_over_budget(
        self, image: np.ndarray, tile_pixels: int, progress_callback: ProgressCallback, smooth: Smooth
    ) -> np.ndarray:
        """Run in tiles. A network with global context runs untiled instead, and may exceed a default budget."""
        with contextlib.suppress(tiling.GlobalContextError):
            return self.run_tiled(image, tile_pixels, progress_callback, smooth)
        pixel_count = math.prod(max(side, tiling.ALIGNMENT) for side in image.shape[:2])  # a network may pad it
        with self._inference_scope():
            self.memory_estimator.check_untiled_pass(pixel_count, may_exceed_budget=self.has_default_budget)
            output = self._bind_conditioning(image, smooth)(image)
        progress_callback(1)
        return quantize_images(output, get_intermediate_dtype(image))[0].cpu().numpy()

    def _finish_array(
        self, image: np.ndarray | None, outcome: Outcome, progress_callback: ProgressCallback, smooth: Smooth
    ) -> np.ndarray | UserError | None:
        """Check the runner's outcome, or tile an image that was withheld from the runner."""
        failure = None if isinstance(outcome, Result) else outcome
        try:
            if isinstance(outcome, Result):
                check_finite(outcome.is_finite)
                progress_callback(1)
                return outcome.pixels
            if outcome is None and image is not None and (tile_pixels := self._choose_tile_pixels(image)) is not None:
                return self._run_over_budget(image, tile_pixels, progress_callback, smooth)
        except (UserError, torch.OutOfMemoryError) as error:
            failure = type(error)(*error.args)  # without the traceback, which holds the activations
        if isinstance(failure, torch.OutOfMemoryError):
            return UserError(f"{self.device} ran out of memory: free some, or pass a lower --memory")
        return failure
