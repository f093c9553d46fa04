"""Compiles a network for at most one batch shape, in float32, and falls back to eager mode on failure."""

import contextlib
import gc
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs


def _pad_batch(values: Tensor, padding_count: int) -> Tensor:
    padded = torch.cat([values, values[-1:].expand(padding_count, *values.shape[1:])])
    return padded.contiguous()  # other strides would recompile


class CompiledForward:
    """Holds a copy of the weights, so it must not outlive a run."""

    def __init__(self, network: Backbone) -> None:
        self.network = network
        self.shape: torch.Size | None = None  # stays set after a failure, which is not retried
        self.accelerated: Callable[..., Tensor] | None = None

    def run_batch(self, images: Tensor, conditioning: Outputs, may_compile: bool) -> Tensor | None:
        """Return the network's result, or None if the caller must run it eagerly."""
        is_first_call = may_compile and self.shape is None
        if is_first_call:
            self.shape = images.shape
        elif not self.accelerated:
            return None
        assert self.shape is not None
        padding_count = self.shape[0] - len(images)
        if images.shape[1:] != self.shape[1:] or padding_count < 0:
            return None
        try:
            conditioning = {name: _pad_batch(values, padding_count) for name, values in conditioning.items()}
            return self._run_accelerated(_pad_batch(images, padding_count), conditioning)[: len(images)]
        except Exception as error:  # Dynamo, Inductor, Triton and graph capture have no common exception type
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
        self.release_memory()
        warnings.warn(f"compiling the network failed ({cause}); continuing in eager mode", stacklevel=2)
        return None

    def _run_accelerated(self, images: Tensor, conditioning: Outputs) -> Tensor:
        from adllie_model.inference.accelerated import Accelerated  # slow to import

        self.accelerated = self.accelerated or Accelerated(self.network, bf16=False)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("default"))  # validation sets force_eager
            if images.is_cuda:  # a failed capture would leave its own stream as the current one
                stack.enter_context(torch.cuda.stream(torch.cuda.current_stream(images.device)))
            return self.accelerated(images, **conditioning)

    def release_memory(self) -> None:
        if self.accelerated:
            self.accelerated = None
            gc.collect()  # a reference cycle holds the CUDA graph's memory pool
