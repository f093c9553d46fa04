"""Loads the optional packages and the weights of the learned metrics."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from adllie_arch.errors import UserError


def import_extra(module_name: str) -> ModuleType:
    """Import a module of an optional package, whose extra has the package's name."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        extra = module_name.partition(".")[0]
        arguments = "--no-deps pyiqa" if extra == "pyiqa" else extra  # its requirements include a second OpenCV
        raise UserError(f"this metric needs the {extra} package ({error}): run `pip install {arguments}`") from error


@contextlib.contextmanager
def translate_load_errors(description: str, weights: str | None) -> Iterator[None]:
    """Convert a failure to download or read weights to a UserError, and redirect the library's output to stderr."""
    if weights and not Path(weights).expanduser().is_file():
        raise UserError(f"there is no file {weights}: correct the path of {description}")
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # pyiqa uses deprecated torchvision arguments
            yield
    except Exception as error:  # failed downloads and corrupt files raise many exception types
        if weights:
            raise UserError(f"{weights} is damaged, or is not {description}: pass a valid copy") from error
        raise UserError(
            f"cannot download {description} ({type(error.__cause__ or error).__name__}): go online, or pass a local "
            "copy with `weights:` in an option file or with --metric-weights"
        ) from error
