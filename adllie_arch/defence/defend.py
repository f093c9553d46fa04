"""Adds the defence to a module that is already built, for a user's own training loop."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from adllie_arch.defence.defended import Defended
from adllie_arch.errors import UserError
from adllie_arch.foreign_module import copy_module, get_float_parameter


def defend(
    network: nn.Module, sites: Sequence[str] | str = (), bottleneck: Sequence[str] | str = (), **options: Any
) -> Defended:
    """Return a copy of `network` with the noise predictor, and a DA-MoE block after each named submodule.

    `sites` get both experts, and `bottleneck` only the Gaussian one. Without any, the error lists the valid names.
    `options` are the other keywords of `Defended`. Until it is trained, the copy gives the output of `network`, whose
    state-dict keys, device, dtype and mode it keeps.
    """
    if not isinstance(network, nn.Module):
        raise UserError(f"network must be an nn.Module instance, got {network!r:.80}: build the network first")
    if any(getattr(module, "has_defence", False) for module in network.modules()):
        raise UserError(f"{type(network).__name__} already has the defence: use it as it is, or pass the plain network")
    # Sites are forward hooks, so defending the same module twice would apply each block twice.
    defended = Defended(copy_module(network), sites, bottleneck, **options)
    parameter = get_float_parameter(network)
    defended.defence.to(parameter.device, parameter.dtype)
    # `train()` would also change the layers that the user has put in eval mode.
    defended.training = defended.defence.train(network.training).training
    return defended
