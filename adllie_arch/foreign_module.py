"""Calls a module that is not a `Backbone`: names its outputs, and finds the input sizes that it accepts.

The module may declare `main_output` (an index or key), `size_multiple` and `min_size` as attributes.
"""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from adllie_arch.errors import UserError, format_truncated_list, summarize_error

_SIDE_PREFIX = "output_"  # keeps the module's keys apart from adllie's, such as "estimate"
_CONVENTIONAL_NAMES = [_SIDE_PREFIX + key for key in ("image", "enhanced", "output", "out", "result", "pred")]
_MAX_SIZE_MULTIPLE = 128
# A U-Net needs a power of 2, so those come first. The odd factors are for windows and patches, such as Swin's 7.
_SIZE_MULTIPLES = [
    factor << shift for factor in (1, 3, 5, 7) for shift in range((_MAX_SIZE_MULTIPLE // factor).bit_length())
]
_MIN_PROBE_SIZE = 32
PROBE_ERRORS = (RuntimeError, ValueError, TypeError, AssertionError, LookupError, AttributeError)


def _flatten_outputs(value: Any, name: str) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {name: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {path: item for key, child in items for path, item in _flatten_outputs(child, f"{name}_{key}").items()}


def is_rgb_batch(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[1] == 3


def _list_main_candidates(outputs: dict[str, Tensor]) -> list[str]:
    """Return the names of the largest RGB outputs, or only a conventional one among them."""
    widths = {name: output.shape[-1] for name, output in outputs.items() if is_rgb_batch(output)}
    names = [name for name, width in widths.items() if all(width >= other for other in widths.values())]
    return [name for name in _CONVENTIONAL_NAMES if name in names][:1] or names


def call_module(
    module: nn.Module, image: Tensor, main_output: int | str | None = None, *, warn: bool = False
) -> dict[str, Tensor]:
    """Return the module's result under "image", and its other tensors under `output_<index or key>`.

    `warn` reports a result that only its position distinguishes from another output.
    """
    image = image.contiguous()  # an unknown network may call .view()
    call_function = getattr(module, "call_function", None)  # set by `spandrel_networks`
    result = call_function(module, image) if call_function else module(image)
    if isinstance(result, Tensor):
        return {"image": result}
    outputs = _flatten_outputs(result, _SIDE_PREFIX[:-1])
    main_output = getattr(module, "main_output", None) if main_output is None else main_output
    if isinstance(main_output, int) and isinstance(result, list | tuple) and -len(result) <= main_output < 0:
        main_output += len(result)
    names = _list_main_candidates(outputs) if main_output is None else [f"{_SIDE_PREFIX}{main_output}"]
    if not names:
        raise UserError(
            f"{type(module).__name__} returns a {type(result).__name__} with no (B, 3, H, W) tensor: "
            "return one, alone or in a list, tuple or dict"
        )
    if names[0] not in outputs:
        keys = format_truncated_list((name.removeprefix(_SIDE_PREFIX) for name in outputs), 8)
        raise UserError(f"{type(module).__name__} has no output {main_output!r}: choose from {keys}")
    if warn and len(names) > 1:
        warnings.warn(
            f"{type(module).__name__} returns {len(names)} RGB images of the same size, and the first is used as its "
            "result: select one with --set main_output=INDEX_OR_KEY, or with the option or attribute main_output",
            stacklevel=1,
        )
    return {"image": outputs.pop(names[0]), **outputs}


def _find_size_error(compute_image: Callable[[int], Tensor], side: int) -> str | None:
    """Return why the module does not accept a square input of `side` pixels, or None if it does."""
    try:
        output = compute_image(side)
    except UserError:
        raise
    except PROBE_ERRORS as error:
        return f"fails on a {side}x{side} RGB image ({summarize_error(error)})"
    if output.ndim == 4 and (output.shape[-1] % side or output.shape[-2] % side):
        return f"fails on a {side}x{side} RGB image (it returns {tuple(output.shape)})"
    return None


def find_size_multiple(module: nn.Module, compute_image: Callable[[int], Tensor]) -> int:
    """Return the first of `_SIZE_MULTIPLES` of which `module` accepts two consecutive multiples as the side.

    `compute_image(side)` returns its result for a square input. Raises UserError with the last failure's cause.
    """
    for multiple in _SIZE_MULTIPLES:
        side = max(_MIN_PROBE_SIZE // multiple, 2) * multiple + multiple
        if not (cause := _find_size_error(compute_image, side) or _find_size_error(compute_image, side + multiple)):
            return multiple
    raise UserError(
        f"{type(module).__name__} {cause}: use a network that maps one tensor of 3 channels to one of the same shape, "
        "and set its attribute size_multiple if it restricts the size"
    )


def find_min_size(module: nn.Module, compute_image: Callable[[int], Tensor], multiple: int) -> int:
    """Return the declared `min_size`, or else a small side that `module` accepts, as a multiple of `multiple`.

    Reflection padding, pooling and instance normalization all fail on a feature map of one pixel.
    """
    if declared_size := getattr(module, "min_size", None):
        return -(-declared_size // multiple) * multiple
    side = multiple
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as the variance of one element
        while side < _MAX_SIZE_MULTIPLE and _find_size_error(compute_image, side):
            side *= 2
    return side


def get_float_parameter(module: nn.Module) -> Tensor:
    """Return a tensor with the dtype and device of `module`, whose parameters may also be integer or complex."""
    return next((parameter for parameter in module.parameters() if parameter.dtype.is_floating_point), torch.empty(0))


def copy_module(module: nn.Module) -> nn.Module:
    """Like `copy.deepcopy`, which rejects attributes with a `grad_fn`: a stored feature map, or `weight_norm`'s."""
    values = (value for submodule in module.modules() for value in vars(submodule).values())
    memo = {id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and value.grad_fn}
    return copy.deepcopy(module, memo)
