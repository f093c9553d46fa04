"""The input attack as a torchvision v2 transform. Not imported by the package, as torchvision is slow to load."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import tv_tensors
from torchvision.transforms import v2

from adllie_arch.errors import UserError
from adllie_model.options import Fraction, NonNegative, Range, validate_value
from adllie_model.pds.cameras import CAMERAS, Camera
from adllie_model.pds.pipeline import Attack, apply_attack
from adllie_model.pds.random import SEED_COUNT
from adllie_model.pds.sampling import PDS, CameraSource, IsoSelection
from adllie_model.pds.validation import check_image

Strength = float | tuple[float, float]


def _is_image(value: Any) -> bool:
    """Masks, boxes and tensors of fewer than 3 dimensions, such as labels, are not images."""
    if isinstance(value, tv_tensors.TVTensor):
        return isinstance(value, tv_tensors.Image | tv_tensors.Video)
    return isinstance(value, Image.Image) or (isinstance(value, Tensor) and value.ndim >= 3)


def _list_keys(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return list(sample)
    return list(range(len(sample))) if isinstance(sample, tuple | list) else []


def _validate_strength(value: Any, name: str) -> Strength:
    return validate_value(Range if isinstance(value, tuple | list) else NonNegative, value, name)


class RandomPDS(v2.Transform):
    """Add sensor noise (Eq. 1-3) to each sRGB image with probability `p`. The defaults are training's input attack.

    Takes an RGB PIL image, or a tensor, `tv_tensors.Image` or `tv_tensors.Video` of shape (..., 3, H, W): uint8,
    uint16, or floating-point in [0, 1]. The result has the same type, dtype and device. Each image of a batch gets its
    own attack. The frames of a video share the camera and the strength.

    Only one image of a sample is attacked, so that a reference stays clean: the first, or the entry `key`.
    `shot` (k) and `read` (sigma) are each a number, or the bounds of a log-uniform distribution. `noise_only=False`
    also passes the image through the demosaic, which blurs it. All randomness is from PyTorch's global generator.

    `camera` is a profile from `adllie calibrate`, or its path. It replaces `cameras`, and gives each image the k and
    sigma of one of the values of `iso`, by default the calibrated ones.
    """

    def __init__(
        self,
        p: float = 0.5,
        shot: Strength | None = None,
        read: Strength | None = None,
        noise_only: bool = True,
        cameras: Sequence[Camera] | str = tuple(CAMERAS),
        key: str | int | None = None,
        camera: CameraSource = None,
        iso: IsoSelection = None,
    ) -> None:
        super().__init__()
        self.p, self.noise_only, self.key = validate_value(Fraction, p, "p"), noise_only, key
        if camera is not None and (shot is not None or read is not None):
            raise UserError("camera sets the noise, and so do shot and read: omit camera, or omit both of them")
        self.shot = _validate_strength(PDS.input_shot if shot is None else shot, "shot")
        self.read = _validate_strength(PDS.input_read if read is None else read, "read")
        strengths = {"shot": self.shot, "read": self.read}
        ranges = {name: value for name, value in strengths.items() if isinstance(value, tuple)}
        self._fixed_strengths: dict[str, Any] = {name: value for name, value in strengths.items() if name not in ranges}
        camera_list = [cameras] if isinstance(cameras, str) else cameras
        self._pds = validate_value(PDS, {"cameras": camera_list, "camera": camera, "iso": iso, **ranges}, "RandomPDS")

    def _find_image_index(self, sample: Any, leaves: list[Any]) -> int:
        """Return the index in `leaves`, the flattened `sample`, of the image to attack."""
        first_index = 0
        if self.key is not None:
            keys = _list_keys(sample)
            if self.key not in keys:
                raise UserError(f"key is {self.key!r}, but the sample's keys are {keys}: correct or omit key")
            first_index = len(tree_flatten([sample[key] for key in keys[: keys.index(self.key)]])[0])
            leaves = tree_flatten(sample[self.key])[0]
        indices = [index for index, leaf in enumerate(leaves) if _is_image(leaf)]
        if not indices:
            types = ", ".join(sorted({type(leaf).__name__ for leaf in leaves}))
            raise UserError(f"RandomPDS needs a PIL image or a (..., 3, H, W) tensor, got {types}: use v2.ToImage()")
        if len(indices) > 1 and self.key is None and isinstance(sample, Mapping):  # the reference could be first
            raise UserError(f"the sample has several images among {list(sample)}: pass the input's name as key")
        return first_index + indices[0]

    def forward(self, *inputs: Any) -> Any:
        # The base class would transform every image of the sample.
        sample = inputs if len(inputs) > 1 else inputs[0]
        leaves, structure = tree_flatten(sample)
        index = self._find_image_index(sample, leaves)
        leaves[index] = self.transform(leaves[index], {})
        return tree_unflatten(leaves, structure)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if isinstance(inpt, Image.Image):
            if inpt.mode != "RGB":
                raise UserError(f"a PIL image must have the mode RGB, got {inpt.mode}: put v2.RGB() first")
            return v2.functional.to_pil_image(self._attack_tensor(v2.functional.pil_to_tensor(inpt), frame_count=1))
        frame_count = inpt.shape[-4] if isinstance(inpt, tv_tensors.Video) else 1
        attacked = self._attack_tensor(inpt.as_subclass(Tensor), frame_count)
        return tv_tensors.wrap(attacked, like=inpt) if isinstance(inpt, tv_tensors.TVTensor) else attacked

    def _attack_tensor(self, tensor: Tensor, frame_count: int) -> Tensor:
        images = tensor.flatten(0, -4) if tensor.ndim > 3 else tensor[None]
        check_image(images)
        is_selected = torch.rand(len(images) // max(frame_count, 1), device="cpu") < self.p
        if not is_selected.any():
            return tensor
        attack = self._pds.attack(images[::frame_count], **self._fixed_strengths)
        attack = Attack(*(field.repeat_interleave(frame_count, 0) for field in attack))
        seeds = (attack.seed.long() + torch.arange(len(images), device=images.device)) % SEED_COUNT
        attacked = apply_attack(images, attack._replace(seed=seeds), self.noise_only).to(images.dtype)
        mask = is_selected.repeat_interleave(frame_count).to(images.device)
        return torch.where(mask[:, None, None, None], attacked, images).reshape(tensor.shape)
