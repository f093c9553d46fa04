"""Runs adllie's setup immediately before and after BasicSR's `__init__`."""

import importlib.abc
import sys
import types
import warnings
from pathlib import Path
from typing import Any

from adllie_model.host.patches import Stage, apply_patches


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
        apply_patches(Stage.BEFORE_IMPORT, Path(module.__file__ or "").parent)
        self.loader.exec_module(module)
        install_plugin()
