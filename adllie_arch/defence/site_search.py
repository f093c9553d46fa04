"""Chooses the sites of any network, by tracing where the resolution of its feature maps falls and rises."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks

from adllie_arch.foreign_module import copy_module

ComputeResult = Callable[[nn.Module, int], Tensor]  # a module's result for a square input of the given side


class _FeatureMap(NamedTuple):
    name: str
    channels: int
    level: int  # log2 of the resolution, relative to the input's
    node: Node

    def contains(self, other: "_FeatureMap") -> bool:
        return other.name.startswith(self.name + ".")


def _collect_upstream_nodes(root: Node | None) -> set[Node]:
    nodes, pending = set(), [root]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return nodes


def _trace_outputs(network: nn.Module, compute_result: ComputeResult, side: int) -> dict[str, tuple[torch.Size, Node]]:
    """Return the shape and autograd node of each 4-D output that the result depends on, in order of completion.

    Only the graph is read, and no gradient, so that the sites do not depend on the weights.
    """
    calls: dict[str, list[Any]] = defaultdict(list)

    def record_output(name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        is_map = isinstance(output, Tensor) and output.ndim == 4 and output.is_floating_point()
        output = output + torch.zeros((), requires_grad=True) if is_map else output
        calls[name].append((output.shape, output.grad_fn) if is_map else (None, None))
        return output

    with torch.inference_mode(False), torch.enable_grad():
        network = copy_module(network).eval().requires_grad_(False)
        for name, module in list(network.named_modules())[1:]:
            module.register_forward_hook(functools.partial(record_output, name))
        with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):  # there is no backward pass
            nodes = _collect_upstream_nodes(compute_result(network, side).grad_fn)
    return {name: outputs[0] for name, outputs in calls.items() if len(outputs) == 1 and outputs[0][1] in nodes}


def _list_feature_maps(network: nn.Module, compute_result: ComputeResult, side: int) -> list[_FeatureMap]:
    """Two input sizes tell (B, C, H, W) maps from pooled vectors, windows, spectra and (B, H, W, C) tensors."""
    small, large = (_trace_outputs(network, compute_result, factor * side) for factor in (1, 2))
    maps = []
    for name, ((batch_size, channels, height, width), node) in large.items():
        if name in small and small[name][0][:2] == (batch_size, channels) and small[name][0][2] < height == width:
            maps.append(_FeatureMap(name, channels, round(math.log2(height / (2 * side))), node))
    maps = [entry for entry in maps if entry.channels > 3] or maps  # the others are images and masks
    outer_maps = [entry for entry in maps if any(map(entry.contains, maps))]
    return [  # without a block's narrow, downsampled branch, such as spatial attention
        entry
        for entry in maps
        if not any(o.contains(entry) and o.level > entry.level and o.channels > entry.channels for o in outer_maps)
    ]


def _follow_upsampling(maps: list[_FeatureMap]) -> list[_FeatureMap]:
    """Return the first map of the lowest level, then each first map that depends on the last and has a higher level."""
    # A module of one level stands for its submodules, which may be in a residual branch.
    blocks = [outer for outer in maps if {entry.level for entry in maps if outer.contains(entry)} == {outer.level}]
    maps = [entry for entry in maps if not any(block.contains(entry) for block in blocks)]
    path = [min(maps, key=lambda entry: entry.level)]
    for entry in maps[maps.index(path[0]) :]:
        if entry.level > path[-1].level and path[-1].node in _collect_upstream_nodes(entry.node):
            path.append(entry)
    return path


def find_sites(network: nn.Module, compute_result: ComputeResult, side: int) -> dict[str, list[str]]:
    """Return the `bottleneck` and the `sites` of `Defended`, which are empty if no submodule outputs a feature map.

    As in the paper, the bottleneck is where the resolution first is lowest, and a site follows each upsampling.
    Without upsampling, each third of the network contributes its outermost module. `side` is a valid input size.
    """
    maps = _list_feature_maps(network, compute_result, side)
    if not maps or len(path := _follow_upsampling(maps)) == 1:
        thirds = (maps[len(maps) * index // 3 : len(maps) * (index + 1) // 3] for index in range(3))
        path = [min(third, key=lambda entry: entry.name.count(".")) for third in thirds if third]
    names = [entry.name for entry in path]
    return {"bottleneck": names[:1], "sites": names[1:]} if len(names) > 1 else {"bottleneck": [], "sites": names}
