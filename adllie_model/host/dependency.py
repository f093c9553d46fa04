"""Locates and imports BasicSR, and reports a missing or broken installation as a UserError."""

import importlib.util
from pathlib import Path
from types import ModuleType

from adllie_arch.errors import UserError


def require_basicsr() -> None:
    """Raise UserError unless BasicSR is installed. It is not imported, which would take seconds."""
    if importlib.util.find_spec("basicsr") is None:
        shim_directory = Path(__file__).with_name("build_shim")
        command = f"PYTHONPATH={shim_directory} pip install --no-deps --no-build-isolation basicsr==1.4.2"
        raise UserError(f"this needs BasicSR: install it with `{command}`")


def import_basicsr() -> ModuleType:
    """Import BasicSR. Importing `adllie_model` has installed the hook that registers our classes."""
    require_basicsr()
    try:
        return importlib.import_module("basicsr")
    except ImportError as error:
        remedy = "install the missing dependency"
        if any(library in str(error) for library in ("libGL", "libglib", "libxcb")):
            remedy = "install the system packages libgl1 and libglib2.0-0"
        raise UserError(f"BasicSR cannot be imported ({error}): {remedy}") from error
