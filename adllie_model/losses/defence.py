"""The two losses that the defence adds in Eq. 14, for the training objective and for a user's own loop."""

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from adllie_arch.backbone import Backbone, Outputs
from adllie_arch.errors import UserError
from adllie_arch.precision import promote_to_float32
from adllie_model.losses.amd import AMDLoss
from adllie_model.losses.consistency import NoiseConsistencyLoss
from adllie_model.losses.reconstruction import apply_display_gain
from adllie_model.options import Count, validate_value
from adllie_model.pds import PDS, AttackParameters
from adllie_model.pds.sampling import create_generator
from adllie_model.pds.validation import check_image, check_tensor


def brighten_image(network: Backbone, image: Tensor, reference: Tensor) -> Tensor:
    """AMD and the predictor's examples need normal light, which a target at the input's exposure lacks."""
    return apply_display_gain(image, reference) if network.needs_tone_mapping else image


def _estimate_noise_batched(network: Backbone, images: Outputs) -> Outputs:
    """Call the predictor once for each image shape, as its kernels are too small to saturate a GPU."""
    names_by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, image in images.items():
        names_by_shape.setdefault(tuple(image.shape), []).append(name)
    estimates: Outputs = {}
    for names in names_by_shape.values():
        predicted = network.estimate_noise(torch.cat([images[name] for name in names]))
        estimates |= dict(zip(names, predicted.chunk(len(names)), strict=True))
    return estimates


def compute_defence_losses(
    network: Backbone,
    consistency: NoiseConsistencyLoss | None,
    metric: AMDLoss | None,
    attacks: AttackParameters,
    image: Tensor,
    outputs: Outputs,
    reference: Tensor,
) -> tuple[Outputs, Outputs]:
    """Return the weighted losses, and the terms that `l_consist` sums, both by log key.

    `outputs` has the network's "image" for the input `image`, and its "estimate" if `consistency` is set.
    """
    losses: Outputs = {}
    terms: Outputs = {}
    if not consistency and not metric:
        return losses, terms
    lit_reference = brighten_image(network, reference, reference)
    negative = attacks.make_negative(lit_reference)
    if consistency:
        image_factories = {
            "normal": lambda: negative,
            "low": lambda: attacks.perturb_image(image),
            "dark": lambda: attacks.darken_image(lit_reference),
        }
        images = {name: image_factories[name]() for name in consistency.active_terms}
        estimates = {**_estimate_noise_batched(network, images), "input": outputs["estimate"]}
        injected = {"normal": attacks.negative.noise, "low": attacks.perturbation.noise, "dark": attacks.dark.noise}
        terms = {f"l_consist_{name}": term for name, term in consistency.compute_terms(estimates, injected).items()}
        losses["l_consist"] = torch.stack(list(terms.values())).sum()
    if metric:
        lit_output = brighten_image(network, outputs["image"], reference)
        losses["l_metric"] = metric(lit_output, lit_reference, negative, attacks.negative.noise)
    return losses, terms


def _find_backbone(network: nn.Module) -> Backbone:
    """Look inside wrappers such as DDP and `torch.compile`. Any other module gets the defaults of `Backbone`."""
    if not isinstance(network, nn.Module):
        raise UserError(f"network must be a module, got {type(network).__name__}: pass the network first")
    return next((module for module in network.modules() if isinstance(module, Backbone)), None) or Backbone()


def _check_batches(**batches: Tensor) -> None:
    for name, batch in batches.items():
        check_tensor(batch)
        if batch.ndim != 4 or batch.shape[1] != 3 or not batch.is_floating_point():
            raise UserError(f"{name} must be floating-point (B, 3, H, W), got {batch.dtype} {tuple(batch.shape)}")
    image, output, reference = batches.values()
    if output.shape != reference.shape or len(image) != len(output):
        shapes = ", ".join(f"{name} {tuple(batch.shape)}" for name, batch in batches.items())
        raise UserError(f"output must have the shape of reference and the batch size of image, got {shapes}")
    check_image(image)
    check_image(reference)


class DefenceLoss(nn.Module):
    """The consistency loss plus AMD, to add to a reconstruction loss: `loss(network, image, output, reference)`.

    `consistency` and `amd` are each True for the paper's settings, False to omit the loss, or a configured module.
    `pds` has the distributions of the attacks, which follow `torch.manual_seed`. `levels` is the largest value of the
    training files: attacked images are rounded as those are.
    """

    def __init__(
        self,
        consistency: NoiseConsistencyLoss | bool = True,
        amd: AMDLoss | bool = True,
        pds: PDS | None = None,
        levels: int = 255,
    ) -> None:
        super().__init__()
        for name, value, loss_class in (("consistency", consistency, NoiseConsistencyLoss), ("amd", amd, AMDLoss)):
            if not isinstance(value, bool | loss_class):
                raise UserError(f"{name} must be a bool or {loss_class.__name__}, got {type(value).__name__}")
        if not consistency and not amd:
            raise UserError("consistency and amd are both False: enable one")
        self.pds, self.levels = pds or PDS(), validate_value(Count, levels, "levels")
        self.consistency = NoiseConsistencyLoss() if consistency is True else consistency or None
        self.amd = AMDLoss() if amd is True else amd or None

    def compute_terms(self, network: nn.Module, image: Tensor, output: Tensor, reference: Tensor) -> Outputs:
        """Return the weighted losses `l_consist` and `l_metric`, each if enabled. Takes the arguments of `forward`."""
        backbone = _find_backbone(network)
        _check_batches(image=image, output=output, reference=reference)
        # A tv_tensors.Image becomes a plain tensor.
        image, reference = (promote_to_float32(batch.detach().as_subclass(Tensor)) for batch in (image, reference))
        outputs, consistency = {"image": output}, self.consistency
        if consistency:
            if not backbone.predicts_noise:
                raise UserError("network has no noise predictor: pass the result of defend(), or set consistency=False")
            consistency = consistency.select_supported_terms(backbone, "consistency")
            with torch.no_grad():
                outputs["estimate"] = backbone.estimate_noise(image)
        rng = create_generator()
        draws = default_collate([self.pds.sample_draws(rng, self.levels) for _ in range(len(image))])
        draws = {key: rows.to(image.device) for key, rows in draws.items()}
        attacks = AttackParameters.from_batch(draws, self.pds.physical)
        return compute_defence_losses(backbone, consistency, self.amd, attacks, image, outputs, reference)[0]

    def forward(self, network: nn.Module, image: Tensor, output: Tensor, reference: Tensor) -> Tensor:
        """Return the scalar loss. `output` is `network(image)`. The three tensors are RGB (B, 3, H, W) in [0, 1]."""
        return torch.stack(list(self.compute_terms(network, image, output, reference).values())).sum()
