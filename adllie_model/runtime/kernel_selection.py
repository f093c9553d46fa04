"""Compares kernel calls with their PyTorch definitions on the device. A call is used only if it is equal and faster."""

import logging
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.async_compile import get_compile_threads
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from adllie_arch.triton_support import compute_relative_error, measure_milliseconds
from adllie_model.runtime.kernels import definitions

logger = logging.getLogger(__name__)
# Relative to the result's norm. cuDNN rounds float32 operands to TF32, and the definitions round bf16 results twice.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 1e-2, torch.float16: 2e-3}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def extent(self) -> int:
        """The number of elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class Call(NamedTuple):
    """One of the operators in `kernels`, with a `TensorSpec` in place of each tensor."""

    operator: Any
    arguments: tuple[Any, ...]

    def create_arguments(self, allocate: Callable[[TensorSpec], Tensor]) -> list[Any]:
        return [
            allocate(value).as_strided(value.shape, value.strides) if isinstance(value, TensorSpec) else value
            for value in self.arguments
        ]


_decisions: dict[Call, bool] = {}


def _compile_kernels(call: Call) -> bool:
    arguments = call.create_arguments(lambda spec: torch.empty(spec.extent, dtype=spec.dtype, device="meta"))
    try:
        with torch.cuda.device(call.arguments[0].device):  # a new thread starts on device 0
            call.operator(*arguments)
    except Exception as error:  # Triton's errors share no base class
        logger.debug("%s does not compile: %s", call, error)
        return False
    return True


def _propagates_nan(call: Call, arguments: list[Any]) -> bool:
    """The guard against non-finite steps depends on this, and a fused ReLU may return 0. Overwrites an input."""
    arguments[0][(0,) * arguments[0].ndim] = math.nan
    return any(result.isnan().any() for result in tree_leaves(call.operator(*arguments)))


def _is_equal_and_faster(call: Call) -> bool:
    first: TensorSpec = call.arguments[0]
    generator = torch.Generator(first.device).manual_seed(0)  # leaves the run's random stream alone
    arguments = call.create_arguments(
        lambda spec: torch.randn(spec.extent, dtype=spec.dtype, device=spec.device, generator=generator)
    )
    definition = getattr(definitions, call.operator._opname)
    # Inductor would fuse the addition of a bias, the only vector among the arguments, into a neighbouring kernel.
    baseline = [None if isinstance(value, Tensor) and value.ndim == 1 else value for value in arguments]
    try:
        error = compute_relative_error(call.operator(*arguments), definition(*arguments))
        kernel_ms = measure_milliseconds(call.operator, arguments)
        baseline_ms = measure_milliseconds(definition, baseline)
        if not _propagates_nan(call, arguments):
            error = math.inf
    except Exception as failure:  # such as too little shared memory on this card
        logger.debug("%s does not run: %s", call, failure)
        return False
    logger.debug("%s: %.4f ms against %.4f ms, relative error %.1e", call, kernel_ms, baseline_ms, error)
    return error <= _TOLERANCE[first.dtype] and kernel_ms < baseline_ms


def select_calls(calls: Iterable[Call]) -> set[Call]:
    """Return the calls that equal their definitions on random inputs, and take less time."""
    calls = dict.fromkeys(calls)
    new_calls = [call for call in calls if call not in _decisions]
    with ThreadPoolExecutor(get_compile_threads()) as pool:  # LLVM and ptxas release the GIL
        compiled = list(pool.map(_compile_kernels, new_calls))
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cuda", enabled=False):
        for call, is_compiled in zip(new_calls, compiled, strict=True):
            with torch.cuda.device(call.arguments[0].device):
                _decisions[call] = is_compiled and _is_equal_and_faster(call)
    return {call for call in calls if _decisions[call]}
