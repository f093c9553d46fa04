"""Adds our classes and functions to BasicSR's registries. Any other registration of the same name takes precedence.

A name that other projects use too, such as `SSIMLoss` or `Restormer`, is only a fallback of `Registry.get`. It is
absent from `in`, `keys` and iteration, so a program that registers its own class if the name is free still does so.
"""

import re
from typing import Any

from basicsr.utils import registry as basicsr_registries

import adllie_arch
from adllie_model import losses
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.data.forks import FORK_DATASETS
from adllie_model.plugin.builders import build_defended
from adllie_model.plugin.forks import ImageCleanModel
from adllie_model.plugin.metrics import METRIC_FUNCTIONS
from adllie_model.plugin.model import ADLLIEModel

COMPONENTS: dict[str, dict[str, Any]] = {
    "ARCH_REGISTRY": {**adllie_arch.NETWORKS, "Defended": build_defended},
    "DATASET_REGISTRY": {"PDSPairedDataset": PDSPairedDataset, **FORK_DATASETS},
    "LOSS_REGISTRY": {name: getattr(losses, name) for name in losses.__all__},
    "METRIC_REGISTRY": METRIC_FUNCTIONS,
    "MODEL_REGISTRY": {"ADLLIEModel": ADLLIEModel, "ImageCleanModel": ImageCleanModel},
}
_OWN_NAME_PATTERN = re.compile(
    r".*Plus|ADLLIEModel|AMDLoss|Defended|NoiseConsistencyLoss|PDSPairedDataset|calculate_ssim_luma"
)


def _is_registered(registry: Any, name: str) -> bool:
    return name in registry or f"{name}_basicsr" in registry


def _add_fallback_lookup(registry: Any, components: dict[str, Any]) -> None:
    """Make `registry.get` return one of `components` if nothing is registered under its name."""
    original_function = registry.get

    def get_entry(name: str, *args: Any, **kwargs: Any) -> Any:
        if name in components and not _is_registered(registry, name):
            return components[name]
        return original_function(name, *args, **kwargs)

    registry.get, registry.fallback_entries = get_entry, components


def _allow_reregistration(registry: Any, components: dict[str, Any]) -> None:
    """Let a later registration replace one of `components`. BasicSR asserts on a duplicate name."""
    original_function = registry._do_register

    def register_entry(name: str, *args: Any, **kwargs: Any) -> None:
        if name in components and registry._obj_map.get(name) is components[name]:
            del registry._obj_map[name]
        original_function(name, *args, **kwargs)

    registry._do_register = register_entry


def register_components() -> None:
    for registry_name, components in COMPONENTS.items():
        registry = getattr(basicsr_registries, registry_name)
        for name, entry in components.items():
            if _OWN_NAME_PATTERN.fullmatch(name) and not _is_registered(registry, name):
                registry._do_register(name, entry)
        _allow_reregistration(registry, components)
        _add_fallback_lookup(registry, components)
