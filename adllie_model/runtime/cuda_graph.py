"""Replays a whole training step as one CUDA graph."""

import atexit
import contextlib
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from adllie_arch.backbone import Outputs
from adllie_arch.errors import UserError, summarize_error
from adllie_model.runtime.device import disable_cudnn_benchmark

Batch = dict[str, torch.Tensor]
_QUEUED_STEPS = 8


def _release_graph(reference: "weakref.ref[GraphedStep]") -> None:
    """NCCL does not shut down while a graph that holds its calls is alive."""
    if step := reference():
        step.graph = None


@contextlib.contextmanager
def use_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Run on `stream`, after the current stream's work and before its next."""
    if stream is None:
        yield
        return
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


@contextlib.contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise before a blocking call reaches CUDA, which would invalidate the capture instead of ending it."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _recover_from_failed_capture(stream: torch.cuda.Stream, pool: Any) -> None:
    """An invalidated capture leaves the allocator and the random generator in capture mode."""
    with contextlib.suppress(RuntimeError):  # raised if the capture did end
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)


class GraphedStep:
    """Calls `step` normally for a few batches, which compiles and autotunes it, then captures it once and replays it.

    Capturing executes nothing, so every batch still gives exactly one update. A new batch shape frees the old
    graph and warms up again: progressive training never returns to a shape.
    """

    def __init__(self, step: Callable[[Batch], Outputs], stream: torch.cuda.Stream, warm_up: int) -> None:
        self.step, self.stream, self.warm_up = step, stream, warm_up
        self.queued: deque[torch.cuda.Event] = deque()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.release_graph()
        atexit.register(_release_graph, weakref.ref(self))

    def release_graph(self) -> None:
        """Free the graph and its inputs. The next call warms up again."""
        if self.graph:
            torch.cuda.synchronize(self.stream.device)  # it may still be running
        self.graph, self.calls = None, 0
        self.inputs: Batch = {}
        self.report: Outputs = {}

    def _has_shapes(self, batch: Batch) -> bool:
        return {key: value.shape for key, value in batch.items()} == {key: v.shape for key, v in self.inputs.items()}

    def needs_capture(self, batch: Batch) -> bool:
        """Return True if the call with `batch` would capture the graph."""
        return self.graph is None and self.calls >= self.warm_up and self._has_shapes(batch)

    def __call__(self, batch: Batch) -> Outputs:
        """The report is overwritten by the next call."""
        with torch.cuda.device(self.stream.device), disable_cudnn_benchmark():
            return self._run_step(batch)

    def _run_step(self, batch: Batch) -> Outputs:
        if self.needs_capture(batch):
            self.capture_graph()
        if not self._has_shapes(batch):
            self.release_graph()
            device = self.stream.device
            self.inputs = {key: torch.empty(v.shape, dtype=v.dtype, device=device) for key, v in batch.items()}
        for key, value in batch.items():  # only a copy from pinned memory lets the host run ahead
            self.inputs[key].copy_(value.contiguous().pin_memory() if value.is_cpu else value, non_blocking=True)
        self.calls += 1
        if self.graph is None:
            with use_stream(self.stream):
                self.report = self.step(self.inputs)
        else:
            self.graph.replay()
            self._limit_queue()
        return self.report

    def _limit_queue(self) -> None:
        """Each queued step holds a pinned batch. Waiting for an old one bounds that, and never idles the device."""
        self.queued.append(torch.cuda.current_stream().record_event())
        if len(self.queued) > _QUEUED_STEPS:
            self.queued.popleft().synchronize()

    def capture_graph(self) -> None:
        """Raises UserError if the step cannot be captured, after which it can still be called directly."""
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            # thread_local: the loader's pinning thread and NCCL's watchdog go on calling CUDA meanwhile.
            capture = torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local")
            with use_stream(self.stream), capture, _forbid_synchronization():
                self.report = self.step(self.inputs)
        except RuntimeError as error:
            _recover_from_failed_capture(self.stream, pool)
            cause = error.__context__ or error
            raise UserError(
                f"the network cannot be a CUDA graph ({summarize_error(cause)}): pass fast=False"
            ) from cause
        self.graph = graph
