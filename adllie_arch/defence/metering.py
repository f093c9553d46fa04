"""The mixin that `meter=True` adds to a Plus network: the meter before it, and a refinement after it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs
from adllie_arch.cpu.dispatch import disable_patching_if_hooked
from adllie_arch.cpu.patches import in_patches
from adllie_arch.errors import UserError
from adllie_arch.exposure import TYPICAL_MEAN, Meter, apply_gain, compute_exposure_loss, sample_pixels
from adllie_arch.layers.basic import compute_box_mean, conv
from adllie_arch.precision import float32

_BLUR_RADIUS = 4  # pixels


class Refinement(nn.Module):
    """Refines a network's result, conditioned on the gain and the mean colour of the whole frame.

    A briefly trained network blurs clean photos and desaturates rare colours. So the high- and low-frequency parts of
    its residual are gated per pixel, and a colour correction is added. The attribute names are state-dict keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self.context = nn.Linear(7, 32)
        self.local = conv(6, 32, 1, bias=False)
        self.decide = conv(32, 5, 1)
        for parameter in self.decide.parameters():
            nn.init.zeros_(parameter)

    @float32
    def forward(self, brightened: Tensor, result: Tensor, reading: Tensor, estimate: Tensor) -> Tensor:
        """The change to `brightened` grows with the gain, and is zero at a gain of 1."""
        log_gain, means = reading[:, :1], reading[:, 1:]
        level = means.mean(1, keepdim=True)
        features = [log_gain - 3, 10 * (means - level), 5 * (level - TYPICAL_MEAN), 8 * (estimate - 0.35)]
        context = self.context(torch.cat(features, 1))[..., None, None]
        strength = (1 - (-log_gain).exp())[..., None, None]

        def refine_patch(brightened: Tensor, result: Tensor) -> Tensor:
            coarse = compute_box_mean(result - brightened, _BLUR_RADIUS)
            fine = result - brightened - coarse
            hidden = F.silu(self.local(4 * torch.cat([brightened + fine - 0.5, coarse], 1)) + context)
            colour, fine_gate, coarse_gate = self.decide(hidden).split([3, 1, 1], 1)
            residual = (fine_gate + 2).sigmoid() * fine + (coarse_gate - 2).sigmoid() * coarse + 0.2 * colour
            return brightened + strength * residual

        return in_patches(refine_patch, brightened, result, halo=_BLUR_RADIUS)


class Metered(Backbone):
    """Precedes the class of a Plus network. A call also takes an optional `reading`."""

    defence: Any
    meters_exposure = uses_noise_estimate = True

    def compute_auxiliary_losses(self, frame: Tensor, reference: Tensor, uniform: Tensor) -> tuple[Outputs, Outputs]:
        losses, conditioning = super().compute_auxiliary_losses(frame, reference, uniform)
        reading, loss = compute_exposure_loss(self.defence.meter, frame, reference, uniform)
        return {**losses, "l_exposure": loss}, {**conditioning, "reading": reading}

    def preprocess_input(self, image: Tensor, conditioning: Outputs) -> Tensor:
        return apply_gain(image, conditioning["reading"][:, 0])

    def get_unclipped_parameters(self) -> list[nn.Parameter]:
        return [*super().get_unclipped_parameters(), *self.defence.meter.parameters()]

    def compute_conditioning(self, image: Tensor) -> Outputs:
        return super().compute_conditioning(image) | {"reading": self.defence.meter(image)}

    def compute_array_conditioning(self, pixels: np.ndarray, to_batch: Callable[[np.ndarray], Tensor]) -> Outputs:
        reading = self.defence.meter(to_batch(sample_pixels(pixels)))
        return super().compute_array_conditioning(pixels, to_batch) | {"reading": reading}

    def outputs(self, image: Tensor, **conditioning: Tensor) -> Outputs:
        estimate = conditioning.pop("estimate") if "estimate" in conditioning else self.estimate_noise(image)
        reading = conditioning.pop("reading") if "reading" in conditioning else self.defence.meter(image)
        # Padded here, so that the refinement receives the same input as in an exported network.
        brightened = self.pad(apply_gain(image, reading[:, 0]))
        outputs = super().outputs(brightened, estimate=estimate, **conditioning)
        with disable_patching_if_hooked(self, image):
            refined = self.defence.grade(brightened, outputs["image"], reading, estimate)
        return {**outputs, "image": refined[..., : image.shape[-2], : image.shape[-1]]}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle cannot find a derived class by its name, so store the class that it derives from."""
        return _allocate_metered, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _derive_metered_class(plus_class: type) -> Any:
    return type(plus_class.__name__, (Metered, plus_class), {"__module__": plus_class.__module__})


def _allocate_metered(plus_class: type) -> Metered:
    return object.__new__(_derive_metered_class(plus_class))


def attach_meter(network: Any) -> None:
    """Add the meter's weights to a Plus network, and make it an instance of `Metered`."""
    if network.scale != 1:
        raise UserError(f"meter requires a network of scale 1, got {network.scale}: remove meter")
    network.defence.meter, network.defence.grade = Meter(), Refinement()
    if not isinstance(network, Metered):  # it already is, if built by `type(metered_network)(...)`
        network.__class__ = _derive_metered_class(network.__class__)
