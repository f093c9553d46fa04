"""Routes each site's output through its DA-MoE block, also when activation checkpointing recomputes the site.

The hooks hold no state, so a network can be copied, pickled, replicated by DataParallel or called from several threads.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from adllie_arch.backbone import Outputs
from adllie_arch.cpu.dispatch import mark_internal_hook
from adllie_arch.errors import UserError

_thread_state = threading.local()


class _Scope:
    """The blocks and the estimate of one forward pass, or of its recomputation."""

    def __init__(self, blocks: nn.ModuleList, estimate: Tensor) -> None:
        self.blocks, self.estimate = blocks, estimate
        self.is_open = True
        self.ran_with_gradients: dict[int, bool] = {}  # by site index; False inside a reentrant checkpoint

    def close(self) -> None:
        self.is_open = False


@mark_internal_hook
def apply_block_hook(index: int, module: nn.Module, inputs: Any, features: Tensor) -> Tensor:
    scope = getattr(_thread_state, "scope", None)
    if scope is None or not scope.is_open:  # the wrapped network was called directly
        return features
    if not torch.compiler.is_compiling():
        scope.ran_with_gradients[index] = torch.is_grad_enabled() or scope.ran_with_gradients.get(index, False)
    return scope.blocks[index](features, scope.estimate)


class _BackwardPass:
    """Reopens a forward pass's scope from the gradient of its outputs until the gradient of `marker`.

    Autograd runs nodes in reverse order of creation. `marker` and `estimate` are created before the forward pass, so
    their hooks run after every recomputation, and the backward passes of two calls do not interleave.
    """

    def __init__(self, blocks: nn.ModuleList, estimate: Tensor) -> None:
        self.scope = _Scope(blocks, estimate)
        self.deferred_sites: list[int] = []  # those whose experts get gradients only by recomputation

    def open_scope(self, gradient: Tensor) -> None:
        self.scope.is_open, _thread_state.scope = True, self.scope
        # `torch.autograd.grad` does not reach `marker`.
        torch.autograd.Variable._execution_engine.queue_callback(self.scope.close)

    def close_scope(self, gradient: Tensor) -> None:
        self.scope.close()
        if not all(self.scope.ran_with_gradients.get(index) for index in self.deferred_sites):
            raise UserError(
                "a site runs under no_grad, or in a reentrant checkpoint none of whose inputs requires a gradient, "
                "so its experts cannot train: pass use_reentrant=False, or choose another site"
            )

    def add_estimate_gradient(self, gradient: Tensor) -> Tensor:
        accumulated, self.scope.estimate.grad = self.scope.estimate.grad, None
        return gradient if accumulated is None else gradient + accumulated


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _attach_backward_pass(outputs: Outputs, scope: _Scope, marker: Tensor) -> Outputs:
    backward_pass = _BackwardPass(scope.blocks, scope.estimate)
    marker.register_hook(backward_pass.close_scope)
    if deferred_sites := [index for index, had_gradients in scope.ran_with_gradients.items() if not had_gradients]:
        backward_pass.deferred_sites = [index for index in deferred_sites if _is_trainable(scope.blocks[index])]
        if scope.estimate.requires_grad:
            # A reentrant checkpoint runs its own backward pass, which would free the predictor's graph: use a leaf.
            backward_pass.scope.estimate = scope.estimate.detach().requires_grad_()
            scope.estimate.register_hook(backward_pass.add_estimate_gradient)
            marker = marker + 0 * scope.estimate.sum()
    for name, output in outputs.items():
        if output.requires_grad or (name == "image" and backward_pass.deferred_sites):
            outputs[name] = output + marker
            outputs[name].register_hook(backward_pass.open_scope)
    return outputs


def run_with_blocks(compute_outputs: Callable[[], Outputs], blocks: nn.ModuleList, estimate: Tensor) -> Outputs:
    """Call `compute_outputs` with the site hooks applying `blocks` under `estimate`."""
    # A compiled graph recomputes its own operations, and calls no hook.
    is_compiling = torch.compiler.is_compiling()
    may_recompute = not is_compiling and torch.is_grad_enabled() and not torch.jit.is_tracing()
    marker = torch.zeros((), device=estimate.device, requires_grad=True).clone() if may_recompute else None
    outer_scope = None if is_compiling else getattr(_thread_state, "scope", None)
    scope = _thread_state.scope = _Scope(blocks, estimate.clone() if may_recompute else estimate)
    try:
        outputs = compute_outputs()
    finally:
        _thread_state.scope = outer_scope
    return outputs if marker is None else _attach_backward_pass(outputs, scope, marker)
