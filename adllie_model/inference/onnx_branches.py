"""Finds the Python decisions of a user's network that tracing would freeze: those on pixel values, and on sizes."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from adllie_arch.errors import UserError
from adllie_arch.foreign_module import copy_module

Decision = tuple[str, str]  # the location in the source, and the Python value
_CONVERSIONS = {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "__len__"}
_CONVERSIONS |= {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_SIZE_QUERIES = {Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel}  # type: ignore[attr-defined]
# 7680 is a multiple of the usual strides, so a branch on divisibility goes as it does at 96x128.
_LARGE_SHAPES = ((1, 3, 7776, 7808), (1, 3, 7776, 128), (1, 3, 96, 7808), (64, 3, 96, 128))


def _find_user_location() -> str | None:
    """Return the line that called torch, unless it is adllie's, whose branches suit export, or an assertion."""
    for frame, line_number in traceback.walk_stack(sys._getframe(2)):
        package, path = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_filename
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            is_assertion = linecache.getline(path, line_number).split()[:1] == ["assert"]
            return None if is_assertion or package in ("adllie_arch", "adllie_model") else f"{path}:{line_number}"
    return None


class DecisionRecorder(TorchFunctionMode):
    """Under the tracer, where sizes are tensors, records each conversion of a size to a Python value.

    Converting a tensor that depends on the pixels raises UserError. `function_names` has every function called.
    """

    def __init__(self) -> None:
        super().__init__()
        self.decisions: list[Decision] = []
        self.function_names: set[str] = set()
        self.pixel_tensors = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = getattr(function, "__name__", ""), tree_leaves((args, kwargs))
        self.function_names.add(name)
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        is_size_query = function in _SIZE_QUERIES or name == "__len__"
        uses_pixels = not is_size_query and any(tensor in self.pixel_tensors for tensor in tensors)
        location = _find_user_location() if name in _CONVERSIONS else None
        if location and uses_pixels:
            cause = f"{location} turns pixel values into a Python value, which the file would hold as a constant"
            raise UserError(f"{cause}: use tensor operations, such as torch.where")
        result = function(*args, **kwargs or {})
        if location:
            self.decisions.append((location, str(result)))
        for output in tree_leaves(args[0] if name == "__setitem__" else result) if uses_pixels else ():
            if isinstance(output, Tensor):
                self.pixel_tensors[output] = True
        return result


class _MetaMode(TorchFunctionMode):
    """Computes only the shapes of what depends on a meta tensor. As under the tracer, sizes are scalar tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(operand, Tensor) and operand.is_meta for operand in tree_leaves((args, kwargs))):
            if function is Tensor.__bool__:  # an assertion on pixel values
                return True
            args, kwargs = tree_map_only(Tensor, lambda item: item.to("meta") if item.ndim else item, (args, kwargs))
        result = function(*args, **kwargs or {})
        if function not in _SIZE_QUERIES:
            return result
        return tuple(map(torch.tensor, result)) if isinstance(result, tuple) else torch.tensor(result)


def _list_decisions(module: nn.Module, shape: tuple[int, ...]) -> list[Decision]:
    """Runs a copy, as a module may cache tensors."""
    module, image = copy_module(module), torch.empty(shape, device="meta")
    with _MetaMode(), DecisionRecorder() as recorder:
        module(image)
    return recorder.decisions


def check_size_branches(module: nn.Module, checked_shapes: Iterable[tuple[int, ...]]) -> None:
    """Raise UserError if a large input takes a path that none of the numerically checked shapes takes."""
    checked_paths = [_list_decisions(module, shape) for shape in checked_shapes]
    for shape in _LARGE_SHAPES:
        if (path := _list_decisions(module, shape)) not in checked_paths:
            location = next(iter(set(path).difference(*checked_paths)), (path or checked_paths[0])[0])[0]
            raise UserError(f"{location} depends on the input's size, and the file would not: pass --size HxW")
