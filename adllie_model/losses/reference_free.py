"""The losses of Zero-DCE (Guo et al., CVPR 2020) and SCI (Ma et al., CVPR 2022), which need no reference.

Where a paper and its authors' code differ, these follow the code, which trained the published weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.layers.basic import compute_luma
from adllie_arch.precision import float32
from adllie_model.options import Count, Fraction, NonNegative, Positive

# Half of a 5 x 5 window, as (rows, columns). The other half has the same pairs of pixels.
_NEIGHBOUR_OFFSETS = [(row, column) for row in range(3) for column in range(-2, 3) if (row, column) > (0, 0)]


class ReferenceFreeLoss(nn.Module):
    """Takes the (B, C, H, W) tensors in `argument_names`: outputs of the network, or its input `lq`."""

    argument_names: tuple[str, ...] = ("image",)

    def __init__(self, loss_weight: NonNegative = 1.0) -> None:
        super().__init__()
        self.loss_weight = float(loss_weight)

    def compute_error(self, *tensors: Tensor) -> Tensor:
        raise NotImplementedError

    @float32
    def forward(self, *tensors: Tensor) -> Tensor:
        return self.loss_weight * self.compute_error(*tensors).mean()


def _pool_intensity(image: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(image.mean(1, keepdim=True), min(side, *image.shape[2:]))


class SpatialConsistencyLoss(ReferenceFreeLoss):
    """The squared change, from the input, of the contrast between each 4 x 4 region and its four neighbours."""

    argument_names = ("image", "lq")

    def compute_error(self, *tensors: Tensor) -> Tensor:
        change = _pool_intensity(tensors[0] - tensors[1], 4)
        padded = F.pad(change, (1, 1, 1, 1))
        neighbours = padded[..., :-2, 1:-1], padded[..., 2:, 1:-1], padded[..., 1:-1, :-2], padded[..., 1:-1, 2:]
        return (torch.stack(neighbours) - change).square().sum(0)


class ExposureControlLoss(ReferenceFreeLoss):
    """The squared distance of each region's mean from `level`. The paper has the absolute distance."""

    def __init__(self, loss_weight: NonNegative = 1.0, level: Fraction = 0.6, patch_size: Count = 16) -> None:
        super().__init__(loss_weight)
        self.level, self.patch_size = level, patch_size

    def compute_error(self, *tensors: Tensor) -> Tensor:
        return (_pool_intensity(tensors[0], self.patch_size) - self.level).square()


class ColourConstancyLoss(ReferenceFreeLoss):
    """The L2 norm of the three squared differences between an image's channel means. The paper has their sum."""

    def compute_error(self, *tensors: Tensor) -> Tensor:
        means = tensors[0].mean((2, 3))
        return torch.linalg.vector_norm((means - means.roll(1, 1)).square(), dim=1)  # has a gradient at 0, unlike sqrt


class CurveSmoothnessLoss(ReferenceFreeLoss):
    """The squared gradient of Zero-DCE's curve coefficients, summed over the channels."""

    argument_names = ("curves",)

    def compute_error(self, *tensors: Tensor) -> Tensor:
        (curves,) = tensors
        return 2 * curves.shape[1] * (curves.diff(dim=2).square().mean() + curves.diff(dim=3).square().mean())


class IlluminationFidelityLoss(ReferenceFreeLoss):
    """The mean squared difference between the illumination and the input of each of SCI's stages, summed over them."""

    argument_names = ("illuminations", "stage_inputs")

    def compute_error(self, *tensors: Tensor) -> Tensor:
        return (tensors[0] - tensors[1]).square() * (tensors[0].shape[1] // 3)


class IlluminationSmoothnessLoss(ReferenceFreeLoss):
    """The L1 distance of each stage's illumination from its 24 neighbours, weighted by their similarity in YCbCr.

    The authors' code converts a reshaped buffer to YCbCr, which mixes pixels. At its `sigma` the weights are near 1.
    """

    argument_names = ("illuminations", "stage_inputs")

    def __init__(self, loss_weight: NonNegative = 1.0, sigma: Positive = 10.0) -> None:
        super().__init__(loss_weight)
        self.sigma = sigma

    def compute_error(self, *tensors: Tensor) -> Tensor:
        illumination, guide = (tensor.contiguous().view(-1, 3, *tensor.shape[2:]) for tensor in tensors)
        luma = compute_luma(guide)
        guide = torch.cat([luma, 0.564 * (guide[:, 2:] - luma), 0.713 * (guide[:, :1] - luma)], 1)
        terms = []
        for offset in _NEIGHBOUR_OFFSETS:
            weight = (_subtract_shifted(guide, *offset).square().sum(1) / (-2 * self.sigma**2)).exp()
            terms.append((weight * _subtract_shifted(illumination, *offset).abs().sum(1)).mean())
        return 2 * (tensors[0].shape[1] // 3) * torch.stack(terms).sum()


def _subtract_shifted(image: Tensor, rows: int, columns: int) -> Tensor:
    """Return the difference of every two pixels that are `rows` >= 0 and `columns` apart."""
    (height, width), left, right = image.shape[2:], max(columns, 0), max(-columns, 0)
    return image[..., rows:, left : width - right] - image[..., : height - rows, right : width - left]
