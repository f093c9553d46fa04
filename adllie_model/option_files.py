"""Finds the shipped option files by name, and resolves the `imports` of an option file."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adllie_arch.errors import UserError

_WHEEL_DIRECTORY = Path(__file__).with_name("shipped_options")  # setup.py copies options/ here
SHIPPED_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else Path(__file__).parents[1] / "options"


def list_shipped_names() -> list[str]:
    """Return the names that `find_option_file` takes, such as "train_FDN" and "LOLBlur/test_FDN"."""
    paths = SHIPPED_DIRECTORY.rglob("*.yml")
    return sorted(path.relative_to(SHIPPED_DIRECTORY).as_posix().removesuffix(".yml") for path in paths)


def find_option_file(path: str | os.PathLike[str]) -> Path:
    """Return `path` or, if there is no such file, the shipped file of that name. `options/` and `.yml` are optional."""
    path = Path(os.path.expanduser(path))
    name = path.as_posix().removeprefix("options/").removesuffix(".yml")
    if os.path.isfile(path) or name not in list_shipped_names():
        return path
    logging.getLogger(__name__).warning(f"Using the shipped option file {SHIPPED_DIRECTORY / name}.yml")
    return SHIPPED_DIRECTORY / f"{name}.yml"


def resolve_imports(document: Mapping[str, Any], option_path: str | os.PathLike[str]) -> list[str]:
    """Return the entries of `imports`. A .py file is searched beside the option file, then in the current directory."""
    value = document.get("imports")
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"imports cannot be {value!r}: write a list of module names and .py files")

    def resolve_path(name: str) -> str:
        sibling = Path(option_path).parent / os.path.expanduser(name)
        return os.path.abspath(sibling if os.path.isfile(sibling) else os.path.expanduser(name))

    return [resolve_path(name) if name.endswith(".py") else name for name in names]
