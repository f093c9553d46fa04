"""Launches a kernel, and registers the function that launches it as an operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from adllie_arch.operators import define_operator


def launch_kernel(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
    """Meta tensors compile the kernel without running it. Fake tensors, which only trace shapes, do neither."""
    if isinstance(first, FakeTensor):
        return
    if first.is_meta:
        kernel.warmup(first, *arguments, grid=grid, **options)
        return
    with torch.cuda.device_of(first):  # Triton launches on the current device
        kernel[grid](first, *arguments, **options)


def register_operator(function: Callable[..., Any]) -> Any:
    """Return the operator for a function that only allocates tensors and calls `launch_kernel`."""
    return define_operator(function.__name__, function, function, torch.Tag.needs_fixed_stride_order)
