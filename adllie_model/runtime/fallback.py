"""Tries a part of the fast path without lasting effects, and gives every rank the same verdict."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from adllie_arch.errors import summarize_error


@contextlib.contextmanager
def preserve_state(root: nn.Module, device: torch.device) -> Iterator[None]:
    """Undo what a forward pass changes: buffers, attributes such as a step counter, and the random generators."""
    modules = list(root.modules())
    tables = [(table, dict(table)) for module in modules for table in (vars(module), module._buffers)]
    buffers = [(buffer, buffer.clone()) for buffer in root.buffers()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for buffer, values in buffers:
            buffer.data.copy_(values)


def find_failure(function: Callable[[], None], is_distributed: bool) -> str | None:
    """Call `function`. Return the cause of the first rank on which it raised, or None."""
    cause = None
    try:
        function()
    except Exception as error:  # Dynamo, Inductor, Triton and CUDA have no common exception type
        cause = summarize_error(getattr(error, "inner_exception", error.__cause__ or error))
    if not is_distributed:
        return cause
    causes: list[str | None] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(causes, cause)
    return next((f"rank {rank}: {cause}" for rank, cause in enumerate(causes) if cause), None)
