"""The optimizations that `train.fast` enables on a device."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

import torch
from torch import nn

from adllie_arch.errors import UserError
from adllie_arch.triton_support import can_build_kernels
from adllie_model.runtime.capture_safety import find_unverified_code


@dataclass(frozen=True)
class Tuning:
    channels_last: bool = False
    fused_optimiser: bool = False
    compiled: bool = False
    bf16: bool = False
    cuda_graph: bool = False
    unverified_code: str | None = None  # the class or hook that prevents a CUDA graph

    def __str__(self) -> str:
        enabled = ", ".join(field.name for field in fields(self) if getattr(self, field.name) is True)
        if self.unverified_code:
            enabled += (
                f"; no CUDA graph, as {self.unverified_code} may keep Python state (if not, set train.fast to true)"
            )
        return enabled or "eager float32"


@contextlib.contextmanager
def disable_cudnn_benchmark() -> Iterator[None]:
    """Make cuDNN choose by heuristics. Its search reserves a workspace of any size that fits, for every new shape."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def store_channels_last(root: nn.Module) -> None:
    # A third-party network may call .view() on a convolution's output.
    third_party = [module for module in root.modules() if getattr(module, "is_third_party", False)]
    skipped = {layer for network in third_party for layer in network.modules()}
    for layer in root.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer not in skipped:
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)


def make_fast_path_error(outcome: str, error: BaseException) -> UserError:
    cause = str(error).strip().partition("\n")[0]
    return UserError(f"the step cannot be {outcome} ({cause}): set train.fast to false")


def choose_tuning(
    fast: Literal["auto"] | bool, device: torch.device, fixed_shape: bool = True, module: nn.Module | None = None
) -> Tuning:
    """Without `fixed_shape`, every batch would be compiled and captured again, so neither is enabled.

    A replay runs no Python, so "auto" captures `module` only if all its code is known to keep no Python state.
    """
    if device.type == "cuda" and fast is not False:
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        compiled = fixed_shape and can_build_kernels(device)
        unverified_code = (
            find_unverified_code(module) if module is not None and fast == "auto" and fixed_shape else None
        )
        return Tuning(
            channels_last=True,
            fused_optimiser=True,
            compiled=compiled,
            bf16=bf16,
            cuda_graph=fixed_shape and not unverified_code,
            unverified_code=unverified_code,
        )
    # On a CPU, compiling takes minutes and a C++ compiler, so it is opt-in.
    return Tuning(channels_last=True, fused_optimiser=True, compiled=fixed_shape) if fast is True else Tuning()
