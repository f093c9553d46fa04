"""Eq. 14, from a batch to its loss: attack, estimate the noise, enhance, compare."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs
from adllie_arch.errors import UserError
from adllie_arch.regions import compile_region
from adllie_model.losses import AMDLoss, NoiseConsistencyLoss
from adllie_model.losses.defence import compute_defence_losses
from adllie_model.losses.reference_free import ReferenceFreeLoss
from adllie_model.pds import AttackParameters
from adllie_model.training.batch import Batch, apply_mixup

_DEFAULT_ATTACK_PROBABILITY = 0.5


class LossTerm(nn.Module):
    """A reconstruction loss, summed over the network outputs in `output_names`.

    A loss with a `batch_keys` attribute also receives those tensors of the batch, as keywords.
    """

    def __init__(self, loss: nn.Module, output_names: Sequence[str] = ("image",)) -> None:
        super().__init__()
        self.loss, self.output_names = loss, list(output_names)
        self.batch_keys = list(getattr(loss, "batch_keys", ()))

    def forward(self, outputs: Outputs, targets: Outputs, batch: Batch) -> Tensor:
        if isinstance(self.loss, ReferenceFreeLoss):
            return self.loss(*({**batch, **outputs}[name] for name in self.loss.argument_names))
        values = []
        for name in self.output_names:
            value = self.loss(outputs[name], targets[name], **{key: batch[key] for key in self.batch_keys})
            # BasicSR's PerceptualLoss returns (content, style), either of which may be None.
            values += [part for part in value if part is not None] if isinstance(value, tuple) else [value]
        return torch.stack(values).sum()


def augment_pair(
    batch: Batch, attacks: AttackParameters, attack_probability: float, suffix: str = ""
) -> tuple[Tensor, Tensor]:
    """Return the input and the reference after mixup and the input attack. `suffix` selects another pair of keys."""
    image, reference = apply_mixup(batch, "lq" + suffix), apply_mixup(batch, "gt" + suffix)
    if "attacked" in batch:
        return image, reference
    return attacks.degrade_pair(image, reference, attack_probability)


class Objective(nn.Module):
    """Contains every trainable parameter, so that a single module is compiled and wrapped by DDP.

    The forward pass has no host synchronization, no branch on a tensor's value and no random state.
    """

    def __init__(
        self,
        network: Backbone,
        terms: Mapping[str, LossTerm],
        consistency: NoiseConsistencyLoss | None = None,
        metric: AMDLoss | None = None,
        attack_probability: float | None = None,
        physical: bool = True,
    ) -> None:
        """Raises UserError if the losses cannot train all of `network`. `terms` are the reconstruction losses.

        `attack_probability` defaults to 0.5 with the defence, else 0. Without `physical`, noise is added in sRGB.
        """
        super().__init__()
        if not terms and not metric:
            raise UserError("train has no loss on the enhanced image: add pixel_opt")
        if consistency and not network.predicts_noise:
            raise UserError("train.consist_opt needs a noise predictor: use a Plus network that has one, or remove it")
        if network.predicts_noise and not network.uses_noise_estimate and not consistency:  # DDP would fail
            raise UserError(
                "nothing trains the noise predictor: add train.consist_opt, or predictor to network_g.without"
            )
        if attack_probability is None:
            attack_probability = _DEFAULT_ATTACK_PROBABILITY if network.has_defence else 0.0
        self.network = network
        self.terms = nn.ModuleDict(terms)
        self.consistency = consistency and consistency.select_supported_terms(network, "train.consist_opt")
        self.metric, self.attack_probability, self.physical = metric, attack_probability, physical

    def forward(self, batch: Batch) -> tuple[Tensor, Outputs]:
        """Return the total loss, and the detached values to log: each term, and the noise estimate."""
        image, reference, conditioning, auxiliary_losses = self._prepare_inputs(batch)
        outputs = self.network.outputs(image, **conditioning)
        return self._compute_losses(batch, image, reference, conditioning, outputs, auxiliary_losses)

    @compile_region
    def _prepare_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Outputs, Outputs]:
        """Return the augmented pair, the network's conditioning, and its own losses."""
        attacks = AttackParameters.from_batch(batch, self.physical)
        frames = image, reference = augment_pair(batch, attacks, self.attack_probability)
        if "lq_frame" in batch:
            frames = augment_pair(batch, attacks, self.attack_probability, "_frame")
        auxiliary_losses, conditioning = self.network.compute_auxiliary_losses(*frames, attacks.uniform_sample)
        conditioning |= self.network.hints(self.network.preprocess_input(image, conditioning), reference)
        if self.consistency:
            with torch.no_grad():  # only the consistency loss trains the predictor
                conditioning["estimate"] = self.network.estimate_noise(image)
        return image, reference, conditioning, auxiliary_losses

    @compile_region
    def _compute_losses(
        self,
        batch: Batch,
        image: Tensor,
        reference: Tensor,
        conditioning: Outputs,
        outputs: Outputs,
        auxiliary: Outputs,
    ) -> tuple[Tensor, Outputs]:
        attacks = AttackParameters.from_batch(batch, self.physical)
        targets = self.network.targets(self.network.preprocess_input(image, conditioning), reference)
        losses = {name: term(outputs, targets, {**batch, "lq": image}) for name, term in self.terms.items()}
        defence_losses, consistency_terms = compute_defence_losses(
            self.network, self.consistency, self.metric, attacks, image, outputs, reference
        )
        losses |= auxiliary | defence_losses
        total = torch.stack(list(losses.values())).sum()

        log_tensors = {"l_total": total, **losses, **consistency_terms}
        if "estimate" in outputs:
            log_tensors["estimate"] = outputs["estimate"]
        return total, {name: value.detach() for name, value in log_tensors.items()}
