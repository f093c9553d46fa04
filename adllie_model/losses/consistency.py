"""The noise predictor's loss (Eq. 4-8), with dark supervision."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone
from adllie_arch.defence.predictor import noise_to_unit, unit_to_noise
from adllie_arch.errors import UserError
from adllie_model.options import NonNegative


class NoiseConsistencyLoss(nn.Module):
    """A sum of squared errors on the predictor's log scale, one for each term that is enabled.

    normal: the attacked reference has the noise that was injected (Eq. 4).
    low: perturbing the input keeps its k and adds to its read variance (Eq. 7).
    dark: a darkened, attacked reference has the noise that was injected. Without this term, which the paper lacks,
    the estimate on real photos drifts to the ends of its range, where Eq. 7 holds trivially.
    """

    def __init__(self, loss_weight: NonNegative = 0.5, normal: bool = True, low: bool = True, dark: bool = True):
        super().__init__()
        self.loss_weight = float(loss_weight)
        enabled = {"normal": normal, "low": low, "dark": dark}
        self.active_terms = [name for name in enabled if enabled[name]]
        if not self.active_terms:
            raise UserError("normal, low and dark are all false: enable one, or set loss_weight to 0")

    def select_supported_terms(self, network: Backbone, name: str) -> "NoiseConsistencyLoss":
        """Return this loss without the terms that `network`'s predictor omits. `name` is for the error message."""
        terms = self.active_terms
        if network.supports_low_consistency:
            return self
        if terms == ["low"]:
            raise UserError(f"{name} has only low, which predictor: cells omits: enable normal or dark")
        return NoiseConsistencyLoss(self.loss_weight, "normal" in terms, False, "dark" in terms)

    def compute_terms(self, estimates: Mapping[str, Tensor], injected: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the weighted terms.

        For each term, `estimates` has the predictor's (B, 2) output for that term's image and `injected` the physical
        (k, sigma) that was added to it. `estimates["input"]` is the output for the unperturbed input.
        """
        terms = {}
        for name in self.active_terms:
            noise = injected[name]
            if name == "low":
                shot, read = unit_to_noise(estimates["input"].detach()).unbind(1)
                noise = torch.stack([shot, torch.hypot(read, noise[:, 1])], 1)
            terms[name] = self.loss_weight * F.mse_loss(estimates[name], noise_to_unit(noise))
        return terms

    def forward(self, estimates: Mapping[str, Tensor], injected: Mapping[str, Tensor]) -> Tensor:
        return torch.stack(list(self.compute_terms(estimates, injected).values())).sum()
