"""Chooses the device that a command runs on."""

import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Iterator

import torch
from torch import nn

from adllie_arch.errors import UserError

_logger = logging.getLogger(__name__)
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)[a-z]?")


def find_cuda_mismatch() -> str | None:
    """Return the cause and the remedy if this build of PyTorch has no kernels for a GPU that it reports available."""
    matches = filter(None, map(_ARCHITECTURE.fullmatch, torch.cuda.get_arch_list()))  # none under ROCm
    builds = [(match[1], (int(match[2]), int(match[3]))) for match in matches]
    if not builds:
        return None
    capability = torch.cuda.get_device_capability()
    # A binary runs on the later cards of its generation, and PTX on all later cards.
    if any(built <= capability and (kind == "compute" or built[0] == capability[0]) for kind, built in builds):
        return None
    remedy = "update PyTorch"
    if all(capability < built for _, built in builds):
        command = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
        remedy = f"install its CUDA 12.6 build ({command})"
    return f"PyTorch {torch.__version__} has no kernels for this GPU (sm_{capability[0]}{capability[1]}): {remedy}"


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning(message)


def has_usable_cuda() -> bool:
    """Return True if there is a GPU that PyTorch has kernels for. Logs the remedy if it has none."""
    if not torch.cuda.is_available():
        return False
    if mismatch := find_cuda_mismatch():
        _warn_once(f"Using the CPU, as {mismatch}")
    return not mismatch


def choose_device(name: str | torch.device | None = None, dtype: torch.dtype = torch.float32) -> torch.device:
    """Return the named device, which must support `dtype`. The default is CUDA if it is usable, else the CPU."""
    if name is None:
        return torch.device("cuda" if has_usable_cuda() else "cpu")
    try:
        probe = torch.zeros(1, dtype=dtype, device=name)
        probe.item()  # the meta device allocates, but holds no values
    except Exception as error:  # each backend has its own exception type
        mismatch = str(name).startswith("cuda") and torch.cuda.is_available() and find_cuda_mismatch()
        raise UserError(mismatch or f"device '{name}' is unavailable: omit --device, or pass cpu or cuda:N") from error
    return probe.device


def get_network_device(network: nn.Module) -> torch.device:
    tensors = itertools.chain(network.parameters(), network.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def use_precision(device: torch.device, bf16: bool = False) -> contextlib.AbstractContextManager[object]:
    """Run in float32, even inside the caller's autocast. Only a direct user of `Accelerated` gets `bf16`."""
    if not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


@contextlib.contextmanager
def disable_cudnn_benchmark() -> Iterator[None]:
    """Make cuDNN choose by heuristics. Its search reserves a workspace of any size that fits, for every new shape."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
