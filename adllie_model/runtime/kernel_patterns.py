"""Finds the nodes of a joint forward and backward graph that one of the kernels can compute."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from adllie_model.runtime.kernels import cudnn, dense, depthwise, spectrum

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
_NARROW_CHANNELS, _NARROW_POINTWISE_CHANNELS = 48, 64  # wider convolutions fill cuDNN's tiles
_MIN_PIXELS = 1024
_MAX_DEPTHWISE_SIZE = 5  # a larger window does not fit in registers
_MIN_INNER_LENGTH, _MAX_PRODUCT_SIDE = 4096, 160


class Replacement(NamedTuple):
    """A call that can replace some nodes."""

    operator: Any
    arguments: tuple[Any, ...]
    results: Mapping[Node, int | None]  # each node that it replaces, and that node's index if the call returns a list


def get_value(node: Node) -> Tensor:
    return node.meta["val"]


def _find_users(node: Node, target: Any) -> list[Node]:
    return [user for user in node.users if user.target is target]


def _get_sole_user(node: Node, target: Any) -> Node | None:
    return next(iter(_find_users(node, target)), None) if len(node.users) == 1 else None


def _skip_cast(parameter: Any) -> Any:
    """The kernels cast a weight themselves, which saves a launch."""
    return parameter.args[0] if parameter is not None and parameter.target is CONVERT else parameter


def has_adjacent_channels(node: Node) -> bool:
    return get_value(node).stride(1) == 1 and get_value(node).shape[1] > 1


def _is_planar(node: Node) -> bool:
    return not get_value(node).is_contiguous(memory_format=torch.channels_last)


class _Geometry(NamedTuple):
    size: int
    stride: int
    padding: int
    is_depthwise: bool
    is_narrow: bool


def _read_geometry(x: Node, weight: Node, options: tuple[Any, ...]) -> _Geometry | None:
    """Return None unless the convolution is square, plain or depthwise, and large enough to matter."""
    stride, padding, dilation, transposed, _, groups = options
    if get_value(x).ndim != 4 or transposed or set(dilation) != {1} or get_value(x)[:, 0].numel() < _MIN_PIXELS:
        return None
    outputs, inputs, *size = get_value(weight).shape
    if any(len(set(values)) > 1 for values in (size, stride, padding)) or padding[0] >= size[0]:
        return None
    keeps_size = stride[0] == 1 and 2 * padding[0] + 1 == size[0]
    is_depthwise = groups == outputs > 1 and inputs == 1 and keeps_size and size[0] <= _MAX_DEPTHWISE_SIZE
    if groups > 1 and not (is_depthwise and has_adjacent_channels(x)):
        return None
    channel_limit = _NARROW_CHANNELS if size[0] > 1 else _NARROW_POINTWISE_CHANNELS
    is_narrow = min(outputs, inputs) <= channel_limit or outputs % 8 > 0 or inputs % 8 > 0
    return _Geometry(size[0], stride[0], padding[0], is_depthwise, is_narrow)


def _is_comparison_with_zero(node: Any, target: Any) -> bool:
    return node.target is target and node.args[1] == 0


def _match_leaky_select(value: Node) -> tuple[float, Node, Node] | None:
    """Match `where(sign > 0, value, slope * value)`, a leaky ReLU or its gradient. Return (slope, sign, result)."""
    casts = [user for user in _find_users(value, CONVERT) if user.args[1] == torch.float32]
    users = [user for node in (value, *casts) for user in node.users if user not in casts]
    others: list[Any] = sorted(user for user in users if not _is_comparison_with_zero(user, aten.gt.Scalar))
    if [user.target for user in others] != [aten.mul.Tensor, aten.where.self]:
        return None
    product, where = others
    condition, positive, negative = where.args
    has_leaky_branches = negative is product and positive is product.args[0]
    is_leaky = has_leaky_branches and _is_comparison_with_zero(condition, aten.gt.Scalar)
    if is_leaky and len(product.users) == 1 and isinstance(slope := product.args[1], float) and slope > 0:
        result = _get_sole_user(where, CONVERT) if casts else where
        if result and get_value(result).dtype == get_value(value).dtype:
            return slope, _skip_cast(condition.args[0]), result
    return None


def _match_activation(value: Node) -> tuple[float, list[Node]]:
    """Return the slope of a ReLU or leaky ReLU that alone uses `value`, and the nodes that its output can replace.

    It also replaces the input of a leaky ReLU, as the backward pass reads only the sign of that.
    """
    if relu := _get_sole_user(value, aten.relu.default):
        return 0.0, [relu]
    if (match := _match_leaky_select(value)) and match[1] is value:
        return match[0], [match[2], value]
    return 1.0, [value]


def _skip_aliases(node: Any) -> Node:
    return _skip_aliases(node.args[0]) if node.target is aten.alias.default else node


def _match_activation_gradient(dx: Node, x: Node) -> tuple[float, Node] | None:
    """If `x` is a ReLU's or leaky ReLU's output, and `dx` only enters its gradient, return the slope and that node."""
    where: Any = _get_sole_user(dx, aten.where.self)
    if where and where.args[2] is dx and _is_comparison_with_zero(where.args[0], aten.le.Scalar):
        is_zero = where.args[1].target is aten.scalar_tensor.default and where.args[1].args == (0,)
        return (0.0, where) if is_zero and _skip_aliases(where.args[0].args[0]) is x else None
    if (match := _match_leaky_select(dx)) and x in _match_activation(_skip_aliases(match[1]))[1]:
        return match[0], match[2]
    return None


def _match_convolution(node: Any) -> Iterator[Replacement]:
    x, weight, bias, *options = node.args
    if not (geometry := _read_geometry(x, weight, tuple(options))):
        return
    parameters = _skip_cast(weight), _skip_cast(bias)
    if geometry.is_depthwise:
        yield Replacement(depthwise.convolve_depthwise, (x, *parameters), {node: None})
        return
    slope, results = _match_activation(node)
    if geometry.is_narrow:
        copy = _get_sole_user(node, aten.clone.default)  # to the layout of an FFT
        results = [copy] if copy else results
        arguments = x, *parameters, geometry.stride, geometry.padding, False, slope, None, _is_planar(results[0])
        yield Replacement(dense.convolve_dense, arguments, dict.fromkeys(results))
    if slope == 0 and not _is_planar(x) and not _is_planar(weight):
        yield Replacement(cudnn.convolve_relu, (x, weight, bias, geometry.stride, geometry.padding), {results[0]: None})


def _match_convolution_backward(node: Any) -> Iterator[Replacement]:
    dy, x, weight, _, *options, _ = node.args
    if not (geometry := _read_geometry(x, weight, tuple(options))):
        return
    dx, dweight = ([user for user in _find_users(node, operator.getitem) if user.args[1] == index] for index in (0, 1))
    # Inductor computes the bias's gradient in the preceding node. Other sums of dy belong to other convolutions.
    has_bias = node.prev.target is aten.sum.dim_IntList and node.prev.args == (dy, [0, 2, 3]) and not node.prev.kwargs
    dbias = [node.prev] if has_bias else []
    if geometry.is_depthwise:
        results = {**dict.fromkeys(dx, 0), **dict.fromkeys(dweight, 1), **dict.fromkeys(dbias, 2)}
        yield Replacement(depthwise.differentiate_depthwise, (x, dy, _skip_cast(weight)), results)
    elif geometry.is_narrow:
        if len(dx) == 1 and geometry.stride == 1:
            slope, result = _match_activation_gradient(dx[0], x) or (1.0, dx[0])
            signs = None if result is dx[0] else x
            arguments = dy, _skip_cast(weight), None, 1, geometry.padding, True, slope, signs, _is_planar(x)
            yield Replacement(dense.convolve_dense, arguments, {result: None})
        if dweight:
            results = {**dict.fromkeys(dweight, 0), **dict.fromkeys(dbias, 1)}
            yield Replacement(dense.differentiate_dense_weight, (x, dy, *geometry[:3], has_bias), results)


def _match_product(node: Any) -> Iterator[Replacement]:
    if get_value(node.args[0]).shape[-1] >= _MIN_INNER_LENGTH and min(get_value(node).shape[-2:]) <= _MAX_PRODUCT_SIDE:
        yield Replacement(dense.multiply_split_k, node.args, {node: None})


def _match_inverse_fft(node: Any) -> Iterator[Replacement]:
    if get_value(node).ndim == 4:
        yield Replacement(spectrum.invert_spectrum, node.args, {node: None})


_MATCHERS: dict[Any, Callable[[Node], Iterator[Replacement]]] = {
    aten.convolution.default: _match_convolution,
    aten.convolution_backward.default: _match_convolution_backward,
    aten.mm.default: _match_product,
    aten.bmm.default: _match_product,
    torch.ops.adllie.irfft2.default: _match_inverse_fft,
}


def find_replacements(node: Node) -> Iterator[Replacement]:
    """Yield the calls that could replace a node. If two replace the same node, the first is preferred."""
    if matcher := _MATCHERS.get(node.target):
        yield from matcher(node)
