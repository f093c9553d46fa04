"""Loads the network that `--weights` and `--set` describe, or adapts a caller's `nn.Module`."""

import contextlib
import functools
import inspect
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from adllie_arch import load_network
from adllie_arch.backbone import Backbone, Outputs, check_rgb_channels
from adllie_arch.errors import UserError, suggest_alternative
from adllie_arch.foreign_module import call_module, copy_module, find_min_size, find_size_multiple
from adllie_arch.registry import get_network_factories
from adllie_arch.weights import get_packaged_path, resolve_weights_path
from adllie_model.runtime.device import get_network_device, use_precision

Weights = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
Settings = Sequence[tuple[str, Any]]
# Keywords of `load_network`, not of a constructor
_LOADER_SETTINGS: dict[str, Any] = {"key": str, "type": str, "plus": bool, "main_output": int | str}


def list_weight_files(weights: Weights) -> list[Path]:
    paths = [weights] if isinstance(weights, str | os.PathLike) else weights or [get_packaged_path()]
    return [resolve_weights_path(path) for path in paths]


def _validate_setting(key: str, value: Any) -> Any:
    """Validate against the keywords of every registered network, as the checkpoint has not been read yet."""
    from adllie_model.options import validate_value  # pydantic is slow to import

    if key in _LOADER_SETTINGS:
        return validate_value(_LOADER_SETTINGS[key], value, f"--set {key}")
    parameters = [
        parameter
        for factory in get_network_factories().values()
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD and parameter.name != "network"  # `Defended` takes a module
    ]
    if not (annotations := [parameter.annotation for parameter in parameters if parameter.name == key]):
        names = {parameter.name for parameter in parameters} | _LOADER_SETTINGS.keys()
        raise UserError(f"no network has a setting '{key}': {suggest_alternative(key, names)}")
    # A third-party constructor may have no annotations, or unevaluated ones.
    types = [hint for hint in annotations if hint is not inspect.Parameter.empty and not isinstance(hint, str)]
    return validate_value(functools.reduce(operator.or_, types), value, f"--set {key}") if types else value


def open_network(weights: Weights = None, settings: Settings = ()) -> Backbone:
    """Return a frozen network that maps RGB to RGB of the same size. The default is the packaged model."""
    files, options = list_weight_files(weights), {key: _validate_setting(key, value) for key, value in settings}
    network = load_network(*files, **options)
    check_rgb_channels(network.image_channels, files[0])
    if network.scale != 1:
        raise UserError(f"{files[0]} upscales by {network.scale}: use a network of scale 1, or BasicSR's test runner")
    return network.requires_grad_(False)


class _ModuleAdapter(Backbone):
    """Registers no hooks, unlike the wrapper of `Defended`, so it also takes TorchScript modules."""

    is_third_party = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.eval()
        device = get_network_device(module)

        def compute_image(side: int) -> Tensor:
            return call_module(module, torch.full((1, 3, side, side), 0.5, device=device), warn=True)["image"]

        with torch.no_grad(), use_precision(device):
            self.size_multiple = getattr(module, "size_multiple", None) or find_size_multiple(module, compute_image)
            self.min_size = find_min_size(module, compute_image, self.size_multiple)

    def restore(self, image: Tensor) -> Outputs:
        output = call_module(self.module, image)["image"]
        if output.shape != image.shape:
            raise UserError(
                f"{type(self.module).__name__} returns {tuple(output.shape)} for an input of {tuple(image.shape)}: "
                "weights must map one RGB tensor (B, 3, H, W) to one of the same shape"
            )
        return {"image": output}


def _unwrap_module(module: nn.Module) -> nn.Module:
    """Remove the wrappers of `torch.compile` and data parallelism, which hide a `Backbone`'s attributes."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_module(module.module)
    inner_module = dict(module.named_children()).get("_orig_mod")
    return module if inner_module is None else _unwrap_module(inner_module)


@contextlib.contextmanager
def adapt_module(module: nn.Module, device: torch.device) -> Iterator[Backbone]:
    """Provide `module` as a float32 backbone on `device`. It is copied if it has another dtype or device."""
    module = _unwrap_module(module)
    tensors = itertools.chain(module.parameters(), module.buffers())
    if any(item.device != device or (item.is_floating_point() and item.dtype != torch.float32) for item in tensors):
        module = copy_module(module).float().to(device)
    if isinstance(module, Backbone) and module.scale != 1:
        raise UserError(f"weights must be a network of scale 1, got scale {module.scale}")
    training_modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        yield module if isinstance(module, Backbone) else _ModuleAdapter(module)
    finally:
        for submodule, mode in training_modes.items():  # parents come first, and `train` may be overridden
            if submodule.training != mode:
                submodule.train(mode)
        for submodule, mode in training_modes.items():  # a shared submodule has several parents
            submodule.training = mode
