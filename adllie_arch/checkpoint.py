"""Finds the weights in a checkpoint of any supported layout, and loads them into a network."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from adllie_arch.checkpoint_file import read_file
from adllie_arch.errors import UserError, format_truncated_list, suggest_alternative

State = dict[str, Tensor]
_BASICSR_KEYS = ("params_ema", "params")
_CONVENTIONAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "network", "generator")
_WRAPPER_PATTERN = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# The names of what a training script stores beside the network.
_AUXILIARY_PATTERN = re.compile(
    r"loss|criteri|percep|vgg|lpips|metric|psnr|ssim|disc|net_?d$|optim|sched|scaler|rng|averaged|(^|_)ema(_|$)", re.I
)
SELECTION_HINT = "select one with key=NAME, --set key=NAME or path.param_key_g"


def _collect_tensors(entries: Any) -> State:
    """Return the tensors of a mapping, without the key components that compilers and parallel wrappers insert."""
    items = entries.items() if isinstance(entries, Mapping) else ()
    state = {_WRAPPER_PATTERN.sub("", str(name)): value for name, value in items if isinstance(value, Tensor)}
    return _select_prefix(state, "module") if all(name.startswith("module.") for name in state) else state


def _select_prefix(state: State, prefix: str) -> State:
    return {name.removeprefix(f"{prefix}."): value for name, value in state.items() if name.startswith(f"{prefix}.")}


def list_prefixes(state: State) -> list[str]:
    """Return the distinct first components of the keys, except those of losses, metrics and the like."""
    return sorted(name for name in {key.partition(".")[0] for key in state} if not _AUXILIARY_PATTERN.search(name))


def iterate_unprefixed(state: State) -> Iterator[State]:
    """Yield `state`, then the state of each enclosing module's only child, such as `model.` under Lightning."""
    while state:
        yield state
        prefixes = list_prefixes(state)
        state = _select_prefix(state, prefixes[0]) if len(prefixes) == 1 else {}


def _unwrap_container(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the inner mapping of a layout such as {"model": {"state_dict": ...}}, or else `content`."""
    entries = [entry for key in (*_BASICSR_KEYS, *_CONVENTIONAL_KEYS) if isinstance(entry := content.get(key), Mapping)]
    is_nested = len(entries) == 1 and not _collect_tensors(entries[0])
    return entries[0] if is_nested and any(map(_collect_tensors, entries[0].values())) else content


def _select_state(content: Mapping[str, Any], key: str | None, prefer_ema: bool) -> State:
    if not _collect_tensors(content.get(str(key))):
        content = _unwrap_container(content)
    top_level = _collect_tensors(content)
    states = {name: _select_prefix(top_level, name) for name in _BASICSR_KEYS}  # safetensors cannot nest
    states |= {str(name): _collect_tensors(entries) for name, entries in content.items()}
    states = {name: state for name, state in states.items() if state}
    if key in states:
        return states[key]
    preferred_keys = (*(_BASICSR_KEYS if prefer_ema else reversed(_BASICSR_KEYS)), *_CONVENTIONAL_KEYS)
    names = [name for name in preferred_keys if name in states][:1]
    if not names and not any("." in name for name in top_level):
        names = [name for name in states if not _AUXILIARY_PATTERN.search(name)] or list(states)
    if len(names) > 1 and key in (None, *_BASICSR_KEYS):
        raise UserError(f"has several sets of weights ({format_truncated_list(names)}): {SELECTION_HINT}")
    state = states[names[0]] if names else top_level
    if not state:
        raise UserError("has no weights under params, state_dict, model or its top level: save network.state_dict()")
    # As in BasicSR, a file without an EMA serves for `params_ema`. The EMA never replaces `params`.
    if key in (None, "params_ema") or (key == "params" and "params_ema" not in states):
        return state
    if selected := _select_prefix(state, str(key)):
        return selected
    remedy = suggest_alternative(str(key), states) if states else "omit the key"
    raise UserError(f"has no weights under the key '{key}': {remedy}")


def extract_state_dict(content: Mapping[str, Any], key: str | None = None, prefer_ema: bool = True) -> State:
    """Return the weights in a checkpoint, with adllie's key names. `key` names an entry, or a prefix of the keys."""
    state = _select_state(content, key, prefer_ema)
    for candidate in iterate_unprefixed(state):
        if "fc2.0.weight" in candidate and "conv4.0.se.1.weight" in candidate:  # FDN's LPNet is a separate file
            return {f"lpnet.{name}": value for name, value in candidate.items()}
        if "body.0.Restorer.mapping.weight" in candidate:  # RetinexMamba's alternative key names
            return {name.replace(".Restorer.", ".denoiser."): value for name, value in candidate.items()}
    return state


def read_checkpoint(
    *paths: str | Path, key: str | None = None, prefer_ema: bool = True
) -> tuple[State, dict[str, Any]]:
    """Return the merged weights of one or more files, and the `network_g` block if one of them records it."""
    merged: State = {}
    options: dict[str, Any] = {}
    for path in paths:
        content = read_file(path)
        try:
            state = extract_state_dict(content, key, prefer_ema)
        except UserError as error:
            raise UserError(f"{path} {error}") from None
        if repeated := [name for name in state if name in merged]:
            raise UserError(
                f"{path} repeats {format_truncated_list(repeated)} from an earlier file: pass each part once"
            )
        merged.update(state)
        options = options or dict(content.get("adllie", {}).get("network", {}))
    return merged, options


def read_state(*paths: str | Path, key: str | None = None) -> State:
    """Return the merged weights of one or more files."""
    return read_checkpoint(*paths, key=key)[0]


def has_defence_weights(state: State) -> bool:
    return any(name.startswith("defence.") for name in state)


def load_weights(network: nn.Module, state: State, source: object = "the checkpoint") -> bool:
    """Load weights that match exactly, or plain weights into a Plus network. Return True in the second case."""
    network_state = {name: value for name, value in network.state_dict().items() if isinstance(value, Tensor)}
    plain_state = {name: value for name, value in network_state.items() if not name.startswith("defence.")}
    # Reading has removed the wrappers' key components, which the network itself may have, as in a compiled submodule.
    known_keys = {*_collect_tensors(network_state), *_collect_tensors(plain_state)}
    state = max(iterate_unprefixed(state), key=lambda candidate: len(candidate.keys() & known_keys), default=state)
    target_state = network_state if has_defence_weights(state) else plain_state
    expected = _collect_tensors(target_state)
    mismatches = {
        "it lacks": [name for name in expected if name not in state],
        "it also has": [name for name in state if name not in expected],
        "shapes differ for": [name for name in expected if name in state and state[name].shape != expected[name].shape],
    }
    if any(mismatches.values()):
        if matches := [name for name in list_prefixes(state) if _select_prefix(state, name).keys() == expected.keys()]:
            raise UserError(f"{source} has other modules beside the network under '{matches[0]}': {SELECTION_HINT}")
        detail = "; ".join(f"{label} {format_truncated_list(names, 2)}" for label, names in mismatches.items() if names)
        raise UserError(f"{source} does not fit {type(network).__name__} ({detail}): check the network and its size")
    network.load_state_dict({key: state[name] for key, name in zip(target_state, expected, strict=True)}, strict=False)
    return len(expected) < len(network_state)
