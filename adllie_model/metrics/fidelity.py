"""PSNR and SSIM in tensor operations, which run on any device without a host synchronization."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from adllie_model.metrics.metric import Metric, describe_border, remove_border, require_size


def compute_gaussian_taps(size: int, sigma: float) -> list[float]:
    weights = [math.exp(-((index - size // 2) ** 2) / (2 * sigma**2)) for index in range(size)]
    return [weight / sum(weights) for weight in weights]


_SSIM_WINDOW_SIZE = 11
_SSIM_TAPS = compute_gaussian_taps(_SSIM_WINDOW_SIZE, sigma=1.5)
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2

# A strip fits the cache on a CPU, and bounds the memory on other devices.
_CPU_STRIP_PIXELS, _DEVICE_STRIP_PIXELS = 1 << 18, 1 << 22


def compute_luma(image: Tensor) -> Tensor:
    """Return full-range luma, (1, H, W). The sum is exact for 8-bit input, so all devices round it identically."""
    red, green, blue = image.float().split(1)
    return (299 * red).add_(green, alpha=587).add_(blue, alpha=114).div_(1000)


def compute_y_channel(image: Tensor) -> Tensor:
    """Return the Y of BT.601 YCbCr, (1, H, W) on 16 to 235."""
    return compute_luma(image).mul_(219 / 255).add_(16)


def apply_gaussian_filter(planes: Tensor, taps: Sequence[float]) -> Tensor:
    """Filter without padding. Shifted sums are faster than a convolution on a CPU, and never use TF32 on a GPU."""
    for axis in (-2, -1):
        length = planes.shape[axis] - len(taps) + 1
        total = planes.narrow(axis, 0, length) * taps[0]
        for offset in range(1, len(taps)):
            total.add_(planes.narrow(axis, offset, length), alpha=taps[offset])
        planes = total
    return planes


def _compute_local_moments(plane: Tensor) -> tuple[Tensor, Tensor]:
    """Return each window's squared mean and its variance. Centering avoids most of the float32 cancellation."""
    global_mean = plane.mean()
    centered = plane - global_mean
    mean = apply_gaussian_filter(centered, _SSIM_TAPS)
    variance = apply_gaussian_filter(centered.square_(), _SSIM_TAPS).addcmul_(mean, mean, value=-1)
    return mean.add_(global_mean).square_(), variance


def _compute_ssim_map(image: Tensor, reference: Tensor, clamp_contrast: bool) -> Tensor:
    """Expressed in the sum and the difference of the planes, SSIM needs four filters instead of five."""
    sum_mean2, sum_variance = _compute_local_moments(image + reference)
    difference_mean2, difference_variance = _compute_local_moments(image - reference)
    sum_mean2, sum_variance = sum_mean2.add_(2 * _C1), sum_variance.add_(2 * _C2)
    luminance = (sum_mean2 - difference_mean2).div_(sum_mean2.add_(difference_mean2))
    contrast = (sum_variance - difference_variance).div_(sum_variance.add_(difference_variance))
    return luminance.mul_(contrast.clamp_(min=0) if clamp_contrast else contrast)


def _compute_mean(maps: Iterator[Tensor]) -> Tensor:
    sums, counts = zip(*((values.sum(dtype=torch.float64), values.numel()) for values in maps), strict=True)
    return torch.stack(sums).sum() / sum(counts)


@dataclass(frozen=True)
class PixelwiseMetric(Metric):
    """A metric that averages a local comparison of aligned pixels."""

    crop_border: NonNegativeInt = 0

    def extract_planes(self, image: Tensor) -> Tensor:
        raise NotImplementedError

    def iterate_strips(self, image: Tensor, reference: Tensor, window_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pairs of planes in horizontal strips, which overlap so that each window lies in exactly one."""
        require_size(image, window_size + 2 * self.crop_border)
        pair = [remove_border(tensor, self.crop_border) for tensor in (image, reference)]
        strip_pixels = _CPU_STRIP_PIXELS if image.is_cpu else _DEVICE_STRIP_PIXELS
        row_count = max(strip_pixels // image.shape[2], 4 * window_size)
        for top in range(0, pair[0].shape[1] - window_size + 1, row_count):
            rows = slice(top, top + row_count + window_size - 1)
            image_planes, reference_planes = (self.extract_planes(tensor[:, rows].contiguous()) for tensor in pair)
            yield from zip(image_planes, reference_planes, strict=True)


@dataclass(frozen=True)
class _BasicSRCompatible(PixelwiseMetric):
    """Takes the options of BasicSR's `calculate_psnr` and `calculate_ssim`."""

    test_y_channel: bool = False
    input_order: Literal["HWC"] = "HWC"

    def extract_planes(self, image: Tensor) -> Tensor:
        return compute_y_channel(image) if self.test_y_channel else image.float()

    @property
    def channel_description(self) -> str:
        return "the Y of BT.601 YCbCr (16 to 235)" if self.test_y_channel else "RGB"


class PSNR(_BasicSRCompatible):
    @property
    def definition(self) -> str:
        return f"PSNR in dB on {self.channel_description}{describe_border(self.crop_border)}"

    def __call__(self, image: Tensor, reference: Tensor) -> Tensor:
        strips = self.iterate_strips(image, reference, window_size=1)
        return 10 * torch.log10(255**2 / _compute_mean((first - second).square_() for first, second in strips))


class SSIM(_BasicSRCompatible):
    @property
    def definition(self) -> str:
        border = describe_border(self.crop_border)
        return f"SSIM on {self.channel_description}, 11x11 Gaussian window, as BasicSR's{border}"

    def __call__(self, image: Tensor, reference: Tensor) -> Tensor:
        strips = self.iterate_strips(image, reference, _SSIM_WINDOW_SIZE)
        return _compute_mean(_compute_ssim_map(*pair, clamp_contrast=False) for pair in strips)


class LumaSSIM(PixelwiseMetric):
    """The SSIM that the paper reports."""

    @property
    def definition(self) -> str:
        border = describe_border(self.crop_border)
        return f"SSIM on rounded luma, 11x11 Gaussian window, contrast term clamped at 0, as pyiqa's{border}"

    def extract_planes(self, image: Tensor) -> Tensor:
        return compute_luma(image).round_()

    def __call__(self, image: Tensor, reference: Tensor) -> Tensor:
        strips = self.iterate_strips(image, reference, _SSIM_WINDOW_SIZE)
        return _compute_mean(_compute_ssim_map(*pair, clamp_contrast=True) for pair in strips)
