"""The photo and PyTorch APIs, and the command line. Each is imported on first use, so `adllie --help` is instant."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adllie.photos.enhance import RestoredPhoto, enhance, restore
    from adllie_arch import defend
    from adllie_model.losses.defence import DefenceLoss
    from adllie_model.pds.transform import RandomPDS

__version__ = "0.3.0"
__all__ = ["DefenceLoss", "RandomPDS", "RestoredPhoto", "defend", "enhance", "restore"]

_PYTORCH_API_MODULES = {
    "DefenceLoss": "adllie_model.losses.defence",
    "RandomPDS": "adllie_model.pds.transform",
    "defend": "adllie_arch",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'adllie' has no attribute '{name}'")
    return getattr(importlib.import_module(_PYTORCH_API_MODULES.get(name, "adllie.photos.enhance")), name)
