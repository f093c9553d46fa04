"""Stores compiled functions on disk, so that a later process runs them without tracing again.

Dynamo checks its assumptions with guards, which only tracing can rebuild. A stored function is instead identified by a
digest of all that tracing can read, which is sufficient only for code that keeps no Python state.
"""

import functools
import hashlib
import inspect
import io
import logging
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

import adllie_arch
from adllie_arch.errors import summarize_error
from adllie_model.files import open_atomic

_logger = logging.getLogger(__name__)


@functools.cache
def _compute_file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else path


@functools.cache
def _describe_installation() -> tuple[Any, ...]:
    from torch._inductor.codecache import CacheBase  # slow to import

    directories = Path(adllie_arch.__path__[0]), Path(__file__).parents[1]
    sources = [_compute_file_digest(str(path)) for root in directories for path in sorted(root.rglob("*.py"))]
    system = CacheBase.get_system()["hash"]  # the GPU, CUDA and Triton
    return sources, system, sys.version, str(torch.__version__), torch.backends.cpu.get_cpu_capability()


class _DescribingPickler(pickle.Pickler):
    """Writes a tensor's metadata in place of its values, and with `by_identity` a module's id in place of its state."""

    def __init__(self, file: io.BytesIO, by_identity: bool) -> None:
        super().__init__(file)
        self.fast = True  # the memo would make equal values differ by their identity
        self.by_identity = by_identity
        self.indices: dict[int, int] = {}  # a graph has one input for a tensor that is passed twice

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            index = self.indices.setdefault(id(value), len(self.indices))
            return index, tuple(value.shape), value.stride(), str(value.dtype), str(value.device), value.requires_grad
        if isinstance(value, nn.Module) and self.by_identity:
            return id(value), value.training
        if isinstance(value, nn.Module):  # it may refer to its parent
            is_new = id(value) not in self.indices
            index = self.indices.setdefault(id(value), len(self.indices))
            return None if is_new else index
        if isinstance(value, type) and issubclass(value, nn.Module):
            return _describe_class(value)
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, _compute_file_digest(value.__code__.co_filename), cells
        if isinstance(value, set | frozenset):  # their order changes with the hash seed
            return sorted(value)
        if isinstance(value, OrderedDict) and all(isinstance(key, int) for key in value):  # hooks, by global counter
            return list(value.values())
        return None


def _describe_class(module_class: type) -> tuple[str, list[str]]:
    """Return the name of a class, and the source files of its methods, which another package may have replaced."""
    members = (member for base in module_class.__mro__ for member in vars(base).values())
    digests = {_compute_file_digest(item.__code__.co_filename) for item in members if isinstance(item, FunctionType)}
    return f"{module_class.__module__}.{module_class.__qualname__}", sorted(digests)


def _compute_digest(*values: Any, by_identity: bool = False) -> str:
    autocast = [torch.is_autocast_enabled(name) and str(torch.get_autocast_dtype(name)) for name in ("cpu", "cuda")]
    file = io.BytesIO()
    _DescribingPickler(file, by_identity).dump((values, autocast, torch._C._dynamo.guards.GlobalStateGuard()))
    return hashlib.sha256(file.getvalue()).hexdigest()


class StoredFunction:
    """`torch.compile(function, **settings)`, traced once for each structure of the arguments in all processes."""

    def __init__(self, function: Callable[..., Any], directory: Path, **settings: Any) -> None:
        self.function, self.directory = function, directory
        self.settings: Any = settings | {"dynamic": False}
        self.closure = dict(inspect.getclosurevars(function).nonlocals)  # a decorated function cannot be pickled
        self.by_call: dict[str, Callable[..., Any]] = {}
        self.by_structure: dict[str, Callable[..., Any]] = {}  # repeated blocks share an entry

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = _compute_digest(args, kwargs, by_identity=True)
        if key not in self.by_call:
            try:
                self.by_call[key] = self._find_variant(args, kwargs)
            except torch._dynamo.exc.BackendCompilerFailed:
                raise
            except Exception as error:  # such as a graph break
                _logger.warning(f"{self.function.__qualname__} is traced in every run ({summarize_error(error)}).")
                self.by_call[key] = torch.compile(self.function, **self.settings)
        return self.by_call[key](*args, **kwargs)

    def _find_variant(self, args: Any, kwargs: Any) -> Callable[..., Any]:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("ADLLIE_", "TORCHINDUCTOR_")))
        digest = _compute_digest(self.function, args, kwargs, self.settings, variables, _describe_installation())
        if digest not in self.by_structure:
            path = self.directory / digest
            self.by_structure[digest] = self._load_variant(path) or self._compile_variant(path, args, kwargs)
        return self.by_structure[digest]

    def _load_variant(self, path: Path) -> Callable[..., Any] | None:
        try:
            with path.open("rb") as file:
                scope = self.function.__globals__
                return torch.compiler.load_compiled_function(file, f_globals=scope, external_data=self.closure)
        except Exception as error:  # missing or damaged
            _logger.debug(f"{path} is not loaded: {summarize_error(error)}")
            return None

    def _compile_variant(self, path: Path, args: Any, kwargs: Any) -> Callable[..., Any]:
        options = {**self.settings.get("options", {}), "guard_filter_fn": lambda guards: [False] * len(guards)}
        with torch._dynamo.config.patch(enable_aot_compile=True):
            compiler: Any = torch.compile(self.function, fullgraph=True, **self.settings | {"options": options})
            variant = compiler.aot_compile((args, kwargs))
        try:
            with open_atomic(path) as file:
                file.write(variant.serialize(variant, self.closure).serialized_data)
        except Exception as error:  # such as a full disk
            _logger.warning(f"{path} is not saved ({summarize_error(error)}).")
        return variant
