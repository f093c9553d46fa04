"""Imports the modules that a user names with `--import` or `imports:`. A checkpoint's content never gets here."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from adllie_arch.errors import UserError, summarize_error

_imported_modules: list[str] = []


def list_imported_modules() -> list[str]:
    """Return what `import_user_modules` has imported in this process: module names, and absolute paths."""
    return list(_imported_modules)


def _append_search_path(directory: Path) -> None:
    """Append, as a user's `random.py` or `datasets/` at the front would shadow an installed module."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()


def _import_file(path: Path) -> None:
    _append_search_path(path.parent)  # the file may import its siblings
    # Under its own name it runs only once, even if a sibling imports it.
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        importlib.import_module(path.stem)
        return
    name = "adllie_user_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _import_module(name: str) -> None:
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        _append_search_path(Path.cwd())  # unlike `python -m`, a console script does not search it
    importlib.import_module(name)


def _suggest_module_name(path: Path, error: BaseException) -> str | None:
    """Return the dotted name of a file that has relative imports, or imports from the current directory."""
    if not isinstance(error, ImportError) or not path.parent.is_relative_to(root := Path.cwd()):
        return None
    top_level = root / (error.name or "").partition(".")[0]
    is_local = error.name and (top_level.is_dir() or Path(f"{top_level}.py").is_file())
    parts = path.relative_to(root).with_suffix("").parts
    can_import = len(parts) > 1 and all(part.isidentifier() for part in parts)
    return ".".join(parts) if can_import and (is_local or "relative import" in str(error)) else None


def _describe_import_error(name: str, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return f"there is no module '{name}': install it, or pass the path of its .py file"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    location = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    remedy = "correct the module"
    if module_name := _suggest_module_name(Path(name), error):
        remedy = f"it is part of a package, so pass its module name, {module_name}"
    return f"cannot import {name} ({type(error).__name__}: {summarize_error(error)}{location}): {remedy}"


def _normalize_name(name: str) -> str:
    if name.endswith(".py"):
        if not (path := Path(name).expanduser()).is_file():
            raise UserError(f"there is no file {name} to import: check the path")
        return str(path.resolve())
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"cannot import {name!r}: give a module name or the path of a .py file")
    return name


def import_user_modules(names: Iterable[str]) -> None:
    """Run each module or .py file once, so that it can register its classes, and report it on stderr."""
    for name in [_normalize_name(name) for name in names]:
        if name in _imported_modules:
            continue
        print(f"Importing {name}", file=sys.stderr)
        try:
            _import_file(Path(name)) if name.endswith(".py") else _import_module(name)
        except Exception as error:  # the module can raise anything
            raise UserError(_describe_import_error(name, error)) from error
        _imported_modules.append(name)
