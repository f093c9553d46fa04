"""Loads the network that `--weights` and `--set` describe."""

import functools
import inspect
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adllie_arch import load_network
from adllie_arch.backbone import Backbone, check_rgb_channels
from adllie_arch.errors import UserError, suggest_alternative
from adllie_arch.registry import get_network_factories
from adllie_arch.weights import get_packaged_path, resolve_weights_path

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
