"""DMFourLLIE (Zhang et al., ACM MM 2024, arXiv 2412.00683): a guided Fourier stage, then a two-branch U-Net."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs, Site
from adllie_arch.defence.plus import Plus
from adllie_arch.errors import UserError
from adllie_arch.layers.basic import compute_luma
from adllie_arch.layers.fft import rfft2, to_polar
from adllie_arch.layers.fourier import Pointwise
from adllie_arch.networks.dmfourllie.first_stage import FirstStage, Guides, LuminanceNet
from adllie_arch.networks.dmfourllie.second_stage import SecondStage
from adllie_arch.regions import compile_region


class DMFourLLIE(Backbone):
    """Side outputs: "stage1", the first stage's image, and "luminance", each pixel's relative luma deficit.

    A call takes an optional `infrared` image of the input's size, with one channel or three. Upstream generates it
    with another model; the default here is the luma. It shifts a phase by less than e^2 / (number of bins).
    """

    size_multiple = 8
    compiles_by_region = True

    def __init__(self, latt_nf: int = 16, first_stage_nf: int = 16, second_stage_nf: int = 32) -> None:
        super().__init__()
        if latt_nf < 1 or min(first_stage_nf, second_stage_nf) < 4 or second_stage_nf % 4:
            raise UserError(
                "latt_nf must be at least 1, first_stage_nf at least 4 and second_stage_nf a multiple of 4, "
                f"got {latt_nf}, {first_stage_nf} and {second_stage_nf}"
            )
        self.width = second_stage_nf
        self.lattnet = LuminanceNet(latt_nf)
        self.fourstage = FirstStage(first_stage_nf)
        self.ffcmultistage = SecondStage(second_stage_nf)
        self.conv_first_fr = Pointwise(3, first_stage_nf, planar=True)
        self.conv_first_map = Pointwise(1, first_stage_nf, planar=True)

    @compile_region
    def compute_guides(self, gray: Tensor, infrared: Tensor) -> tuple[Tensor, Guides]:
        """Return the luminance map, and the first stage's guides."""
        luminance = self.lattnet(gray)
        phase, amplitude = to_polar(*rfft2(infrared))[1], to_polar(*rfft2(luminance))[0]
        return luminance, (self.conv_first_fr(phase.expand(-1, 3, -1, -1)), self.conv_first_map(amplitude))

    def restore(self, image: Tensor, infrared: Tensor | None = None) -> Outputs:
        gray = compute_luma(image)
        infrared = gray if infrared is None else self.pad(infrared)
        if infrared.shape not in (image.shape, gray.shape):
            raise UserError(
                f"infrared must have shape {tuple(image.shape)} or {tuple(gray.shape)} after padding, "
                f"got {tuple(infrared.shape)}"
            )
        luminance, guides = self.compute_guides(gray, infrared)
        brightened = self.fourstage(image, guides)
        return {"image": self.ffcmultistage(image, brightened), "stage1": brightened, "luminance": luminance}

    def side_targets(self, image: Tensor, reference: Tensor) -> Outputs:
        # Upstream's intended target: its data loader passes the wrong two channels to the loss.
        reference_luma = compute_luma(reference)
        return {
            "stage1": reference,
            "luminance": ((reference_luma - compute_luma(image)).abs() / (reference_luma + 1e-6)).clamp(0, 1),
        }

    def sites(self) -> list[Site]:
        return [
            Site("ffcmultistage.bottleneck", self.width, bottleneck=True),
            Site("ffcmultistage.upconv1", self.width),
            Site("ffcmultistage.upconv2", self.width),
        ]

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {
            "latt_nf": state["lattnet.conv_first.main.0.weight"].shape[0],
            "first_stage_nf": state["conv_first_fr.weight"].shape[0],
            "second_stage_nf": state["ffcmultistage.conv1.weight"].shape[0],
        }


class DMFourLLIEPlus(Plus, DMFourLLIE):
    """DMFourLLIE with the noise predictor and DA-MoE."""
