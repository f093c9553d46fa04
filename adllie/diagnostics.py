"""The checks of `adllie doctor --gpu`. Each compares a fast path with its fallback, on generated data."""

import functools
import importlib.metadata
import importlib.util
import io
import math
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import skimage.data
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import adllie
from adllie_arch.errors import UserError, summarize_error
from adllie_arch.scan.op import selective_scan
from adllie_arch.scan.operands import Operands
from adllie_arch.scan.selection import create_operands
from adllie_arch.triton_support import can_build_kernels, compute_relative_error
from adllie_model.losses.vgg import build_vgg_layers
from adllie_model.option_files import load_option_file
from adllie_model.overrides import override_items
from adllie_model.pds import PDS, apply_attack
from adllie_model.plugin import builders
from adllie_model.runtime.acceleration import choose_tuning
from adllie_model.training.batch import Batch
from adllie_model.training.guard import flatten_tensors
from adllie_model.training.state import capture_state, restore_state
from adllie_model.training.step import TrainingStep

_REPLAY_STEP = 5  # by this step, the CUDA graph has been captured
# Small enough to compile in about a minute, with dense and depthwise convolutions, attention and the defence.
_SMALL_NETWORK = {"type": "RetinexFormerPlus", "n_feat": 16, "num_blocks": [1, 0, 1]}


class Result(NamedTuple):
    """A row of the report."""

    name: str
    error: float
    tolerance: float
    ms: float | None = None
    fallback_ms: float | None = None
    note: str = ""


def measure_throughput(function: Callable[[], object], device: torch.device) -> float:
    """Return the milliseconds per call, over about a second in which the host may run ahead. A CPU makes one call."""
    call_count, seconds = 0, 0.0
    while not call_count or (device.type == "cuda" and seconds < 0.5):
        call_count = 2 * call_count or 1
        torch.get_device_module(device).synchronize()
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start_time
    return 1000 * seconds / call_count


def _create_pairs(count: int, size: int) -> Batch:
    """Return dark and noisy crops of a photo. On random pixels, bf16's gradients are far less accurate."""
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    photo = F.interpolate(photo, max(2 * size, 256), mode="bilinear", antialias=True)[0]
    corners = torch.randint(photo.shape[-1] - size, (count, 2), generator=torch.Generator().manual_seed(0))
    references = torch.stack([photo[:, top : top + size, left : left + size] for top, left in corners])
    dark = references / 5
    return {"lq": apply_attack(dark, PDS().attack(dark, 3e-5, 1e-4, seed=0), noise_only=True), "gt": references}


def _create_small_options(device: torch.device) -> dict[str, Any]:
    """Return the options of the run that is checked if the user names none."""
    dataset = {"gt_size": 128, "batch_size_per_gpu": 8} if device.type == "cuda" else {"gt_size": 32}
    train = {"total_iter": 1, "optim_g": {"type": "Adam", "lr": 2e-4}, "consist_opt": {"type": "NoiseConsistencyLoss"}}
    return {"network_g": _SMALL_NETWORK, "datasets": {"train": dataset}, "train": train}


def _build_step(opt: dict[str, Any], device: torch.device, fast: bool) -> TrainingStep:
    """Build the step of `opt` with L1 as its reconstruction loss, and the same initial weights in every call."""
    torch.manual_seed(0)
    train = {key: value for key, value in opt["train"].items() if key == "consist_opt" or not builders.is_loss_key(key)}
    train |= {"pixel_opt": {"type": "L1Loss"}, "fast": fast, "grad_clip": None}
    with tempfile.TemporaryDirectory() as directory:
        if amd := opt["train"].get("metric_opt"):  # a random VGG costs the same time, but must not steer the gradient
            path = str(Path(directory, "vgg.safetensors"))
            safetensors.torch.save_model(nn.Sequential(*build_vgg_layers(amd.get("network", "vgg19")).values()), path)
            train["metric_opt"] = amd | {"weights": path, "loss_weight": 1e-9}
        opt = opt | {"train": train}
        objective = builders.build_objective(opt, builders.build_network(opt))
    return TrainingStep(objective, builders.build_training_config(opt), choose_tuning(fast, device), device)


def _run_steps(step: TrainingStep, batch: Batch, learning_rate: float) -> tuple[Tensor, float]:
    """Return the last loss, and the seconds until the first was known."""
    start_time = time.perf_counter()
    step(batch, learning_rate)["l_total"].item()
    start_up_seconds = time.perf_counter() - start_time
    losses = [step(batch, learning_rate)["l_total"].clone() for _ in range(_REPLAY_STEP - 1)]
    return losses[-1], start_up_seconds


def check_training(opt: dict[str, Any], device: torch.device) -> Iterator[Result]:
    """Compare the fast step with eager float32, then a resumed fast run with an uninterrupted one."""
    dataset, name = opt["datasets"]["train"], opt["network_g"]["type"]
    pairs = _create_pairs(dataset.get("batch_size_per_gpu", 2), dataset.get("gt_size") or 128)
    batch = builders.build_batch_planner(opt)(pairs, 1)
    if device.type == "cuda":  # as a loader delivers it
        batch = {key: value.contiguous().pin_memory() for key, value in batch.items()}
    losses, gradients, times = [], [], []
    for fast in (False, True):  # a learning rate of 0 keeps the weights equal
        step = _build_step(opt, device, fast)
        loss, start_up_seconds = _run_steps(step, batch, 0.0)
        losses.append(loss)
        gradients.append(flatten_tensors([weight.grad for weight in step.clipped if weight.grad is not None]))
        times.append(measure_throughput(functools.partial(step, batch, 0.0), device))
    note = f"{step.tuning}; first step in {start_up_seconds:.0f} s"
    yield Result(f"{name}: loss", compute_relative_error(*losses[::-1]), 0.02, times[1], times[0], note)
    yield Result(f"{name}: gradient", compute_relative_error(*gradients[::-1]), 0.05)

    torch.save([capture_state(step, 0, 0, 0), step.objective.state_dict()], file := io.BytesIO())
    initial_weights = flatten_tensors(step.clipped).detach()
    _run_steps(step, batch, 1e-5)
    expected = flatten_tensors(step.clipped).detach() - initial_weights
    step = _build_step(opt, device, fast=True)
    state, weights = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    step.objective.load_state_dict(weights)
    restore_state(step, state)
    note = f"first step in {_run_steps(step, batch, 1e-5)[1]:.0f} s"
    error = compute_relative_error(flatten_tensors(step.clipped).detach() - initial_weights, expected)
    yield Result(f"{name}: updates after a resume", error, 0.05, note=note)


def run_scan(operands: Operands) -> list[Tensor]:
    """Return the scan's output and, if the operands require them, its gradients."""
    y = selective_scan(operands)
    return [y, *torch.autograd.grad(y, operands[:6], operands.u.detach())] if y.requires_grad else [y]


def check_scan(device: torch.device) -> Iterator[Result]:
    """Compare the Triton scan with the PyTorch one. A GPU runs the largest layer of RetinexMamba's training step."""
    shape = (8, 4, 80, 16, 128, 128) if device.type == "cuda" else (1, 2, 4, 4, 2, 2)
    operands = create_operands(device, shape, rank=3)
    for tensor in operands[:6]:
        tensor.requires_grad_()
    results, times = [], []
    for backend in ("triton", "torch"):
        with override_items(os.environ, ADLLIE_SCAN=backend):
            results.append(run_scan(operands))
            times.append(measure_throughput(functools.partial(run_scan, operands), device))
    yield Result("selective scan, with gradients", compute_relative_error(*results), 1e-3, times[0], times[1])


def check_kernels(device: torch.device) -> Iterator[Result]:
    """Compare one call of each kernel with PyTorch. A slower kernel is no fault, as training would not select it."""
    from adllie_model.runtime import kernel_selection  # imports Triton
    from adllie_model.runtime.kernels import dense, depthwise, spectrum

    is_fast = device.type == "cuda"
    batch, side = (8, 128) if is_fast else (1, 8)
    dtype = torch.bfloat16 if is_fast and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32

    def describe(*shape: int, dtype: torch.dtype = torch.float32, layout: Any = torch.contiguous_format) -> Any:
        strides = torch.empty(shape, device="meta", memory_format=layout).stride()
        return kernel_selection.TensorSpec(shape, strides, dtype, device)

    x, plane = describe(batch, 16, side, side, dtype=dtype, layout=torch.channels_last), describe(batch, 3, side, side)
    for operator, *arguments in (
        (dense.convolve_dense, x, describe(16, 16, 3, 3), describe(16), 1, 1, False, 0.1, None, False),
        (dense.differentiate_dense_weight, x, x, 3, 1, 1, True),
        (dense.multiply_split_k, describe(batch, 16, side**2, dtype=dtype), describe(batch, side**2, 16, dtype=dtype)),
        (depthwise.convolve_depthwise, x, describe(16, 1, 3, 3), describe(16)),
        (depthwise.differentiate_depthwise, x, x, describe(16, 1, 3, 3)),
        (spectrum.invert_spectrum, plane, plane, 2 * side - 2),
    ):
        comparison = kernel_selection.compare_call(kernel_selection.Call(operator, tuple(arguments)))
        yield Result(f"kernel {operator._opname}", *comparison)


def check_tiling(device: torch.device) -> Iterator[Result]:
    """Compare the default model's tiled result on `device` with its untiled result on the CPU."""
    crops = _create_pairs(8, 512) if device.type == "cuda" else _create_pairs(32, 64)
    photo = torch.cat(list(crops["lq"]), -1)  # a strip needs the fewest pixels to be tiled
    results, times = [], []
    for options in ({"device": device, "memory": 0.05}, {"device": "cpu"}):
        enhance = functools.partial(adllie.enhance, photo, **options)
        results.append(enhance())
        times.append(measure_throughput(enhance, torch.device("cpu")))
    error = compute_relative_error(*results)
    yield Result("tiled inference", error, 0.01, times[0], times[1], "the fallback is untiled, on the CPU")


def _format_row(result: Result) -> str:
    verdict = "ok" if result.error <= result.tolerance else "**FAILED**"
    times = ("" if ms is None else f"{ms:.3f}" if ms < 1 else f"{ms:.1f}" for ms in (result.ms, result.fallback_ms))
    cells = result.name, verdict, f"{result.error:.1e}", f"{result.tolerance:g}", *times, result.note
    return f"| {' | '.join(cells)} |"


def generate_report(device: torch.device, option_files: list[Path]) -> Iterator[str]:
    """Yield each line of Markdown as soon as it is known. Raises UserError at the end if a check has failed."""
    runs = {path.name: load_option_file(path, "network_g", "datasets", "train") for path in option_files}
    checks: dict[str, Callable[[torch.device], Iterator[Result]]] = {}
    if not runs:
        checks["tiled inference"], runs["training"] = check_tiling, _create_small_options(device)
        if importlib.util.find_spec("triton") and (device.type == "cpu" or can_build_kernels(device)):
            checks |= {"kernels": check_kernels, "selective scan": check_scan}
    checks |= {name: functools.partial(check_training, opt) for name, opt in runs.items()}
    versions = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    packages = ", ".join(f"{name} {versions.get(name, 'missing')}" for name in ("triton", "basicsr"))
    yield f"- {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, {platform.platform()}"
    yield f"- adllie {adllie.__version__}, Python {platform.python_version()}, torch {torch.__version__}, {packages}"
    yield ""
    yield "| check | result | relative error | limit | ms | fallback, ms | note |"
    yield "|---" * 7 + "|"
    failure_count = 0
    for name, check in checks.items():
        try:
            for result in check(device):
                failure_count += not result.error <= result.tolerance
                yield _format_row(result)
        except Exception as error:  # the other checks may still explain it
            failure_count += 1
            cause = re.sub("[|`]", " ", summarize_error(error))
            yield _format_row(Result(name, math.nan, 0, note=f"`{type(error).__name__}: {cause}`"))
    if failure_count:
        raise UserError(f"{failure_count} of the checks failed: paste the report into a bug report")
