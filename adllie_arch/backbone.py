"""The interface of every enhancement network, and the padding that they share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.cpu.dispatch import disable_patching_if_hooked
from adllie_arch.errors import UserError

Outputs = dict[str, Tensor]


class Site(NamedTuple):
    """A submodule whose output passes through a DA-MoE block in the Plus network."""

    module: str
    channels: int
    bottleneck: bool = False  # use only the Gaussian expert


def pad_to_multiple(image: Tensor, multiple: int, minimum: int = 1) -> Tensor:
    """Pad the bottom and right edges to `multiple`: by reflection, or by replication if a side is too short."""
    height, width = image.shape[-2:]
    extra_rows, extra_columns = (max(side + -side % multiple, minimum) - side for side in (height, width))
    if extra_rows == 0 and extra_columns == 0:
        return image
    return F.pad(
        image,
        (0, extra_columns, 0, extra_rows),
        mode="reflect" if extra_rows < height and extra_columns < width else "replicate",
    )


class Backbone(nn.Module):
    """Maps RGB (B, 3, H, W) in [0, 1], of any size, to an unclamped image of the same shape.

    A subclass defines its layers, `restore` and `sites`. The other members have defaults, so callers use them
    instead of testing a network's class.
    """

    size_multiple = 1  # inputs are padded to it, and results cropped back
    min_size = 1  # a multiple of size_multiple
    scale = 1  # of the output to the input; above 1 only for a wrapped super-resolution network
    image_channels = (3, 3)  # of the input and the output; other values are for direct calls only
    is_third_party = False  # wraps a module that may need its own memory layout, mix samples or keep Python state
    has_defence = False  # has DA-MoE blocks, whose weights are under `defence.`
    needs_tone_mapping = False  # the output keeps the input's exposure, so the caller has to brighten it
    compiles_by_region = False  # compile only what `compile_region` marks, as one graph would take too long
    traceless: tuple[str, ...] = ()  # constructor keywords that change the result but not the state dict

    def restore(self, image: Tensor) -> Outputs:
        """Return the result under "image", and any side outputs, for a padded input. May take optional keywords."""
        raise NotImplementedError

    def sites(self) -> list[Site]:
        """Return the submodules that get a DA-MoE block in the Plus network."""
        raise NotImplementedError

    def side_targets(self, image: Tensor, reference: Tensor) -> Outputs:
        """Return the target of each side output, for a padded pair."""
        return {}

    def hints(self, image: Tensor, reference: Tensor) -> Outputs:
        """Return the keywords of `restore` that are derived from the reference, in training only."""
        return {}

    @property
    def predicts_noise(self) -> bool:
        """True if the outputs and the conditioning include "estimate", (B, 2) on the predictor's unit scale."""
        return False

    @property
    def uses_noise_estimate(self) -> bool:
        """True if the output image depends on "estimate", so that a loss on the image can train the predictor."""
        return False

    @property
    def supports_low_consistency(self) -> bool:
        """False if Eq. 7 would drive the noise predictor's k to its minimum, so that training omits that term."""
        return True

    @property
    def meters_exposure(self) -> bool:
        """True if the conditioning includes "reading", the exposure that is applied ahead of `restore`."""
        return False

    def estimate_noise(self, image: Tensor) -> Tensor:
        """Return the (B, 2) noise estimate on the predictor's unit scale. Requires `predicts_noise`."""
        raise NotImplementedError(f"{type(self).__name__} has no noise predictor")

    def describe_noise(self, estimates: Tensor) -> Outputs:
        """Return the outputs that follow from (B, 2) estimates. Requires `predicts_noise`.

        "noise_parameters" is (B, 2): k and sigma. "gate_weights" is (B, gated sites, 2): Gaussian, then Poisson.
        """
        raise NotImplementedError(f"{type(self).__name__} has no noise predictor")

    def summarize_noise(self, estimates: Tensor) -> Outputs:
        """Return the scalars to log for (B, 2) noise estimates, by log key."""
        return {}

    def compute_auxiliary_losses(self, frame: Tensor, reference: Tensor, uniform: Tensor) -> tuple[Outputs, Outputs]:
        """Return the network's own losses by log key, and the conditioning that training takes from the reference.

        `frame` and `reference` cover the uncropped pair if the data set supplies it. `uniform` is (B, 1, 1, 1) random
        numbers in [0, 1), as the training step has no random state.
        """
        return {}, {}

    def preprocess_input(self, image: Tensor, conditioning: Outputs) -> Tensor:
        """Return `image` as `restore` receives it under `conditioning`, before padding."""
        return image

    def get_unclipped_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that gradient clipping must exclude, as they have losses of their own."""
        return []

    def compute_conditioning(self, image: Tensor) -> Outputs:
        """Return the keywords that a call derives from all of `image`, for a caller that then pads or crops it."""
        return {}

    def compute_array_conditioning(self, pixels: np.ndarray, to_batch: Callable[[np.ndarray], Tensor]) -> Outputs:
        """Return `compute_conditioning` of an (H, W, 3) array of any size, calling `to_batch` only on small parts."""
        return {}

    @classmethod
    def options_from(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Infer the constructor's keywords from a state dict. Raises KeyError if it is another network's."""
        raise KeyError(cls.__name__)

    def infer_traceless_option(self, name: str) -> Any:
        """Return the value of a `traceless` keyword that the loaded weights behave like, or None to assume the default.

        Raises UserError if the value is undetermined and the default is not safe to assume.
        """
        return None

    def get_inferred_options(self) -> dict[str, Any]:
        """Return the keywords that the constructor chose itself. Checkpoints record them, as the choice may change."""
        return {}

    def pad(self, image: Tensor) -> Tensor:
        """Pad to `size_multiple` and `min_size`."""
        return pad_to_multiple(image, self.size_multiple, self.min_size)

    def outputs(self, image: Tensor, **conditioning: Tensor) -> Outputs:
        """Return "image", cropped to the input's size, and the side outputs, which keep the padding."""
        padded = self.pad(image).contiguous(memory_format=torch.channels_last)
        with disable_patching_if_hooked(self, image):
            outputs = self.restore(padded, **conditioning)
        outputs["image"] = outputs["image"][..., : self.scale * image.shape[-2], : self.scale * image.shape[-1]]
        return outputs

    def targets(self, image: Tensor, reference: Tensor) -> Outputs:
        """Return the target of each of `outputs`, under the same name."""
        return {"image": reference, **self.side_targets(self.pad(image), self.pad(reference))}

    def forward(self, image: Tensor, **conditioning: Tensor) -> Tensor:
        return self.outputs(image, **conditioning)["image"].contiguous()


def check_rgb_channels(channels: tuple[int, int], source: object) -> None:
    """Raise UserError unless both the input's and the output's channel count are 3."""
    if channels != (3, 3):
        raise UserError(
            f"{source} maps {channels[0]} channels to {channels[1]}: use an RGB network, as grey images are read as RGB"
        )


def count_children(state: Mapping[str, Tensor], prefix: str) -> int:
    """Count the numbered submodules `<prefix>.0`, `<prefix>.1`, ... of a state dict."""
    return len({key[len(prefix) + 1 :].split(".")[0] for key in state if key.startswith(prefix + ".")})
