"""Checks that Triton kernels can be built for a device, and measures their error and time there."""

import functools
import importlib.util
import math
import os
import shutil
import sysconfig
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_MIN_COMPUTE_CAPABILITY = 7
_TIMED_CALLS = 5
_DELAY_CYCLES = 3_000_000  # about 2 ms, in which the host queues every timed call


@functools.cache
def can_build_kernels(device: torch.device) -> bool:
    """Triton builds a small C launcher, and slim images have no compiler or no Python headers."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < _MIN_COMPUTE_CAPABILITY:
        return False
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    has_headers = Path(sysconfig.get_path("include", scheme), "Python.h").is_file()
    return bool(compiler and has_headers and importlib.util.find_spec("triton"))


def measure_milliseconds(function: Callable[..., Any], arguments: list[Any]) -> float:
    """Return the least device time of several calls, without the host's launch overhead. A CPU times one."""
    if next(value for value in tree_leaves(arguments) if isinstance(value, torch.Tensor)).is_cpu:
        return 1000 * timeit.timeit(lambda: function(*arguments), number=1)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_CALLS + 1)]
    torch.cuda._sleep(_DELAY_CYCLES)
    events[0].record()
    for event in events[1:]:
        function(*arguments)
        event.record()
    events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Return the largest relative error among some tensors. NaN counts as infinity."""
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    errors = [(a - e).norm(dtype=torch.float32) / e.norm(dtype=torch.float32) for a, e in pairs if e.numel()]
    return torch.stack(errors).nan_to_num(math.inf, math.inf).max().item()
