"""From sRGB to a sensor's raw values and back, one function for each physical step.

Everything is elementwise, so it fuses when compiled and neither autocast nor TF32 can lower its precision.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.backbone import pad_to_multiple
from adllie_arch.errors import UserError
from adllie_arch.precision import promote_to_float32
from adllie_model.pds.random import sample_normal
from adllie_model.pds.validation import accept_single_image, can_read_values, check_noise

GAMMA = 2.2
# The curve has infinite slope at 0, so it is linear below this value: 0.06 of an 8-bit level.
_LINEAR_THRESHOLD = 1e-8


class Attack(NamedTuple):
    """One attack for each of B images."""

    noise: Tensor  # (B, 2): shot gain k and read deviation sigma
    seed: Tensor  # (B,)
    gains: Tensor  # (B, 3): white balance
    rgb2cam: Tensor  # (B, 3, 3)
    cam2rgb: Tensor  # (B, 3, 3)


def _apply_power_curve(values: Tensor, power: float, threshold: float) -> Tensor:
    return torch.where(values > threshold, values.clamp_min(threshold) ** power, values * threshold ** (power - 1))


def expand_gamma(srgb: Tensor) -> Tensor:
    return _apply_power_curve(srgb, GAMMA, _LINEAR_THRESHOLD ** (1 / GAMMA))


def compress_gamma(linear: Tensor) -> Tensor:
    return _apply_power_curve(linear.clamp(0, 1), 1 / GAMMA, _LINEAR_THRESHOLD)


def apply_color_matrix(image: Tensor, matrix: Tensor) -> Tensor:
    red, green, blue = matrix[..., None, None].unbind(2)
    return red * image[:, :1] + green * image[:, 1:2] + blue * image[:, 2:]


def _select_by_bayer_position(red: Tensor, green_beside_red: Tensor, green_beside_blue: Tensor, blue: Tensor) -> Tensor:
    """Take each pixel from the argument for its position in the RGGB cell."""
    is_even_row = torch.arange(red.shape[-2], device=red.device)[:, None] % 2 == 0
    is_even_column = torch.arange(red.shape[-1], device=red.device) % 2 == 0
    return torch.where(
        is_even_row,
        torch.where(is_even_column, red, green_beside_red),
        torch.where(is_even_column, green_beside_blue, blue),
    )


def mosaic(image: Tensor) -> Tensor:
    """Sample (B, 3, H, W) through an RGGB filter, giving (B, 1, H, W)."""
    red, green, blue = image.split(1, 1)
    return _select_by_bayer_position(red, green, green, blue)


def demosaic(raw: Tensor) -> Tensor:
    """Interpolate the missing colors bilinearly, at full resolution."""
    padded = F.pad(raw, (1, 1, 1, 1), mode="reflect")  # reflection keeps the filter's pattern
    horizontal_mean = (padded[..., :-2] + padded[..., 2:]) / 2
    horizontal, vertical = horizontal_mean[..., 1:-1, :], (padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1]) / 2
    cross, diagonal = (horizontal + vertical) / 2, (horizontal_mean[..., :-2, :] + horizontal_mean[..., 2:, :]) / 2
    planes = (raw, horizontal, vertical, diagonal), (cross, raw, raw, cross), (diagonal, vertical, horizontal, raw)
    return torch.cat([_select_by_bayer_position(*plane) for plane in planes], 1)


def _interpolate_along_axis(raw: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return RGB whose green is interpolated along `axis` (2 or 3), and its local variation along that axis."""

    def get_neighbours(planes: Tensor, distance: int) -> tuple[Tensor, Tensor]:
        indices, last = torch.arange(raw.shape[axis], device=raw.device), raw.shape[axis] - 1
        reflected = (indices - distance).abs(), last - (last - indices - distance).abs()
        before, after = (planes.index_select(axis, index.clamp(0, last)) for index in reflected)
        return before, after

    before, after = get_neighbours(raw, 1)
    green = (before + after + raw) / 2 - torch.add(*get_neighbours(raw, 2)) / 4
    green = green.clamp(torch.minimum(before, after), torch.maximum(before, after))
    green = _select_by_bayer_position(green, raw, raw, green)
    image = green + demosaic(raw - green)
    variation = torch.maximum(
        *((image - neighbour).abs().sum(1, keepdim=True) for neighbour in get_neighbours(image, 1))
    )
    return image, F.avg_pool2d(variation, 3, 1, 1)


def demosaic_adaptively(raw: Tensor) -> Tensor:
    """Interpolate white-balanced values along edges, like AHD (Hirakawa and Parks, 2005): noise becomes a maze."""
    (vertical, vertical_variation), (horizontal, variation) = (_interpolate_along_axis(raw, axis) for axis in (2, 3))
    return torch.where(vertical_variation < variation, vertical, horizontal)


def sample_sensor_noise(raw: Tensor, attack: Attack) -> Tensor:
    """Sample noise of variance k * raw + sigma^2 (Eq. 2)."""
    shot, read = attack.noise[:, :, None, None].split(1, 1)
    variance = shot * raw.clamp_min(0) + read.square()
    return variance.clamp_min(1e-36).sqrt() * sample_normal(
        attack.seed, *raw.shape[1:]
    )  # the floor keeps the slope finite


def to_raw(linear: Tensor, attack: Attack) -> Tensor:
    """Eq. 1, from linear sRGB."""
    return mosaic(apply_color_matrix(linear, attack.rgb2cam / attack.gains[:, :, None]))


def from_raw(raw: Tensor, attack: Attack) -> Tensor:
    """Eq. 3, to linear sRGB."""
    return apply_color_matrix(demosaic(raw), attack.cam2rgb * attack.gains[:, None])


def quantize(image: Tensor, levels: Tensor | int) -> Tensor:
    """Round to multiples of 1 / levels, with a straight-through gradient."""
    return (image.detach() * levels).round() / levels + (image - image.detach())


@accept_single_image
def apply_attack(image: Tensor, attack: Attack, noise_only: bool = False, levels: Tensor | int | None = None) -> Tensor:
    """Attack sRGB (B, 3, H, W) or (3, H, W) of any size. Floats in [0, 1] give a differentiable float32 result.

    The full attack also passes the image through the demosaic, which blurs it. `noise_only` passes only the noise,
    and is the identity at k = sigma = 0. `levels` is 255 to round the result to 8 bits.
    """
    if len(attack.seed) not in (1, len(image)):
        raise UserError(f"attack is for {len(attack.seed)} images, got {len(image)}: sample it for this batch")
    if isinstance(levels, int) and levels < 1:
        raise UserError(f"levels must be at least 1, got {levels}")
    if can_read_values(attack.noise):
        check_noise(attack.noise)
    return apply_sensor_noise(image, attack, noise_only, levels)


def apply_sensor_noise(image: Tensor, attack: Attack, noise_only: bool, levels: Tensor | int | None = None) -> Tensor:
    """`apply_attack` for a float batch, without the argument checks."""
    linear = expand_gamma(pad_to_multiple(promote_to_float32(image), 1, minimum=2))  # a whole RGGB cell must exist
    raw = to_raw(linear, attack)
    noise = sample_sensor_noise(raw, attack)
    linear = linear + from_raw(noise, attack) if noise_only else from_raw(raw + noise, attack)
    attacked = compress_gamma(linear)[..., : image.shape[-2], : image.shape[-1]]
    return attacked if levels is None else quantize(attacked, levels)


def apply_srgb_noise(image: Tensor, attack: Attack, levels: Tensor | int | None = None) -> Tensor:
    """The attack without a sensor (Table V): white Gaussian noise, of the mean variance that PDS gives each image."""
    image = promote_to_float32(image)
    variance = (apply_sensor_noise(image, attack, noise_only=True) - image).square().mean((1, 2, 3), keepdim=True)
    attacked = (image + variance.clamp_min(1e-36).sqrt() * sample_normal(attack.seed, *image.shape[1:])).clamp(0, 1)
    return attacked if levels is None else quantize(attacked, levels)
