"""The Inductor pass that puts the kernels into a graph, where they are equal to what they replace and faster."""

import operator
from pathlib import Path
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.fx import Graph, Node, map_arg

from adllie_arch.layers import fft
from adllie_arch.scan import op, operands
from adllie_model.runtime.kernel_patterns import (
    CONVERT,
    Replacement,
    aten,
    find_replacements,
    get_value,
    has_adjacent_channels,
)
from adllie_model.runtime.kernel_selection import Call, KernelSelector, TensorSpec

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_MAX_ELEMENTS = 2**31 - 2**26  # the kernels' offsets have 32 bits, and masked ones lie past the end


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _describe_tensor(node: Node) -> TensorSpec:
    value = get_value(node)
    return TensorSpec(tuple(value.shape), value.stride(), value.dtype, value.device)


def _is_supported(node: Node) -> bool:
    spec = _describe_tensor(node)
    is_static = all(isinstance(size, int) for size in (*spec.shape, *spec.strides))
    return is_static and _has_kernels(spec.device) and spec.dtype in _DTYPES and 0 < spec.extent < _MAX_ELEMENTS


def _describe_call(replacement: Replacement) -> Call | None:
    inputs = [value for value in replacement.arguments if isinstance(value, Node)]
    if not all(map(_is_supported, (*inputs, *replacement.results))):
        return None
    return Call(replacement.operator, map_arg(replacement.arguments, _describe_tensor))


def _insert_call(graph: Graph, target: Any, *arguments: Any, **keywords: Any) -> Node:
    node, values = graph.call_function(target, arguments, keywords), map_arg(arguments, get_value)
    fake_mode: Any = detect_fake_mode(values)
    with fake_mode:
        node.meta["val"] = target(*values, **keywords)
    return node


def _get_pass_tag(node: Node) -> dict[str, Any]:
    """Return the metadata by which the partitioner tells the backward pass from the forward one."""
    return {key: value for key, value in node.meta.items() if key == "partitioner_tag"}


def _replace_node(old: Node, new: Node, replaced: dict[Node, Node]) -> None:
    """A kernel's float32 result goes to float32 users directly, without being rounded to the old node's type."""
    if get_value(new).dtype != get_value(old).dtype:
        for user in list(old.users):
            if user.target is CONVERT and user.args[1] == get_value(new).dtype:
                _replace_node(user, new, replaced)
        new = _insert_call(old.graph, CONVERT, new, get_value(old).dtype)
    old.replace_all_uses_with(new)
    replaced[old] = new


def _apply_replacement(anchor: Node, replacement: Replacement, replaced: dict[Node, Node]) -> None:
    graph, first_new = anchor.graph, anchor.prev
    arguments = map_arg(replacement.arguments, lambda node: replaced.get(node, node))
    with graph.inserting_before(anchor):
        call = _insert_call(graph, replacement.operator, *arguments)
        for old, index in replacement.results.items():
            _replace_node(old, call if index is None else _insert_call(graph, operator.getitem, call, index), replaced)
    while (first_new := first_new.next) is not anchor:
        first_new.meta.update(_get_pass_tag(anchor))


def _make_gradient_channels_last(node: Any) -> None:
    """Inductor fuses this copy into the kernel that computes dy, where cuDNN would make a slow pass of it."""
    dy, x = node.args[:2]
    if get_value(x).ndim == 4 and has_adjacent_channels(x) and not has_adjacent_channels(dy):
        with node.graph.inserting_after(dy):
            copy = _insert_call(node.graph, aten.clone.default, dy, memory_format=torch.channels_last)
        copy.meta.update(_get_pass_tag(node))
        dy.replace_all_uses_with(copy, lambda user: user is node or user.target is aten.sum.dim_IntList)


def _reduce_in_memory_order(node: Any) -> None:
    """Permute the reduced axes among themselves, by decreasing stride.

    Inductor splits a long reduction in the order of the axes, so it would read a channels-last map with a stride of C.
    """
    x, reduced_axes = node.args[:2]
    value = get_value(x)
    axes = sorted(axis % value.ndim for axis in reduced_axes or () if value.ndim)
    if len(axes) > 1 and _is_supported(x) and (ordered := sorted(axes, key=lambda axis: -value.stride()[axis])) != axes:
        sources = dict(zip(axes, ordered, strict=True))
        with node.graph.inserting_before(node):
            order = [sources.get(axis, axis) for axis in range(value.ndim)]
            node.update_arg(0, _insert_call(node.graph, aten.permute.default, x, order))
        node.args[0].meta.update(_get_pass_tag(node))


def _drop_unused_gradients(node: Any) -> None:
    used = {user.args[1] for user in node.users}
    mask = [is_computed and index in used for index, is_computed in enumerate(node.args[-1])]
    node.args = *node.args[:-1], mask
    node.meta["val"] = tuple(value if keep else None for value, keep in zip(node.meta["val"], mask, strict=True))
    node.meta.pop("eager_input_vals", None)


def _find_backward_convolutions(graph: Graph) -> list[Any]:
    return graph.find_nodes(op="call_function", target=aten.convolution_backward.default)


def _compute_source_digest() -> str:
    """Return a digest of the kernels, of the operators' backward formulas, and of PyTorch's version."""
    directory = Path(__file__).parent
    files = (
        *directory.glob("kernel_*.py"),
        *directory.glob("kernels/*.py"),
        fft.__file__,
        op.__file__,
        operands.__file__,
    )
    return get_hash_for_files(tuple(sorted(map(str, files))), torch.__version__).hex()[:32]


class KernelRewrite(CustomGraphPass):
    """Runs on the joint graph, so that what the backward pass saves follows from the rewritten calls."""

    def __init__(self) -> None:
        self.selector = KernelSelector(Path(cache_dir(), "kernels", f"{_compute_source_digest()}.json"))

    def __call__(self, graph: Graph) -> None:
        for node in _find_backward_convolutions(graph):
            if get_value(node.args[2]).shape[-1] > 1:  # a 1x1 kernel reads any layout at full speed
                _make_gradient_channels_last(node)
        found = [(node, replacement) for node in graph.nodes for replacement in find_replacements(node)]
        calls = [_describe_call(replacement) for _, replacement in found]
        selected = self.selector.select_calls(filter(None, calls))
        replaced: dict[Node, Node] = {}
        for (node, replacement), call in zip(found, calls, strict=True):
            if call in selected and replaced.keys().isdisjoint(replacement.results):
                _apply_replacement(node, replacement, replaced)
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
        for node in _find_backward_convolutions(graph):
            _drop_unused_gradients(node)
            _make_gradient_channels_last(node)
        for target in (aten.sum.dim_IntList, aten.mean.dim):
            for node in graph.find_nodes(op="call_function", target=target):
                _reduce_in_memory_order(node)

    def uuid(self) -> str:
        """Cached graphs hold the selected calls, so other source or other choices must miss them."""
        return f"{_compute_source_digest()} {self.selector.overrides}"
