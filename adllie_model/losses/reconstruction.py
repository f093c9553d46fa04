"""Losses between a prediction and its target, both (B, C, H, W), and the adapter of other losses to that call."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from adllie_arch.backbone import pad_to_multiple
from adllie_arch.errors import UserError
from adllie_arch.exposure import TYPICAL_MEAN
from adllie_arch.layers.basic import compute_luma, filter_separably, gaussian_blur
from adllie_arch.layers.fft import rfft2, to_polar
from adllie_arch.loading import load_network
from adllie_arch.networks.night_unet import CELL_SIZE, compute_local_mean, compute_local_scale
from adllie_arch.precision import float32
from adllie_model.losses.vgg import VGGFeatures, VGGName, compute_feature_distance
from adllie_model.options import Count, NonNegative, Positive


class _WeightedLoss(nn.Module):
    def __init__(self, loss_weight: NonNegative = 1.0, reduction: Literal["mean"] = "mean") -> None:
        super().__init__()
        self.loss_weight = float(loss_weight)

    def compute_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    @float32
    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return self.loss_weight * self.compute_error(prediction, target).mean()


class FFTLoss(_WeightedLoss):
    """Mean absolute difference of the real and imaginary parts of the unnormalised one-sided spectra."""

    def compute_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        return torch.stack(rfft2(prediction - target)).abs()


class AmplitudeLoss(_WeightedLoss):
    """Mean squared difference of the amplitudes of the unnormalised one-sided spectra."""

    def compute_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (to_polar(*rfft2(prediction))[0] - to_polar(*rfft2(target))[0]).square()


class ChromaLoss(_WeightedLoss):
    """Mean squared difference after subtracting each pixel's mean over channels.

    Where the exposure is wrong, the L1 gradient has the same sign in all channels, so it carries little about colour.
    """

    def compute_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        difference = prediction - target
        return (difference - difference.mean(1, keepdim=True)).square()


class EdgeLoss(_WeightedLoss):
    """Mean squared difference of the finest level of a Laplacian pyramid, with Burt and Adelson's kernel."""

    def compute_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        def blur(image: Tensor) -> Tensor:
            return filter_separably(F.pad(image, (2, 2, 2, 2), mode="replicate"), (0.05, 0.25, 0.4, 0.25, 0.05))

        difference = prediction - target
        upsampled = torch.zeros_like(difference)
        upsampled[..., ::2, ::2] = 4 * blur(difference)[..., ::2, ::2]
        return (difference - blur(upsampled)).square()


class SSIMLoss(_WeightedLoss):
    """1 - SSIM for each channel: range 1, an 11 x 11 Gaussian window of sigma 1.5, zero padding."""

    def compute_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        moments = torch.cat([prediction, target, prediction.square() + target.square(), prediction * target], 1)
        mean1, mean2, squares, product = gaussian_blur(F.pad(moments, (5, 5, 5, 5)), 11, 1.5).chunk(4, 1)
        cross, power = mean1 * mean2, mean1.square() + mean2.square()
        brightness = (2 * cross + 0.01**2) / (power + 0.01**2)
        return 1 - brightness * (2 * (product - cross) + 0.03**2) / (squares - power + 0.03**2)


class PSNRLoss(_WeightedLoss):
    """The negative PSNR of each image, on RGB or on BT.601 luma."""

    def __init__(self, loss_weight: NonNegative = 1.0, reduction: Literal["mean"] = "mean", toY: bool = False) -> None:
        super().__init__(loss_weight)
        self.uses_luma = toY

    def compute_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        difference = compute_luma(prediction - target) * 219 / 255 if self.uses_luma else prediction - target
        return 10 * (difference.square().mean((1, 2, 3)) + 1e-8).log10()


class VGGLoss(nn.Module):
    """The weighted sum of L1 distances between VGG features.

    `use_input_norm` and `range_norm` mean what they do in BasicSR's PerceptualLoss. The reduction "mean" averages
    over each layer's elements; "per_image_element" sums them and divides by the image's element count.
    `max_samples` is as in `AMDLoss`. `brighten` brings targets at the input's exposure to normal light, as AMD does.
    """

    def __init__(
        self,
        layer_weights: Annotated[Mapping[str, NonNegative], Field(min_length=1)],
        loss_weight: NonNegative = 1.0,
        network: VGGName = "vgg19",
        weights: str | None = None,
        use_input_norm: bool = True,
        range_norm: bool = False,
        reduction: Literal["mean", "per_image_element"] = "mean",
        max_samples: Count | None = None,
        brighten: bool = False,
    ) -> None:
        super().__init__()
        self.max_samples, self.brightens = max_samples, brighten
        self.layer_weights = [float(loss_weight) * float(weight) for weight in layer_weights.values()]
        self.range_norm, self.sums_elements = range_norm, reduction == "per_image_element"
        self.vgg = VGGFeatures(network, layer_weights, weights, use_input_norm)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction, target = prediction[: self.max_samples], target[: self.max_samples]
        if self.brightens:
            prediction, target = apply_display_gain(prediction, target), apply_display_gain(target, target)
        if self.range_norm:
            prediction, target = (prediction + 1) / 2, (target + 1) / 2
        terms = [
            weight
            * (first.numel() / prediction.numel() if self.sums_elements else 1)
            * compute_feature_distance(first, second).mean()
            for weight, first, second in zip(self.layer_weights, self.vgg(prediction), self.vgg(target), strict=True)
        ]
        return torch.stack(terms).sum()


def compute_display_gain(target: Tensor) -> Tensor:
    """Return the (B, 1, H, W) gain, at least 1, that would bring each region of `target` to a normal exposure."""
    scale = compute_local_scale(compute_local_mean(pad_to_multiple(target, CELL_SIZE)))
    return (TYPICAL_MEAN / scale[..., : target.shape[2], : target.shape[3]]).clamp_min(1)


def apply_display_gain(image: Tensor, target: Tensor) -> Tensor:
    """Brighten `image` by the mean display gain of `target`, and clip it."""
    return (image * compute_display_gain(target).mean((2, 3), keepdim=True)).clamp(0, 1)


class RelativeLoss(nn.Module):
    """log(1 + e / floor), where e is an image's RMS error after `compute_display_gain`.

    The gain gives shadows the weight that they have after tone mapping. The logarithm balances clean and noisy images.
    `blotch_weight` adds the squared chroma error of 8 x 8 cells, which is conspicuous but has little energy.
    """

    def __init__(self, loss_weight: NonNegative = 1.0, floor: Positive = 0.007, blotch_weight: NonNegative = 0) -> None:
        super().__init__()
        self.loss_weight, self.floor, self.blotch_weight = float(loss_weight), float(floor), float(blotch_weight)

    @float32
    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        difference = (output - target) * compute_display_gain(target)
        cells = F.avg_pool2d(difference, CELL_SIZE, ceil_mode=True)
        blotches = (cells - cells.mean(1, keepdim=True)).square().mean((1, 2, 3))
        errors = (difference.square().mean((1, 2, 3)) + self.blotch_weight * blotches + 1e-8).sqrt()
        return self.loss_weight * torch.log1p(errors / self.floor).mean()


class DistillationLoss(RelativeLoss):
    """`RelativeLoss` against the output of the frozen network `teacher`, a checkpoint or a packaged model's name."""

    batch_keys = ("lq",)

    def __init__(
        self, teacher: str, loss_weight: NonNegative = 1.0, floor: Positive = 0.007, blotch_weight: NonNegative = 0
    ) -> None:
        super().__init__(loss_weight, floor, blotch_weight)
        self.teacher = load_network(teacher).requires_grad_(False)

    def train(self, mode: bool = True) -> "DistillationLoss":
        return super().train(False)

    def forward(self, output: Tensor, target: Tensor, lq: Tensor) -> Tensor:  # type: ignore[override]
        with torch.no_grad():
            target = self.teacher(lq)
        return super().forward(output, target)


class PredictionLoss(nn.Module):
    """Calls a loss that takes no target, such as total variation."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return self.loss(prediction)


def adapt_loss(loss: nn.Module) -> nn.Module:
    """Return `loss` as a function of (prediction, target). Raises UserError if it requires other arguments."""
    name, function = type(loss).__name__, getattr(loss, "forward", loss)
    if not callable(function):
        raise UserError(f"{name} is not callable: register a module whose forward takes (prediction, target)")
    batch_keys = getattr(loss, "batch_keys", ())
    parameters = {key: value for key, value in inspect.signature(function).parameters.items() if key not in batch_keys}
    if "target_is_real" in parameters:
        raise UserError(f"{name} needs a discriminator, which ADLLIEModel does not train: remove it, or use SRGANModel")
    signature = inspect.Signature(list(parameters.values()))
    # The second parameter of BasicSR's WeightedTVLoss is an optional weight map, not a target.
    takes_weight_map = list(parameters)[1:2] in (["weight"], ["mask"])
    for argument_count in (1,) if takes_weight_map else (2, 1):
        try:
            signature.bind(*[None] * argument_count)
        except TypeError:
            continue
        return loss if argument_count == 2 else PredictionLoss(loss)
    raise UserError(f"{name} takes ({', '.join(parameters)}): use a loss of (prediction, target) or (prediction)")
