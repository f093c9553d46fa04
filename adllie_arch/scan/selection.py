"""Chooses between the PyTorch scan and the Triton kernels."""

import functools
import os
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from adllie_arch.errors import UserError, suggest_alternative
from adllie_arch.scan import tiled
from adllie_arch.scan.operands import Operands
from adllie_arch.scan.routes import scan_routes
from adllie_arch.triton_support import can_build_kernels, compute_relative_error, measure_milliseconds

_BACKENDS = ("torch", "triton")
_PROBE_SIDE, _PROBE_SEGMENT_LENGTH = 16, 32
_TOLERANCE = 1e-3  # of the result's norm; users may allow TF32 in the PyTorch scan's products

Sizes = tuple[int, int, int, int]  # K, N, E, R: the kernels are compiled for each combination


def import_backend(use_kernels: bool) -> ModuleType:
    if not use_kernels:
        return tiled
    try:
        from adllie_arch.scan import fused
    except ModuleNotFoundError as error:
        raise UserError(f"ADLLIE_SCAN=triton needs '{error.name}': install it, or unset the variable") from error
    return fused


def create_operands(device: torch.device, shape: tuple[int, ...], rank: int) -> Operands:
    """Return random operands for `shape`: the batch size, K, E, N, the height and the width."""
    (batch, K, E, N, height, width), R = shape, rank
    generator = torch.Generator(device).manual_seed(0)  # leaves the run's random stream alone
    shapes = (batch, height * width, E), (batch, height * width, K, R + 2 * N), (K, E, R), (K, E), (K, N, E), (K, E)
    u, coefficients, weight, bias, log_rate, D = (
        torch.randn(size, dtype=torch.float32, device=device, generator=generator) for size in shapes
    )
    routes = (route[torch.arange(K) % 6] for route in scan_routes(height, width, 6, device))
    return Operands(u, coefficients, weight / R, bias - 3, -log_rate.exp(), D, *routes)


def _run_probe(backend: ModuleType, operands: Operands, with_backward: bool) -> list[Tensor]:
    y, starts = backend.forward(operands, _PROBE_SEGMENT_LENGTH, with_backward)
    return [y, *backend.backward(operands, _PROBE_SEGMENT_LENGTH, starts, operands.u)] if with_backward else [y]


def _find_kernel_fault(device: torch.device, sizes: Sizes, with_backward: bool) -> str | None:
    """Return why the kernels must not be used, or None if they equal the PyTorch scan and are faster."""
    K, N, E, R = sizes
    operands = create_operands(device, (2, K, E, N, _PROBE_SIDE, _PROBE_SIDE), R)
    calls: list[list[Any]] = [[import_backend(use_kernels), operands, with_backward] for use_kernels in (True, False)]
    try:
        error = compute_relative_error(*(_run_probe(*call) for call in calls))
    except Exception as failure:  # Triton's errors share no base class
        return f"they do not run: {type(failure).__name__}"
    if error > _TOLERANCE:
        return f"their relative error is {error:.1e}"
    kernel_ms, pytorch_ms = (measure_milliseconds(_run_probe, call) for call in calls)
    return None if kernel_ms < pytorch_ms else "they are slower"


@functools.cache
def _verify_kernels(device: torch.device, sizes: Sizes, with_backward: bool) -> bool:
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),  # a caller's modes must not count or fake the probe
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        fault = _find_kernel_fault(device, sizes, with_backward)
    if fault:
        remedy = "update PyTorch, or set ADLLIE_SCAN=torch to skip this check"
        warnings.warn(f"the scan runs without its Triton kernels, as {fault}: {remedy}", stacklevel=1)
    return not fault


def should_use_kernels(device: torch.device, sizes: Sizes, with_backward: bool) -> bool:
    """Follow ADLLIE_SCAN. By default, use the kernels if they pass a comparison on this device."""
    choice = os.environ.get("ADLLIE_SCAN")
    if not choice:  # the kernels' atomic additions are not deterministic
        is_allowed = can_build_kernels(device) and not torch.are_deterministic_algorithms_enabled()
        return is_allowed and _verify_kernels(device, sizes, with_backward)
    if choice not in _BACKENDS:
        raise UserError(f"ADLLIE_SCAN is '{choice}': {suggest_alternative(choice, _BACKENDS)}")
    return choice == "triton" and (device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")


# As torch.compiler.assume_constant_result does, which would import Dynamo: seconds for every command.
should_use_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
