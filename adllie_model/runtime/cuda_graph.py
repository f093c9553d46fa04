"""Replays a whole training step as one CUDA graph."""

import atexit
import weakref
from collections import deque
from collections.abc import Callable

import torch

from adllie_arch.backbone import Outputs
from adllie_model.runtime.acceleration import disable_cudnn_benchmark, make_fast_path_error

Batch = dict[str, torch.Tensor]
_QUEUED_STEPS = 8


def _release_graph(reference: "weakref.ref[GraphedStep]") -> None:
    """NCCL does not shut down while a graph that holds its calls is alive."""
    if step := reference():
        step.graph = None


class GraphedStep:
    """Calls `step` normally for a few batches, which compiles and autotunes it, then captures it once and replays it.

    Capturing executes nothing, so every batch still gives exactly one update. A new batch shape frees the old
    graph and warms up again: progressive training never returns to a shape.
    """

    def __init__(self, step: Callable[[Batch], Outputs], stream: torch.cuda.Stream, warm_up: int) -> None:
        self.step, self.stream, self.warm_up = step, stream, warm_up
        self.queued: deque[torch.cuda.Event] = deque()
        self._reset_graph({})
        atexit.register(_release_graph, weakref.ref(self))

    def _reset_graph(self, batch: Batch) -> None:
        self.graph: torch.cuda.CUDAGraph | None = None
        self.report: Outputs = {}
        self.calls = 0
        device = self.stream.device
        self.inputs = {key: torch.empty(value.shape, dtype=value.dtype, device=device) for key, value in batch.items()}

    def __call__(self, batch: Batch) -> Outputs:
        """The report is overwritten by the next call."""
        with torch.cuda.device(self.stream.device), disable_cudnn_benchmark():
            return self._run_step(batch)

    def _run_step(self, batch: Batch) -> Outputs:
        if {key: value.shape for key, value in batch.items()} != {key: v.shape for key, v in self.inputs.items()}:
            torch.cuda.synchronize()  # the old graph may still be running
            self._reset_graph(batch)
        for key, value in batch.items():  # only a copy from pinned memory lets the host run ahead
            self.inputs[key].copy_(value.contiguous().pin_memory() if value.is_cpu else value, non_blocking=True)
        self.calls += 1
        if self.calls <= self.warm_up:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.report = self.step(self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
        else:
            self.graph = self.graph or self._capture_graph()
            self.graph.replay()
            self._limit_queue()
        return self.report

    def _limit_queue(self) -> None:
        """Each queued step holds a pinned batch. Waiting for an old one bounds that, and never idles the device."""
        self.queued.append(torch.cuda.current_stream().record_event())
        if len(self.queued) > _QUEUED_STEPS:
            self.queued.popleft().synchronize()

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        try:
            # thread_local: the loader's pinning thread and NCCL's watchdog go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.report = self.step(self.inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise make_fast_path_error("a CUDA graph", error.__context__ or error) from error
        return graph
