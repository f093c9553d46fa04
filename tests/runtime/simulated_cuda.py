"""Stand-ins for CUDA's streams and graphs, with which a CPU runs the control flow of the graphed step."""

import contextlib
from types import SimpleNamespace

import torch


def simulate_streams(set_attribute, capture):
    """`capture(graph)` is the context manager that replaces `torch.cuda.graph`. Returns the stream."""
    stream = SimpleNamespace(device=torch.device("cpu"), wait_stream=id, record_event=lambda: torch.cuda)
    stubs = {
        "graph": lambda graph, *arguments, **options: capture(graph),
        "CUDAGraph": SimpleNamespace,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        **dict.fromkeys(("stream", "device"), contextlib.nullcontext),
        **dict.fromkeys(("synchronize", "graph_pool_handle"), lambda *arguments: None),
        **dict.fromkeys(("get_sync_debug_mode", "set_sync_debug_mode"), lambda *arguments: None),
    }
    for name, stub in stubs.items():
        set_attribute(torch.cuda, name, stub)
    set_attribute(torch.Tensor, "pin_memory", lambda tensor: tensor)
    set_attribute(torch._C, "_cuda_endAllocateToPool", lambda *arguments: None)
    return stream
