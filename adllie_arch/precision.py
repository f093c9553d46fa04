"""The decorator that keeps a layer in float32 under autocast."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def promote_to_float32(value: Tensor) -> Tensor:
    """Promote to at least float32; float64 stays float64."""
    return value.to(torch.promote_types(value.dtype, torch.float32))


def float32(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function or method outside autocast, with positional tensor arguments promoted to at least float32."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        device_type = next(arg.device.type for arg in args if isinstance(arg, Tensor))
        promoted: Any = [
            promote_to_float32(arg) if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args
        ]
        if device_type == "meta":  # has no autocast to turn off
            return function(*promoted, **kwargs)
        with torch.autocast(device_type, enabled=False):
            return function(*promoted, **kwargs)

    return wrapper
