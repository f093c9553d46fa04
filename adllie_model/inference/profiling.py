"""Measures a network's parameters, FLOPs, latency and memory."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError, summarize_error
from adllie_model.inference.engine import Engine
from adllie_model.inference.memory_budget import MAX_BYTES_PER_PIXEL, PeakMemoryMode, get_free_bytes
from adllie_model.runtime.device import get_network_device

Shape = tuple[int, int, int, int]  # (B, 3, H, W)


class Latency(NamedTuple):
    median_ms: float
    first_call_seconds: float  # includes any compilation
    run_count: int


@dataclass(frozen=True)
class Profile:
    """The cost of one forward pass. Its fields are the keys of `adllie profile --json`."""

    parameters: int
    defence_parameters: int  # included in `parameters`
    flops: int
    latency_ms: float
    first_call_seconds: float
    run_count: int
    weight_bytes: int
    peak_bytes: int  # includes `weight_bytes`


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _count_flops_on_device(network: nn.Module, shape: Shape, device: torch.device) -> int:
    """Enabled gradients turn off the CPU's patching, and a function mode turns off fused attention layers."""
    replica = copy.deepcopy(network).eval().requires_grad_(False).to(device)
    image = torch.full(shape, 0.1, device=device)
    counter = FlopCounterMode(display=False)
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), BaseTorchFunctionMode(), counter:
        replica(image)
    return counter.get_total_flops()


def count_flops(network: nn.Module, shape: Shape) -> int:
    """Count 2 for each multiply-add of the convolutions and matrix products. FFTs and scans are not counted."""
    try:
        return _count_flops_on_device(network, shape, torch.device("meta"))  # allocates and computes nothing
    except (RuntimeError, TypeError):  # the network reads a tensor's values, or has unregistered tensors
        return _count_flops_on_device(network, shape, get_network_device(network))


def create_dark_image(shape: Shape, device: torch.device) -> Tensor:
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 5).to(device)


@torch.no_grad()
def measure_latency(forward: Callable[[Tensor], Tensor], image: Tensor, min_seconds: float = 3) -> Latency:
    """After a warm-up, call `forward` at least once, and for at least `min_seconds`."""

    def time_call() -> float:
        start_time = time.perf_counter()
        forward(image)[(0,) * image.ndim].item()  # waits for the device
        return time.perf_counter() - start_time

    warm_up_seconds = [time_call() for _ in range(1 if image.is_cpu else 4)]  # the third call captures a CUDA graph
    deadline, seconds = time.perf_counter() + min_seconds, [time_call()]
    while time.perf_counter() < deadline:
        seconds.append(time_call())
    return Latency(1000 * statistics.median(seconds), warm_up_seconds[0], len(seconds))


@torch.no_grad()
def _measure_activation_bytes(network: Backbone, image: Tensor) -> int:
    """Return the peak of an eager pass: CUDA's allocations, and on other devices the live tensors."""
    if image.is_cuda:
        torch.cuda.reset_peak_memory_stats(image.device)
        initial_bytes = torch.cuda.memory_allocated(image.device)
        network(image.clone())
        return torch.cuda.max_memory_allocated(image.device) - initial_bytes
    with PeakMemoryMode() as tracker:
        network(image.clone())  # so that the input is counted
    return tracker.peak_bytes


def _check_memory(engine: Engine, shape: Shape) -> None:
    batch_size, _, height, width = shape
    free_bytes, estimator = get_free_bytes(engine.device), engine.memory_estimator
    estimator.check_indexable(batch_size * height * width)
    if batch_size * height * width * MAX_BYTES_PER_PIXEL <= free_bytes:
        return
    if (required_bytes := batch_size * estimator.estimate_required_bytes(height * width)) > free_bytes:
        raise UserError(
            f"a batch of {batch_size} at {height}x{width} needs about {required_bytes / 1e9:.1f} GB, and "
            f"{free_bytes / 1e9:.1f} GB are free: pass a smaller --size or --batch-size"
        )


def build_timing_protocol(device: torch.device, batch_size: int = 1, fast: bool = False) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "batch_size": batch_size,
        "fast": fast,
    }


def describe_timing(protocol: dict[str, Any]) -> list[str]:
    mode = "with train.fast's optimizations" if protocol["fast"] else "in eager float32"
    return [
        "Batch size {batch_size} on {device}, CPU threads: {threads}, PyTorch {torch}.".format(**protocol),
        f"Latency is the median {mode}.",
        "FLOPs count convolutions and matrix products only.",
    ]


def profile_network(
    network: Backbone, shape: Shape, device: torch.device, min_seconds: float = 3, fast: bool = False
) -> Profile:
    """Move `network` to `device` and measure it untiled, in eager float32. With `fast`, `Accelerated` is timed."""
    engine = Engine(network, device)
    forward: Callable[[Tensor], Tensor] = network
    if fast:
        from adllie_model.inference.accelerated import Accelerated  # slow to import

        forward = Accelerated(network)
    try:
        _check_memory(engine, shape)
        image = create_dark_image(shape, engine.device)
        latency = measure_latency(forward, image, min_seconds)
        activation_bytes = _measure_activation_bytes(network, image)
        flops = count_flops(network, shape)
    except UserError:
        raise
    except (
        RuntimeError,
        AssertionError,
        ValueError,
    ) as error:  # out of memory, or a size that the network does not accept
        raise UserError(
            f"the network fails on the shape {shape} ({summarize_error(error)}): pass another --size"
        ) from error
    weight_bytes = sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))
    return Profile(
        parameters=count_parameters(network),
        defence_parameters=count_parameters(network.get_submodule("defence")) if network.has_defence else 0,
        flops=flops,
        latency_ms=latency.median_ms,
        first_call_seconds=latency.first_call_seconds,
        run_count=latency.run_count,
        weight_bytes=weight_bytes,
        peak_bytes=weight_bytes + activation_bytes,
    )
