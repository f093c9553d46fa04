"""Runs adllie's setup immediately before and after BasicSR's `__init__`. No file of BasicSR is edited."""

import contextlib
import importlib.abc
import importlib.util
import sys
import types
import warnings
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


def _create_module(name: str, **attributes: Any) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes)


def _provide_functional_tensor() -> None:
    """BasicSR 1.4.2 imports one function from this module, which torchvision 0.17 removed."""
    name = "torchvision.transforms.functional_tensor"
    with contextlib.suppress(Exception):  # a missing or broken torchvision must only fail a BasicSR that imports it
        if name not in sys.modules and not importlib.util.find_spec(name):
            from torchvision.transforms.functional import rgb_to_grayscale

            _create_module(name, rgb_to_grayscale=rgb_to_grayscale)


def _provide_version(package_directory: Path) -> None:
    """Only installing BasicSR writes version.py, so a bare checkout cannot be imported."""
    if not PathFinder.find_spec("version", [str(package_directory)]):
        _create_module("basicsr.version", __version__="checkout", __gitsha__="unknown")


def install_plugin() -> None:
    """Register our classes and patch the runners. A failure only warns, as it must not break another program."""
    if "basicsr.utils.registry" not in sys.modules:  # a fork without registries
        return
    try:
        from adllie_model.host import registry, runner

        registry.register_components()
        runner.patch_runners()
    except Exception as error:
        warnings.warn(f"adllie could not plug into BasicSR ({error!r}); run `adllie doctor` for details", stacklevel=2)


class BasicSRLoader(importlib.abc.Loader):
    """Wraps the loader of the `basicsr` package."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        _provide_functional_tensor()
        _provide_version(Path(module.__file__ or "").parent)
        self.loader.exec_module(module)
        install_plugin()
