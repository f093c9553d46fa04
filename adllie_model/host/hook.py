"""The import hook, which intercepts `import basicsr` to patch it and register our classes.

Every Python process imports this module at start-up, so it imports only modules that are already loaded.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class BasicSRFinder:
    """An entry of sys.meta_path that acts only on `basicsr`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "basicsr":
            return None
        finders = (item for item in sys.meta_path if not isinstance(item, BasicSRFinder) and hasattr(item, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.origin is None or spec.loader is None:  # not installed, or a fork without __init__.py
            return spec
        from adllie_model.host.module_loader import BasicSRLoader

        spec.loader = BasicSRLoader(spec.loader)
        return spec


def install_import_hook() -> None:
    if any(isinstance(finder, BasicSRFinder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, BasicSRFinder())
    if "basicsr" in sys.modules:
        from adllie_model.host.module_loader import install_plugin

        install_plugin()
