"""FDN (Tu et al., IEEE TIP 2025): LPNet predicts an exposure, MAR makes guides from it, and FDformer restores."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site, count_children
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError, suggest_alternative
from adllie_arch.layers.basic import compute_luma
from adllie_arch.networks.fdn.fdformer import TILE_SIZE, FDformer, build_layer_norm, make_prior
from adllie_arch.networks.fdn.lpnet import LPNet
from adllie_arch.networks.fdn.mar import MAR, build_pyramid

Variant = Literal["lolv1", "lolblur"]
Part = Literal["mar", "fdformer", "lpnet", "all"]
_PUBLISHED_DIM = {"lolv1": 24, "lolblur": 32}
_PART_MODULES = {"mar": ("net_a",), "fdformer": ("net_p", "norm1", "norm2", "norm3"), "lpnet": ("lpnet",)}
_GUIDES = ("guide1", "guide2", "guide3")
_MIN_BRIGHTNESS = 1e-6  # keeps a division by the brightness of a black image finite


def _compute_brightness(image: Tensor) -> Tensor:
    """Return the (B, 1) mean gray level, with upstream's weights."""
    return compute_luma(image, (0.2989, 0.587, 0.114)).mean((2, 3))


def _compute_ratio(image: Tensor, target_brightness: Tensor) -> Tensor:
    return _compute_brightness(image) / target_brightness.clamp_min(_MIN_BRIGHTNESS)


class FDN(Backbone):
    """Upstream's FDN together with its LPNet, which it keeps in another file and we keep under `lpnet.`.

    `variant` picks a published model, and its width unless `dim` is given. `train_part` freezes the other parts, so
    that each of upstream's three runs can start from the last one's checkpoint. The network then computes only:

        "mar"       "guide1" to "guide3", at full, half and quarter size; "image" is the first
        "fdformer"  "image"
        "lpnet"     "brightness", (B, 1); "image" is the input scaled to it
        "all"       all of them, end to end, which upstream does not do

    In eval mode the ratio always comes from LPNet, so train the parts in the order "lpnet", "mar", "fdformer".
    """

    size_multiple = 4 * TILE_SIZE
    compiles_by_region = True

    def __init__(
        self,
        dim: int | None = None,
        num_blocks: Sequence[int] = (6, 6, 10),
        num_refinement_blocks: int = 4,
        variant: Variant = "lolv1",
        train_part: Part = "all",
    ) -> None:
        super().__init__()
        for key, value, valid in (("variant", variant, Variant), ("train_part", train_part, Part)):
            if value not in get_args(valid):
                raise UserError(f"unknown {key} '{value}': {suggest_alternative(str(value), get_args(valid))}")
        self.dim = _PUBLISHED_DIM[variant] if dim is None else dim
        if self.dim < 1 or len(num_blocks) != 3 or min(num_blocks) < 1:
            raise UserError(
                f"dim must be positive and num_blocks a list of 3 positive counts, got {self.dim} and {num_blocks}"
            )
        self.variant, self.train_part = variant, train_part
        self.net_a = nn.ModuleDict({"net": MAR(mixed=variant == "lolv1")})
        self.net_p = FDformer(self.dim, num_blocks, num_refinement_blocks)
        self.norm1, self.norm2, self.norm3 = (build_layer_norm(3) for _ in range(3))
        self.lpnet = LPNet()
        for module in self._get_frozen_modules():
            module.requires_grad_(False).eval()

    def _is_part_trained(self, part: str) -> bool:
        return self.train_part in (part, "all")

    def _get_frozen_modules(self) -> list[nn.Module]:
        return [
            getattr(self, name)
            for part in _PART_MODULES
            if not self._is_part_trained(part)
            for name in _PART_MODULES[part]
        ]

    def _uses_reference_ratio(self) -> bool:
        return self.training and not self._is_part_trained("lpnet")

    def train(self, mode: bool = True) -> "FDN":
        super().train(mode)
        for module in self._get_frozen_modules():
            module.eval()  # otherwise LPNet's running statistics would drift
        return self

    def restore(self, image: Tensor, ratio: Tensor | None = None) -> Outputs:
        """`ratio`, (B, 1), is used only while MAR or FDformer trains alone. Upstream also validates with it."""
        side_outputs = {}
        if ratio is None or not self._uses_reference_ratio():
            brightness = self.lpnet(image)
            ratio = brightness if self.variant == "lolblur" else _compute_ratio(image, brightness)
            if self._is_part_trained("lpnet"):
                side_outputs["brightness"] = brightness
        if self.train_part == "lpnet":
            return {"image": image / ratio.clamp_min(_MIN_BRIGHTNESS)[..., None, None], **side_outputs}
        guides = self.net_a["net"](image, ratio)
        if self._is_part_trained("mar"):
            side_outputs.update(zip(_GUIDES, guides, strict=True))
        if (
            self.train_part == "mar"
        ):  # DDP waits for a gradient to the smaller guides' heads even when no loss reads them
            return {"image": guides[0] + 0 * (guides[1].mean() + guides[2].mean()), **side_outputs}
        levels = zip((self.norm1, self.norm2, self.norm3), build_pyramid(image), guides, strict=True)
        return {"image": self.net_p(image, [make_prior(*level) for level in levels]), **side_outputs}

    def hints(self, image: Tensor, reference: Tensor) -> Outputs:
        return {"ratio": _compute_ratio(image, _compute_brightness(reference))} if self._uses_reference_ratio() else {}

    def side_targets(self, image: Tensor, reference: Tensor) -> Outputs:
        targets = {}
        if self._is_part_trained("lpnet"):
            # The LOL-Blur model reads LPNet's output as the ratio, so that is what it must learn there. Upstream's
            # recipe trains it on the brightness regardless, and does not reproduce the published weights.
            target_brightness = _compute_brightness(reference)
            targets["brightness"] = (
                _compute_ratio(image, target_brightness) if self.variant == "lolblur" else target_brightness
            )
        if self._is_part_trained("mar"):
            for level, name in enumerate(_GUIDES):
                targets[name] = F.interpolate(reference, scale_factor=0.5**level, mode="bilinear")
        return targets

    def sites(self) -> list[Site]:
        ups = [Site("net_p.up3_2", 2 * self.dim), Site("net_p.up2_1", self.dim)]
        return [Site("net_p.down2_3", 4 * self.dim, bottleneck=True), *ups]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """The variants have the same keys, and only the published width distinguishes them."""
        dim = state["net_p.patch_embed.proj.weight"].shape[0]
        return {
            "dim": dim,
            "num_blocks": [count_children(state, f"net_p.encoder_level{level}") for level in (1, 2, 3)],
            "num_refinement_blocks": count_children(state, "net_p.refinement"),
            "variant": "lolblur" if dim == _PUBLISHED_DIM["lolblur"] else "lolv1",
        }


class FDNPlus(Plus, FDN):
    """FDN with the noise predictor and DA-MoE, whose sites are all in FDformer."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not self._is_part_trained("fdformer"):
            raise UserError(
                f"train_part '{self.train_part}' does not run FDformer, which has all DA-MoE sites: use type FDN"
            )
