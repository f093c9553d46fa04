"""Finds and reads option files, the shipped ones by name, and resolves their `imports`."""

import difflib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adllie_arch.errors import UserError
from adllie_arch.user_modules import import_user_modules
from adllie_model.options import convert_numeric_strings
from adllie_model.yaml_loading import load_yaml_file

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


def read_option_document(path: Path, *required_keys: str) -> dict[str, Any]:
    """Return the content of an option file. Raises UserError unless each of `required_keys` is a block of it."""
    if not os.path.isfile(path):
        matches = difflib.get_close_matches(path.as_posix().removesuffix(".yml"), list_shipped_names(), 1, 0.8)
        suggestion = f", or did you mean the shipped {matches[0]}?" if matches else ""
        raise UserError(f"there is no option file {path}: check the path{suggestion}")
    if not isinstance(document := load_yaml_file(path), dict):
        raise UserError(f"{path} has no `name` or any other key: pass an option file")
    for key in required_keys:
        if not isinstance(document.get(key), dict):
            raise UserError(f"{path} has no {key} block: pass an option file such as train_FourLLIE_plus")
    return document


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


def load_option_file(name: Path, *required_keys: str) -> dict[str, Any]:
    """Find and read an option file outside a BasicSR run, and import its `imports`."""
    document = read_option_document(path := find_option_file(name), *required_keys)
    import_user_modules(resolve_imports(document, path))
    return convert_numeric_strings(document)
