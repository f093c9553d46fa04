"""Decides whether a call takes the CPU inference paths, and turns patching off for a network with forward hooks."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Hook = TypeVar("Hook", bound=Callable[..., Any])
_thread_state = threading.local()


def is_cpu_inference(features: Tensor) -> bool:
    """Return True if `features` is on the CPU, gradients are disabled and no compiler or tracer is active."""
    is_tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not is_tracing and not torch.is_grad_enabled() and features.is_cpu


def is_patching_enabled(features: Tensor) -> bool:
    """Return True if `features` may be split into patches or bands."""
    return is_cpu_inference(features) and not getattr(_thread_state, "is_patching_disabled", False)


def mark_internal_hook(hook: Hook) -> Hook:
    """Declare that a forward hook, or a `functools.partial` of it, does not turn patching off."""
    hook.is_internal_hook = True  # type: ignore[attr-defined]
    return hook


def _has_user_hook(network: nn.Module) -> bool:
    registries = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    registries += [
        hooks for module in network.modules() for hooks in (module._forward_pre_hooks, module._forward_hooks)
    ]
    return any(
        not getattr(getattr(hook, "func", hook), "is_internal_hook", False)
        for hooks in registries
        for hook in hooks.values()
    )


@contextlib.contextmanager
def _disable_patching() -> Iterator[None]:
    _thread_state.is_patching_disabled = True
    try:
        yield
    finally:
        _thread_state.is_patching_disabled = False


def disable_patching_if_hooked(network: nn.Module, image: Tensor) -> contextlib.AbstractContextManager[None]:
    """Return a context that turns patching off in this thread if any module of `network` has a user's forward hook.

    Otherwise the hook would be called once per patch, with a part of the feature map. Pre-hooks and global hooks count.
    """
    # Under torch.compile the first condition is a constant False, so only `nullcontext` is traced.
    return _disable_patching() if is_patching_enabled(image) and _has_user_hook(network) else contextlib.nullcontext()
