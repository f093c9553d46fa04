"""Builds and detects the architectures of spandrel, an optional dependency."""

import functools
import importlib.util
import inspect
import json
from collections.abc import Mapping
from typing import Any, get_args

import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.errors import UserError, require_extra, suggest_alternative, summarize_error
from adllie_arch.foreign_module import PROBE_ERRORS

SPANDREL_TYPE = "Spandrel"


def is_spandrel_installed() -> bool:
    return importlib.util.find_spec("spandrel") is not None


def _call_padded(call_function: Any, requirements: Any, scale: int, model: nn.Module, image: Tensor) -> Tensor:
    """Like a descriptor's own call, which cannot be used: it disables gradients and clamps the result."""
    height, width = image.shape[-2:]
    if requirements.square and height != width:
        side = max(height, width)
        padded = F.pad(image, (0, side - width, 0, side - height), mode="replicate")
        return call_function(model, padded)[..., : scale * height, : scale * width]
    return call_function(model, image)


def _list_models() -> dict[str, tuple[Any, type[nn.Module]]]:
    """Return each architecture and model class by name: the architecture's, or for its further classes their own."""
    import spandrel

    models = {}
    for entry in spandrel.MAIN_REGISTRY:
        (model_type,) = get_args(vars(type(entry.architecture))["__orig_bases__"][0])  # Architecture[A | B]
        for index, model_class in enumerate(get_args(model_type) or [model_type]):
            models[model_class.__name__ if index else str(entry.architecture.id)] = entry.architecture, model_class
    return models


def build_spandrel_network(architecture: str, **hyperparameters: Any) -> nn.Module:
    """Return an untrained model of spandrel's, such as "NAFNet". `hyperparameters` are its constructor's keywords."""
    require_extra("spandrel", f"the type {SPANDREL_TYPE}")
    models = _list_models()
    if architecture not in models:
        remedy = suggest_alternative(str(architecture), models)
        raise UserError(f"spandrel has no architecture '{architecture}': {remedy}")
    loader, model_class = models[architecture]
    keywords = inspect.signature(model_class).parameters
    if unknown := [name for name in hyperparameters if name not in keywords]:
        raise UserError(f"{architecture} has no option '{unknown[0]}': {suggest_alternative(unknown[0], keywords)}")
    try:
        model: Any = model_class(**hyperparameters)
        descriptor: Any = loader.load(model.state_dict())  # it has the calling convention
    except PROBE_ERRORS as error:
        raise UserError(
            f"spandrel cannot build {architecture} ({summarize_error(error)}): check its options"
        ) from error
    requirements = descriptor.size_requirements
    model.size_multiple, model.min_size = requirements.multiple_of, max(requirements.minimum, 1)
    model.call_function = functools.partial(_call_padded, descriptor._call_fn, requirements, descriptor.scale)
    return model


def detect_spandrel_network(state: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """Return the network block and the weights, with spandrel's key names, if spandrel recognizes `state`."""
    if not is_spandrel_installed():
        return None
    import spandrel

    try:
        descriptor: Any = spandrel.ModelLoader().load_from_state_dict(dict(state))
        keywords = inspect.signature(type(descriptor.model)).parameters
        options = {
            name: value
            for name, value in descriptor.model.hyperparameters.items()
            if name in keywords and value != keywords[name].default
        }
        name = next(name for name, (_, model_class) in _list_models().items() if model_class is type(descriptor.model))
        config = json.loads(json.dumps({"type": SPANDREL_TYPE, "architecture": name, **options}))
    except Exception:  # a detector that matches only some of the keys can raise anything
        return None
    return config, dict(descriptor.model.state_dict())
