"""Imports the modules that a user names with `--import` or `imports:`, and finds their source files.

A checkpoint's content never gets here.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import itertools
import logging
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from adllie_arch.errors import UserError, summarize_error

_INSTALLATION_DIRECTORIES = ("site-packages", "dist-packages")
_imported_modules: list[str] = []


def list_imported_modules() -> list[str]:
    """Return what `import_user_modules` has imported in this process: module names, and absolute paths."""
    return list(_imported_modules)


@functools.cache
def _parse_imports(source: bytes) -> list[tuple[int, str]]:
    """Return the relative level and the dotted name of everything that `source` imports, in functions too."""
    imports = []
    with contextlib.suppress(SyntaxError, ValueError):  # reported if the module is imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                imports += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                imports += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
    return imports


def _iterate_module_files(directory: Path, dotted_name: str) -> Iterator[Path]:
    """Yield the files under `directory` that importing `dotted_name` runs."""
    for part in filter(None, dotted_name.split(".")):
        yield from filter(Path.is_file, (directory / f"{part}.py", directory / part / "__init__.py"))
        directory /= part


def _locate_module(entry: str) -> tuple[Path, list[Path]]:
    """Return the directory that a module is imported from, and its file or every file of its top-level package."""
    if entry.endswith(".py"):
        return Path(entry).parent, [Path(entry)]
    spec = importlib.util.find_spec(entry.partition(".")[0])
    if spec and spec.submodule_search_locations:  # a package may import its modules by scanning its directory
        directories = list(map(Path, spec.submodule_search_locations))
        return directories[0].parent, [file for directory in directories for file in directory.rglob("[!.]*.py")]
    return (Path(spec.origin).parent, [Path(spec.origin)]) if spec and spec.origin else (Path(), [])


def _read_module_sources(entry: str) -> dict[str, str]:
    root, pending_files = _locate_module(entry)
    sources: dict[str, str] = {}
    while pending_files:
        file = pending_files.pop()
        if (key := file.relative_to(root).as_posix()) in sources or not file.is_file():
            continue
        source = file.read_bytes()
        sources[key] = source.replace(b"\r\n", b"\n").decode("latin-1")
        # The neighbours of an installed module are other projects, such as torch.
        for level, name in _parse_imports(source) if root.name not in _INSTALLATION_DIRECTORIES else ():
            if level <= key.count("/"):
                pending_files += _iterate_module_files(file.parents[level - 1] if level else root, name)
    return sources


def read_imported_sources(entries: Iterable[str]) -> list[dict[str, str]]:
    """Return, for each module name or .py path, its source and that of the neighbouring modules that it imports."""
    return [_read_module_sources(entry) for entry in entries]


def _reject_shadowed_neighbours(entry: str) -> None:
    """Raise UserError if a module that `entry` imports from its directory would come from another user directory.

    Python has one module per name, so `entry` would silently run the other directory's code.
    """
    root = _locate_module(entry)[0]
    user_directories = {Path.cwd(), *(_locate_module(name)[0] for name in _imported_modules)}
    search_path = [Path(directory).absolute() for directory in sys.path]
    earlier_directories = user_directories.intersection(itertools.takewhile(lambda path: path != root, search_path))
    sources = _read_module_sources(entry).values() if root.name not in _INSTALLATION_DIRECTORIES else ()
    names = [name for source in sources for level, name in _parse_imports(source.encode("latin-1")) if not level]
    for name, directory in itertools.product(names, earlier_directories):
        own_file, other_file = (next(_iterate_module_files(path, name), None) for path in (root, directory))
        if own_file and other_file:
            raise UserError(f"{entry} imports {own_file}, but Python would load {other_file}: rename one of them")


def _append_search_path(directory: Path) -> None:
    """Append, as a user's `random.py` or `datasets/` at the front would shadow an installed module."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()


def _import_file(path: Path) -> None:
    _append_search_path(path.parent)  # the file may import its siblings
    _reject_shadowed_neighbours(str(path))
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
    _reject_shadowed_neighbours(name)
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
        logging.getLogger(__name__).warning(f"Importing {name}")
        try:
            _import_file(Path(name)) if name.endswith(".py") else _import_module(name)
        except UserError:
            raise
        except Exception as error:  # the module can raise anything
            raise UserError(_describe_import_error(name, error)) from error
        _imported_modules.append(name)
