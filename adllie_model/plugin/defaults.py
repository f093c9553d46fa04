"""Adds the default value of every key that a run's options omit."""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY, MODEL_REGISTRY

from adllie_arch.registry import get_network_factories
from adllie_model.data.options import DatasetOptions
from adllie_model.evaluation.validator import ValidationOptions
from adllie_model.plugin.builders import get_registry_entries, is_loss_key
from adllie_model.plugin.model import ADLLIEModel
from adllie_model.training.config import TrainingConfig
from adllie_model.training.optimizer import RESERVED_KEYWORDS
from adllie_model.training.schedule import SCHEDULES


def _get_defaults(factory: Any) -> dict[str, Any]:
    """Return the defaults that an option file can express. None is omitted, as BasicSR distinguishes it from absent."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(factory).parameters.items()}
    for field in dataclasses.fields(factory) if dataclasses.is_dataclass(factory) else ():
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    encodable = {}
    for name in defaults.keys() - {"scheduler", *RESERVED_KEYWORDS}:  # the default schedule has no `type`
        with contextlib.suppress(TypeError):
            encodable[name] = json.loads(json.dumps(defaults[name], default=dataclasses.asdict))
    return {name: value for name, value in sorted(encodable.items()) if value is not None}


def _merge_defaults(block: Any, defaults: Any) -> Any:
    if not isinstance(defaults, dict) or not isinstance(block, dict | None):
        return block
    block = block or {}
    return defaults | block | {key: _merge_defaults(block[key], defaults[key]) for key in block.keys() & defaults}


def _fill_typed_block(block: Any, factories: Mapping[str, Any]) -> Any:
    """Fill a block whose `type` is in `factories`, and the `network` that it wraps."""
    if not isinstance(block, dict) or str(block.get("type")) not in factories:
        return block
    wrapped = {"network": _fill_typed_block(block["network"], factories)} if "network" in block else {}
    return {"type": block["type"]} | _merge_defaults(block | wrapped, _get_defaults(factories[block["type"]]))


def fill_defaults(opt: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of validated training options with their defaults. Other models' own defaults are unknown."""
    opt = json.loads(json.dumps(opt, default=str))
    networks = get_network_factories()
    networks |= get_registry_entries(ARCH_REGISTRY) | {"Defended": networks["Defended"]}
    opt["network_g"] = _fill_typed_block(opt.get("network_g"), networks)
    for key, block in opt["datasets"].items():
        opt["datasets"][key] = _fill_typed_block(block, {"PDSPairedDataset": DatasetOptions})
    train = opt["train"]
    for key in filter(is_loss_key, train):
        train[key] = _fill_typed_block(train[key], get_registry_entries(LOSS_REGISTRY))
    if issubclass(get_registry_entries(MODEL_REGISTRY)[opt["model_type"]], ADLLIEModel):
        train["optim_g"] = _fill_typed_block(train["optim_g"], vars(torch.optim))
        train["scheduler"] = _fill_typed_block(train.get("scheduler"), SCHEDULES)
        opt["train"] = _merge_defaults(train, _get_defaults(TrainingConfig))
        opt["val"] = _merge_defaults(opt["val"], _get_defaults(ValidationOptions))
    return dict(opt)
