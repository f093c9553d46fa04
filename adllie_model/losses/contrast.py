"""CWNet's contrastive term, and the degraded references that are its negatives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.layers.basic import compute_box_mean, compute_luma, gaussian_blur
from adllie_arch.precision import float32
from adllie_model.losses.vgg import VGGFeatures, VGGName, compute_feature_distance
from adllie_model.options import NonNegative
from adllie_model.pds import AttackParameters
from adllie_model.pds.random import SEED_COUNT, sample_normal, sample_uniform


def shift_hsv(image: Tensor, turns: Tensor, saturation_shift: Tensor) -> Tensor:
    value = image.amax(1, keepdim=True)
    chroma = value - image.amin(1, keepdim=True)
    red, green, blue = (image / chroma.clamp_min(1e-8)).split(1, 1)
    green_or_blue_hue = torch.where(image[:, 1:2] == value, blue - red + 2, red - green + 4)
    hue = torch.where(image[:, :1] == value, green - blue, green_or_blue_hue) + 6 * turns  # in sixths of a turn
    saturation = (chroma / value.clamp_min(1e-8) + saturation_shift).clamp(0, 1)
    sector = torch.cat([hue + 5, hue + 3, hue + 1], 1) % 6
    return value * (1 - saturation * torch.minimum(sector, 4 - sector).clamp(0, 1))


def _apply_box_filter(image: Tensor) -> Tensor:
    return compute_box_mean(image, 1)


def apply_guided_filter(image: Tensor, guide: Tensor, eps: float = 0.01) -> Tensor:
    mean, guide_mean = _apply_box_filter(image), _apply_box_filter(guide)
    covariance = _apply_box_filter(image * guide) - mean * guide_mean
    slope = covariance / (_apply_box_filter(guide.square()) - guide_mean.square() + eps)
    return _apply_box_filter(slope) * guide + _apply_box_filter(mean - slope * guide_mean)


@float32
def distort_colours(image: Tensor, seed: Tensor) -> Tensor:
    """Randomly distort the colours. Upstream's ranges are in OpenCV's 8-bit units, where a turn of hue is 180."""
    *shifts, blur, size, noisy, variance = sample_uniform(seed, 9, 1, 1, 1).unbind(1)
    hue, saturation, red, green, blue = (2 * shift - 1 for shift in shifts)
    image = shift_hsv(image, hue * 60 / 180, saturation * 80 / 255)
    image = (image + torch.cat([80 * red, 160 * green, 160 * blue], 1) / 255).clamp(0, 1)
    narrow, wide = (gaussian_blur(F.pad(image, [n // 2] * 4, "replicate"), n, s) for n, s in ((3, 0.8), (5, 1.1)))
    image = torch.where(blur < 0.3, torch.where(size < 0.5, narrow, wide), image)
    deviation = (noisy < 0.5) * (20 + 40 * variance).sqrt() / 255
    return (image + deviation * sample_normal(seed + SEED_COUNT, *image.shape[1:])).clamp(0, 1)


@float32
def darken_illumination(image: Tensor, seed: Tensor) -> Tensor:
    """Randomly darken and add noise. The brightest channel replaces upstream's precomputed LIME map as the guide."""
    gamma, deviation = sample_uniform(seed, 2, 1, 1, 1).unbind(1)
    illumination = apply_guided_filter(compute_luma(image), image.amax(1, keepdim=True)).clamp_min(0)
    noise = (0.03 + 0.05 * deviation) * sample_normal(seed + SEED_COUNT, *image.shape[1:])
    return (image * (illumination + 1e-7) ** (1 + 3 * gamma) + noise).clamp(0, 1)


class CausalContrastLoss(nn.Module):
    """The distance to the reference, over the mean distance to the input and two negatives per other reference."""

    batch_keys = ("lq", "others", "draws")

    def __init__(self, loss_weight: NonNegative = 0.01, network: VGGName = "vgg16", weights: str | None = None) -> None:
        super().__init__()
        self.loss_weight = float(loss_weight)
        self.vgg = VGGFeatures(network, ["relu3_3"], weights, normalize=False)

    def forward(self, prediction: Tensor, target: Tensor, lq: Tensor, others: Tensor, draws: Tensor) -> Tensor:
        seed, negatives = AttackParameters(draws).negative.seed.long(), [lq]
        for other in others.unbind(1):
            for degrade in (distort_colours, darken_illumination):  # each takes two seeds above those that PDS uses
                negatives.append(degrade(other, seed + 2 * len(negatives) * SEED_COUNT))
        (anchor,) = self.vgg(prediction)
        positive_distance, *negative_distances = (
            compute_feature_distance(anchor, self.vgg(image)[0]).mean() for image in (target, *negatives)
        )
        return self.loss_weight * positive_distance / (torch.stack(negative_distances).mean() + 1e-7)
