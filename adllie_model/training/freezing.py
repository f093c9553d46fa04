"""Freezes the parameters and normalization statistics that `train.freeze` names."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

from adllie_arch.errors import UserError, format_truncated_list, suggest_alternative

_MAX_REMEDY_LENGTH = 200  # a longer one would list every layer


class FrozenState(NamedTuple):
    names: list[str]  # state-dict keys
    norm_layers: list[nn.Module]  # must run in eval mode, so that their running statistics are used and not updated


def get_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _select_tensors(state: Mapping[str, Tensor], patterns: Sequence[str]) -> set[Tensor]:
    selected: set[Tensor] = set()
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        matches = {value for key, value in state.items() if fnmatchcase(key, glob) or fnmatchcase(key, glob + ".*")}
        if not matches:
            depth = glob.count(".") + 1
            names = {".".join(key.split(".")[:depth]) for key in state}
            top_level_names = {name.partition(".")[0] for name in names}
            remedy = suggest_alternative(glob, names)
            if len(remedy) > _MAX_REMEDY_LENGTH:
                remedy = f"the network's top-level names are {format_truncated_list(sorted(top_level_names), 12)}"
            raise UserError(f"train.freeze has '{pattern}', which matches no parameter or buffer: {remedy}")
        selected = selected - matches if pattern.startswith("!") else selected | matches
    return selected


def freeze_by_name(network: nn.Module, patterns: Sequence[str] | str | None) -> FrozenState:
    """Freeze each state-dict entry whose key, or whose parent module's name, matches a glob of `patterns`.

    Patterns apply in order, and one that starts with `!` removes its matches from the selection.
    """
    if not patterns:
        return FrozenState([], [])
    state = {key: value for key, value in network.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    selected = _select_tensors(state, [patterns] if isinstance(patterns, str) else patterns)
    if not selected:
        raise UserError("train.freeze selects nothing: put the patterns to freeze, such as '*', before those with '!'")
    if selected.issuperset(get_trainable_parameters(network)):
        raise UserError("train.freeze leaves no parameter to train: remove a pattern, or add one such as '!defence'")
    for parameter in selected.intersection(network.parameters()):
        parameter.requires_grad_(False)
    norm_layers = [
        layer
        for layer in network.modules()
        if getattr(layer, "track_running_stats", False) and not selected.isdisjoint(layer.buffers(recurse=False))
    ]
    return FrozenState([key for key, value in state.items() if value in selected], norm_layers)
