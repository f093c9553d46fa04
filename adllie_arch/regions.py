"""Marks the parts of a deep network that are compiled separately, so that repeated blocks share one compiled graph."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
_thread_state = threading.local()


def compile_region(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function or method compiled inside `use_region_compiler`, and unchanged elsewhere.

    It compiles once for each shape of its arguments and weights. A region that another one calls is inlined.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        compiler = None if torch.compiler.is_compiling() else getattr(_thread_state, "compiler", None)
        return (function if compiler is None else compiler(function))(*args, **kwargs)

    return wrapper


@compile_region
def apply_compiled(layer: Callable[..., R], *inputs: Any, **keywords: Any) -> R:
    """Call a layer as a region of its own."""
    return layer(*inputs, **keywords)


@contextlib.contextmanager
def use_region_compiler(compiler: Compiler) -> Iterator[None]:
    """Pass each region that this thread calls through `compiler`, which should cache its results."""
    _thread_state.compiler = compiler
    try:
        yield
    finally:
        _thread_state.compiler = None
