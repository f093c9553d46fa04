"""The optimizations that `train.fast` enables on a device."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import nn

from adllie_arch.triton_support import can_build_kernels

_STATELESS_PACKAGES = ("adllie_arch.", "adllie_model.", "torch.nn.modules.")
_STATELESS_BASICSR_LOSSES = frozenset({"L1Loss", "MSELoss", "CharbonnierLoss", "WeightedTVLoss", "PerceptualLoss"})
# Compiling takes minutes, and saves tens of milliseconds in each step.
MIN_COMPILED_STEPS = 5000


def _is_stateless(definition: Any) -> bool:
    package, name = getattr(definition, "__module__", None) or "", getattr(definition, "__name__", "")
    if package.startswith("basicsr."):
        return name in _STATELESS_BASICSR_LOSSES or name == "VGGFeatureExtractor"
    return package.startswith(_STATELESS_PACKAGES)


def _iterate_definitions(module: nn.Module) -> Iterator[Any]:
    """Yield the class and the functions that run when `module` is called or differentiated."""
    yield type(module)
    hook_tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    hooks = [hook for table in hook_tables for hook in table.values()]
    hooks += [hook for weight in module.parameters(recurse=False) for hook in (weight._backward_hooks or {}).values()]
    if "forward" in vars(module):
        hooks.append(module.forward)
    yield from (getattr(hook, "func", hook) for hook in hooks)  # unwraps functools.partial


def find_unverified_code(root: nn.Module) -> str | None:
    """Return the name of a class or hook in `root` that is not known to be free of Python state, if there is one."""
    for module in root.modules():
        for definition in _iterate_definitions(module):
            if not _is_stateless(definition):
                return getattr(definition, "__name__", type(definition).__name__)
    return None


@dataclass(frozen=True)
class Tuning:
    channels_last: bool = False
    fused_optimiser: bool = False
    compiled: bool = False
    bf16: bool = False
    cuda_graph: bool = False
    notes: tuple[str, ...] = ()  # why "auto" has left a part off

    def __str__(self) -> str:
        enabled = ", ".join(field.name for field in fields(self) if getattr(self, field.name) is True)
        return "; ".join([enabled or "eager float32", *self.notes])

    @property
    def is_eager(self) -> bool:
        """True if the network runs as it does with `train.fast: false`."""
        return not (self.channels_last or self.compiled or self.bf16 or self.cuda_graph)

    def lower_level(self) -> "Tuning":
        """Return the tuning to try after this one has failed: first without compiling, then eager."""
        return replace(self, compiled=False) if self.compiled else Tuning(fused_optimiser=self.fused_optimiser)


def store_channels_last(root: nn.Module, is_enabled: bool = True) -> None:
    memory_format = torch.channels_last if is_enabled else torch.contiguous_format
    # A third-party network may call .view() on a convolution's output.
    third_party = [module for module in root.modules() if getattr(module, "is_third_party", False)]
    skipped = {layer for network in third_party for layer in network.modules()}
    for layer in root.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer not in skipped:
            layer.weight.data = layer.weight.data.contiguous(memory_format=memory_format)


def choose_tuning(
    fast: Literal["auto"] | bool,
    device: torch.device,
    fixed_shape: bool = True,
    module: nn.Module | None = None,
    step_count: int = MIN_COMPILED_STEPS,
) -> Tuning:
    """Without `fixed_shape`, every batch would be compiled and captured again, so neither is enabled.

    "auto" compiles only if `step_count` repays it. A replay runs no Python, so it captures `module` only if all its
    code is known to keep no Python state.
    """
    if device.type != "cuda" or fast is False:  # on a CPU, compiling takes minutes and a C++ compiler, so it is opt-in
        return Tuning(channels_last=True, fused_optimiser=True, compiled=fixed_shape) if fast is True else Tuning()
    compiled, cuda_graph, notes = fixed_shape and can_build_kernels(device), fixed_shape, []
    if fast == "auto" and compiled and step_count < MIN_COMPILED_STEPS:
        compiled = False
        notes.append(f"not compiled, as the run has under {MIN_COMPILED_STEPS} steps")
    if fast == "auto" and cuda_graph and module is not None and (name := find_unverified_code(module)):
        cuda_graph = False
        notes.append(f"no CUDA graph, as {name} may keep Python state (if not, set train.fast to true)")
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Tuning(True, True, compiled, bf16, cuda_graph, tuple(notes))
