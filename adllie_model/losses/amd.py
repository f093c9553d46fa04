"""Adaptive metric defence (Eq. 11-13)."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from adllie_arch.errors import UserError
from adllie_model.losses.vgg import FIRST_RELUS, VGGFeatures, VGGName, compute_feature_distance
from adllie_model.options import Count, NonNegative


def compute_margin_ratio(
    positive_distance: Tensor, negative_distance: Tensor, margin: Tensor, max_ratio: float = 10.0
) -> Tensor:
    """Return one term of Eq. 13.

    As published, the denominator falls to 1e-7 inside the margin. Flooring it at a fraction of the detached numerator
    changes nothing below `max_ratio`, and above it keeps a bounded gradient towards the reference.
    """
    denominator = (negative_distance - margin).clamp_min(0) + 1e-7
    return positive_distance / torch.maximum(denominator, positive_distance.detach() / max_ratio)


class AMDLoss(nn.Module):
    """The distance to the reference divided by the distance to the attacked reference, in VGG's feature space.

    A learnable eta is kept positive by learning its logarithm. It can lower the loss only by shrinking.
    `max_samples` limits VGG to the first samples of each batch, as it can cost more than the network.
    `layers` defaults to relu1_1 to relu5_1. A ratio above `max_ratio` has its denominator floored.
    """

    def __init__(
        self,
        loss_weight: NonNegative = 0.01,
        network: VGGName = "vgg19",
        weights: str | None = None,
        layers: Annotated[tuple[str, ...], Field(min_length=1)] = FIRST_RELUS,
        eta: NonNegative = 0.1,
        learnable_eta: bool = False,
        max_ratio: Annotated[float, Field(ge=1)] = 10.0,
        max_samples: Count | None = None,
    ) -> None:
        super().__init__()
        if learnable_eta and float(eta) <= 0:
            raise UserError(f"learnable_eta requires eta > 0, got {eta}: raise eta, or remove learnable_eta")
        self.loss_weight, self.max_ratio, self.fixed_eta = float(loss_weight), float(max_ratio), float(eta)
        self.log_eta = nn.Parameter(torch.tensor(math.log(self.fixed_eta))) if learnable_eta else None
        self.max_samples = max_samples
        self.vgg = VGGFeatures(network, layers, weights)

    @property
    def eta(self) -> Tensor | float:
        return self.fixed_eta if self.log_eta is None else self.log_eta.exp()

    def forward(self, output: Tensor, reference: Tensor, negative: Tensor, noise: Tensor) -> Tensor:
        """`noise` is (B, 2): the physical (k, sigma) that was added to each negative."""
        output, reference, negative, noise = (x[: self.max_samples] for x in (output, reference, negative, noise))
        margin = self.eta * noise.norm(dim=1)
        with torch.no_grad():
            target_features = [features.chunk(2) for features in self.vgg(torch.cat([reference, negative]))]
        ratios = [
            compute_margin_ratio(
                compute_feature_distance(anchor, positive),
                compute_feature_distance(anchor, attacked),
                margin,
                self.max_ratio,
            )
            for anchor, (positive, attacked) in zip(self.vgg(output), target_features, strict=True)
        ]
        return self.loss_weight * torch.stack(ratios).sum(0).mean()
