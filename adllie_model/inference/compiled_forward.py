"""Compiles a network for at most one batch shape, in float32, if measured times show that this shortens the run."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs
from adllie_arch.errors import summarize_error

_COMPILE_SECONDS, _DEEP_COMPILE_SECONDS = 60, 180
_DEEP_TENSOR_COUNT = 400
_SAFETY_FACTOR = 3  # compiling removes only part of the eager time, and both times are estimates
_MIN_MEASURED_SECONDS = 5  # a few leading images of one size do not predict the sizes of the rest


def _pad_batch(values: Tensor, padding_count: int) -> Tensor:
    padded = torch.cat([values, values[-1:].expand(padding_count, *values.shape[1:])])
    return padded.contiguous()  # other strides would recompile


def estimate_compile_seconds(network: nn.Module) -> float:
    return _DEEP_COMPILE_SECONDS if len(list(network.parameters())) > _DEEP_TENSOR_COUNT else _COMPILE_SECONDS


class CompilePolicy:
    """Sizes are unknown until decoding, so each shape is assumed to keep its frequency among the remaining images."""

    def __init__(self, image_count: int, compile_seconds: float) -> None:
        self.image_count, self.compile_seconds = image_count, compile_seconds
        self.finished_count = 0
        self.bottleneck_seconds: dict[tuple[int, ...], float] = {}

    def record_batch(self, shape: Sequence[int], network_seconds: float, other_seconds: float) -> None:
        """Record the host's time on a (B, C, H, W) batch: launching and awaiting the network, and everything else.

        `other_seconds` is subtracted: while the host also waits for readers or writers, those limit the throughput.
        """
        self.finished_count += shape[0]
        key = tuple(shape)
        if key in self.bottleneck_seconds:
            self.bottleneck_seconds[key] += network_seconds - other_seconds
        else:  # the first batch of a shape includes loading kernels and planning convolutions
            self.bottleneck_seconds[key] = 0

    def should_compile(self, shape: Sequence[int]) -> bool:
        measured_seconds = self.bottleneck_seconds.get(tuple(shape), 0)
        if measured_seconds < _MIN_MEASURED_SECONDS:
            return False
        remaining_seconds = measured_seconds * (self.image_count - self.finished_count) / self.finished_count
        return remaining_seconds > _SAFETY_FACTOR * self.compile_seconds


class CompiledForward:
    """Holds a copy of the weights, so it must not outlive a run. After a failure, the caller runs eagerly."""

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
            cause = summarize_error(error.__cause__ or error)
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
