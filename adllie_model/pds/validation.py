"""Argument checks of the public PDS functions."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import torch
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_arch.precision import promote_to_float32

P = ParamSpec("P")
_MAX_FLOAT_VALUE = 4.0  # an unclamped network output may exceed 1; 8-bit levels exceed this too


def can_read_values(tensor: Tensor) -> bool:
    """Return True if reading `tensor` neither synchronizes with a device nor breaks a traced graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def check_tensor(image: object) -> None:
    if not isinstance(image, Tensor):
        raise UserError(f"image must be a tensor of shape (B, 3, H, W) or (3, H, W), got {type(image).__name__}")


def check_image_range(image: Tensor) -> None:
    if image.is_floating_point() and (image > _MAX_FLOAT_VALUE).any():
        maximum = image.detach().max()
        raise UserError(f"a floating-point image must be in [0, 1], got a maximum of {maximum:g}: divide it by 255")


def check_image(image: Tensor) -> None:
    """Raise UserError unless `image` is an RGB image or batch, of a supported dtype and range."""
    check_tensor(image)
    if image.ndim not in (3, 4) or image.shape[-3] != 3:
        raise UserError(f"image must have the shape (B, 3, H, W) or (3, H, W), got {tuple(image.shape)}")
    if not image.is_floating_point() and image.dtype not in (torch.uint8, torch.uint16):
        raise UserError(f"image must be uint8, uint16 or floating-point in [0, 1], got {image.dtype}: convert it")
    if can_read_values(image):
        check_image_range(image)


def check_noise(noise: Tensor) -> None:
    """Raise UserError unless each (k, sigma) of (B, 2) is finite and non-negative."""
    for name, values in zip(("shot", "read"), noise.detach().unbind(1), strict=True):
        if len(invalid := values[~(values.isfinite() & (values >= 0))]):
            raise UserError(f"{name} must be finite and at least 0, got {invalid[0]:g}")


def _convert_to_float(image: Tensor) -> Tensor:
    if image.is_floating_point():
        return promote_to_float32(image)
    return image.float() / torch.iinfo(image.dtype).max


def accept_single_image(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Extend a function of a float (B, 3, H, W) batch to (3, H, W), and to integers, which keep their dtype."""

    @functools.wraps(function)
    def wrapper(image: Tensor, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        check_image(image)
        values = _convert_to_float(image)
        result = function(values, *args, **kwargs) if image.ndim == 4 else function(values[None], *args, **kwargs)[0]
        return result if image.is_floating_point() else (result * torch.iinfo(image.dtype).max).round().to(image.dtype)

    return wrapper
