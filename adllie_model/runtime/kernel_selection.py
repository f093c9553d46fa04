"""Compares kernel calls with their PyTorch definitions on the device. A call is used only if it is equal and faster."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor
from torch._inductor.async_compile import get_compile_threads
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from adllie_arch.triton_support import compute_relative_error, measure_milliseconds
from adllie_model.files import open_atomic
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

    def compute_key(self) -> str:
        """Return a name that is the same in every process, and on every GPU of one model."""
        device = self.arguments[0].device
        model = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        arguments = [value[:3] if isinstance(value, TensorSpec) else value for value in self.arguments]
        return hashlib.sha256(f"{model} {self.operator} {arguments}".encode()).hexdigest()[:16]


class Comparison(NamedTuple):
    """A kernel against its definition."""

    error: float
    tolerance: float
    kernel_ms: float
    baseline_ms: float


_FAILED = Comparison(math.inf, 0, math.inf, 0)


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


def compare_call(call: Call) -> Comparison:
    """Run a call and its definition on random inputs."""
    first: TensorSpec = call.arguments[0]
    generator = torch.Generator(first.device).manual_seed(0)  # leaves the run's random stream alone
    arguments = call.create_arguments(
        lambda spec: torch.randn(spec.extent, dtype=spec.dtype, device=spec.device, generator=generator)
    )
    definition = getattr(definitions, call.operator._opname)
    # Inductor would fuse the addition of a bias, the only vector among the arguments, into a neighbouring kernel.
    baseline = [None if isinstance(value, Tensor) and value.ndim == 1 else value for value in arguments]
    error = compute_relative_error(call.operator(*arguments), definition(*arguments))
    times = measure_milliseconds(call.operator, arguments), measure_milliseconds(definition, baseline)
    return Comparison(error if _propagates_nan(call, arguments) else math.inf, _TOLERANCE[first.dtype], *times)


def _compare_calls(calls: list[Call]) -> dict[str, Comparison]:
    comparisons = dict.fromkeys(map(Call.compute_key, calls), _FAILED)
    with ThreadPoolExecutor(get_compile_threads()) as pool:  # LLVM and ptxas release the GIL
        compiled_calls = list(itertools.compress(calls, pool.map(_compile_kernels, calls)))
    for call in compiled_calls:
        try:
            with torch.cuda.device(call.arguments[0].device), torch.autocast("cuda", enabled=False):
                comparisons[call.compute_key()] = comparison = compare_call(call)
            logger.debug("%s: %s", call, comparison)
        except Exception as error:  # such as too little shared memory on this card
            logger.debug("%s does not run: %s", call, error)
    return comparisons


class KernelSelector:
    """Selects the calls that equal their definitions and take less time.

    Each comparison is made once and stored in `path`, so that timing noise cannot change a choice between processes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.overrides: dict[str, bool] = {}  # by call, whether it counts as faster

    def _read_comparisons(self) -> dict[str, Comparison]:
        rows = json.loads(self.path.read_text()) if self.path.exists() else {}
        return {key: Comparison(*row) for key, row in rows.items()}

    def get_choices(self) -> dict[str, bool]:
        """Return whether each call counts as faster, for `repeat_choices`."""
        return {key: row.kernel_ms < row.baseline_ms for key, row in self._read_comparisons().items()} | self.overrides

    def repeat_choices(self, choices: Mapping[str, bool]) -> None:
        """Follow an earlier run's timings. Only their differences are kept, as they are part of the caches' keys."""
        self.overrides = dict(sorted(choices.items() - self.get_choices().items()))

    def select_calls(self, calls: Iterable[Call]) -> set[Call]:
        keys = {call: call.compute_key() for call in calls}
        with FileLock(self.path.with_suffix(".lock")), _disable_current_modes(), torch.no_grad():
            comparisons = self._read_comparisons()
            if new_calls := [call for call, key in keys.items() if key not in comparisons]:
                comparisons |= _compare_calls(new_calls)
                with open_atomic(self.path) as file:
                    file.write(json.dumps(comparisons).encode())
        is_faster = self.get_choices()
        return {
            call
            for call, key in keys.items()
            if comparisons[key].error <= comparisons[key].tolerance and is_faster[key]
        }
