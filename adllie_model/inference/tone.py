"""Applies the tone mapping to a network's result, in strips, on the network's device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adllie_arch import tone_mapping
from adllie_arch.cpu.patches import run_tasks
from adllie_arch.errors import UserError
from adllie_arch.tone_mapping.controls import DEFAULT_CONTROLS, ToneControls
from adllie_model.inference.forward import use_precision
from adllie_model.inference.smoothing import Smooth, skip_smoothing
from adllie_model.inference.transfer import quantize_images, upload_images, upload_tensor

_CPU_STRIP_PIXELS = 2**16  # fits in the cache
_GPU_STRIP_PIXELS = 2**22  # amortizes the kernel launches, in about 0.4 GB


@dataclass(frozen=True)
class ToneOptions:
    """`denoise` is the weight of the network's result against its input, ahead of the tone mapping."""

    controls: ToneControls = DEFAULT_CONTROLS
    denoise: float = 1.0
    locked_exposure: tuple[float, ...] | None = None  # from `measure_exposure`; by default each image has its own

    def __post_init__(self) -> None:
        if not 0 <= self.denoise <= 1:
            raise UserError(f"denoise must be from 0 to 1, got {self.denoise}")


DEFAULT_TONE = ToneOptions()


def sample_array(pixels: np.ndarray) -> np.ndarray:
    """Return the pixels of (H, W, 3) that its thumbnail depends on."""
    return pixels[np.ix_(*(tone_mapping.compute_sample_indices(side).numpy() for side in pixels.shape[:2]))]


def measure_exposure(pixels: np.ndarray) -> tuple[float, ...]:
    """Return the `locked_exposure` of an (H, W, 3) sRGB reference."""
    device = torch.device("cpu")
    with use_precision(device):
        thumbnail = tone_mapping.compute_thumbnail(upload_images([sample_array(pixels)], device))
        return tuple(tone_mapping.estimate_exposure(thumbnail)[0].tolist())


def _build_parameters(images: Tensor, options: ToneOptions, smooth: Smooth) -> tone_mapping.ToneParameters:
    thumbnail = tone_mapping.compute_thumbnail(images)
    if options.locked_exposure is None:
        exposure = smooth({"tone_exposure": tone_mapping.estimate_exposure(thumbnail)})["tone_exposure"]
    else:
        exposure = upload_tensor(torch.tensor([options.locked_exposure], dtype=torch.float32), images.device)
    return tone_mapping.build_parameters(thumbnail, exposure, options.controls)


def _iterate_strips(height: int, row_pixels: int, device: torch.device) -> Iterator[slice]:
    row_count = max((_CPU_STRIP_PIXELS if device.type == "cpu" else _GPU_STRIP_PIXELS) // row_pixels, 1)
    return (slice(top, top + row_count) for top in range(0, height, row_count))


def tone_map_batch(inputs: Tensor, outputs: Tensor, options: ToneOptions, smooth: Smooth = skip_smoothing) -> Tensor:
    """Tone-map the network's (B, 3, H, W) `outputs` for `inputs`, without synchronizing with the device."""
    images = outputs.clamp(0, 1)
    if options.denoise != 1:
        images.lerp_(inputs.to(images.dtype), 1 - options.denoise)
    parameters, (batch_size, _, height, width) = _build_parameters(images, options, smooth), images.shape
    for rows in _iterate_strips(height, batch_size * width, images.device):
        strip = images[:, :, rows]
        strip.copy_(tone_mapping.apply_parameters(strip, parameters, (rows.start, 0), (height, width)))
    return images


def tone_map_array(
    image: np.ndarray,
    restored: np.ndarray,
    options: ToneOptions,
    device: torch.device,
    dtype: np.dtype,
    smooth: Smooth = skip_smoothing,
) -> np.ndarray:
    """Return `tone_map_batch` of (H, W, 3) arrays as `dtype`. Only one strip at a time is converted to float."""

    def upload_blend(before: np.ndarray, after: np.ndarray) -> Tensor:
        values = upload_images([after], device)
        if options.denoise != 1:
            values.lerp_(upload_images([before], device), 1 - options.denoise)
        return values.contiguous()

    def map_strip(rows: slice) -> None:
        strip = upload_blend(image[rows], restored[rows])
        strip = tone_mapping.apply_parameters(strip, parameters, (rows.start, 0), (height, width))
        torch.from_numpy(result[rows]).copy_(quantize_images(strip, dtype)[0])

    result, (height, width) = np.empty(image.shape, dtype), image.shape[:2]
    with use_precision(device):
        parameters = _build_parameters(upload_blend(sample_array(image), sample_array(restored)), options, smooth)
        run_tasks(map_strip, list(_iterate_strips(height, width, device)), use_workers=device.type == "cpu")
    return result
