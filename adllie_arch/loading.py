"""Builds a network from checkpoint files alone, with no option file."""

import contextlib
import copy
import inspect
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from adllie_arch.backbone import Backbone
from adllie_arch.checkpoint import (
    SELECTION_HINT,
    State,
    extract_state_dict,
    has_defence_weights,
    iterate_unprefixed,
    load_weights,
    read_checkpoint,
)
from adllie_arch.checkpoint_file import read_file
from adllie_arch.defence.defend import Defended
from adllie_arch.errors import UserError, format_truncated_list, summarize_error
from adllie_arch.registry import UnregisteredNetworkError, build_network, get_network_factories, get_user_factories
from adllie_arch.spandrel_networks import detect_spandrel_network, is_spandrel_installed

_OPTIONS_BY_STATE_KEY: dict[str, dict[str, Any]] = {  # the Plus keywords that a state-dict key implies
    "defence.predictor.features.filters.weight": {"predictor": "cells"},
    "defence.grade.context.bias": {"meter": True},
}
_DEFENCE_KEYWORDS = inspect.signature(Defended).parameters.keys() - {"network"}
_MODULE_NAME_PATTERN = re.compile(r"\w[\w.-]{0,99}")  # a recorded name is shown as part of a command


def get_traceless_defaults(network_class: type[Backbone]) -> dict[str, Any]:
    """Return the default of each constructor keyword that cannot be inferred from a state dict."""
    parameters = inspect.signature(network_class).parameters
    return {name: parameters[name].default for name in network_class.traceless}


def _detect_config(state: State) -> dict[str, Any] | None:
    """Return the config of the registered backbone whose state-dict keys are closest to those of `state`."""
    candidates = []
    for unprefixed in iterate_unprefixed(state):
        has_defence = has_defence_weights(unprefixed)
        implied = {
            name: value
            for key in _OPTIONS_BY_STATE_KEY.keys() & unprefixed
            for name, value in _OPTIONS_BY_STATE_KEY[key].items()
        }
        for name, factory in get_network_factories().items():
            if isinstance(factory, type) and issubclass(factory, Backbone) and factory.has_defence == has_defence:
                with contextlib.suppress(LookupError, ZeroDivisionError):  # another network's keys or shapes
                    candidates.append(({"type": name, **factory.options_from(unprefixed), **implied}, unprefixed))
    if len(candidates) > 1:
        candidates.sort(key=lambda entry: len(build_network(entry[0]).state_dict().keys() ^ entry[1].keys()))
    return candidates[0][0] if candidates else None


def infer_traceless_options(network: Backbone, known_names: Collection[str], source: str) -> dict[str, Any]:
    """Return the `traceless` keywords, other than `known_names`, that can be inferred from the loaded weights."""
    try:
        values = {name: network.infer_traceless_option(name) for name in network.traceless if name not in known_names}
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def _warn_of_assumed_options(network: Backbone, known_names: Collection[str], source: str) -> None:
    defaults = get_traceless_defaults(type(network))
    if assumed := ", ".join(f"{name}={value!r}" for name, value in defaults.items() if name not in known_names):
        warnings.warn(f"{source} does not record all of its network's options; assuming {assumed}", stacklevel=5)


def _build_loaded_network(config: dict[str, Any], overrides: dict[str, Any], state: State, source: str) -> Backbone:
    try:
        network = build_network(config | overrides)
    except UserError as error:
        raise UserError(f"cannot load {source}: {error}") from None
    except (TypeError, ValueError, RuntimeError, LookupError, ArithmeticError, AssertionError) as error:
        cause = f"options that {config['type']} does not accept ({summarize_error(error)})"
        if overrides:
            raise UserError(f"cannot load {source} with {cause}: correct or omit {', '.join(overrides)}") from error
        raise UserError(f"{source} records {cause}: use the version of the network that wrote it") from error
    load_weights(network, state, source)
    vars(network)["_loaded_config"] = config | overrides | network.get_inferred_options()
    return network.eval()


def get_network_config(network: Backbone) -> dict[str, Any]:
    """Return the block, as in `network_g`, that `load_network` built `network` from."""
    return copy.deepcopy(vars(network)["_loaded_config"])


def _load_detected_backbone(config: dict[str, Any], options: dict[str, Any], state: State, source: str) -> Backbone:
    network = _build_loaded_network(config, options, state, source)
    if inferred := infer_traceless_options(network, options, source):
        network = _build_loaded_network(config | inferred, options, state, source)
    _warn_of_assumed_options(network, options | inferred, source)
    return network


def _load_third_party(options: dict[str, Any], state: State, source: str) -> Backbone | None:
    """Return the registered network that `state` fits with `options`, or else the one that spandrel detects."""
    networks = {}
    for name in get_user_factories():
        with contextlib.suppress(UserError):
            networks[name] = _build_loaded_network({"type": name}, options, state, source)
    if len(networks) > 1:
        raise UserError(f"{source} fits {format_truncated_list(networks)}: select one with --set type=NAME, or type=")
    if networks:
        return next(iter(networks.values()))
    for unprefixed in iterate_unprefixed(state):
        if detected := detect_spandrel_network(unprefixed):
            return _build_loaded_network(detected[0], options, detected[1], source)
    return None


def _list_recorded_imports(paths: tuple[str | Path, ...]) -> list[str]:
    names = [name for path in paths for name in read_file(path).get("adllie", {}).get("imports", [])]
    return [name for name in names if isinstance(name, str) and _MODULE_NAME_PATTERN.fullmatch(name)][:8]


def _load_stored_network(paths: tuple[str | Path, ...], key: str | None, options: dict[str, Any]) -> Backbone:
    source = " with ".join(map(str, paths))
    state, config = read_checkpoint(*paths, key=key)
    if "type" in options:
        config = config if config.get("type") == options["type"] else {"type": options["type"]}
    if "type" in config:
        try:
            return _build_loaded_network(config, options, state, source)
        except UserError as error:
            if not isinstance(error.__context__, UnregisteredNetworkError) or "type" in options:
                raise
            # A user's variant of a built-in network may have the same keys, so it must not be detected as that one.
            if modules := _list_recorded_imports(paths):
                flags = " ".join(f"--import {name}" for name in modules)
                error.args = (f"{error}; it was trained with {flags}",)
            if modules or not (detected := _detect_config(state)):
                raise
        return _load_detected_backbone(detected, options, state, source)
    if detected := _detect_config(state):
        try:
            return _load_detected_backbone(detected, options, state, source)
        except UserError:  # another network may share the few keys that detection reads
            if options or (network := _load_third_party(options, state, source)) is None:
                raise
            return network
    if (network := _load_third_party(options, state, source)) is not None:
        return network
    raise UserError(
        f"{source} records no network type, and its keys ({format_truncated_list(state, 2)}) match no built-in or "
        f"registered network: if it has several modules, {SELECTION_HINT}; otherwise pass its other files too, or "
        "pass --import MODULE --set type=NAME for your own network"
        + ("" if is_spandrel_installed() else ", or run `pip install spandrel` for a published one")
    )


def _to_plus_config(network: Backbone) -> dict[str, Any]:
    config = get_network_config(network)
    if network.has_defence:
        return config
    if (plus_type := f"{config['type']}Plus") in get_network_factories():
        return config | {"type": plus_type}
    return {"type": "Defended", "network": config}


def load_network(*paths: str | Path, key: str | None = None, plus: bool = False, **options: Any) -> Backbone:
    """Return the network stored in one or more files, adllie's or upstream's, on the CPU and in eval mode.

    A path may also be a packaged model's name, or `hf:OWNER/REPO/FILE`. `key` selects an entry, such as "params", or a
    prefix of the state dict's keys. The default is "params_ema", if present. `options` override the constructor's
    keywords, and `type` names the network of a bare state dict.

    `plus` returns the Plus form of plain weights, whose defence starts as the identity. A network that has no Plus
    class becomes a `Defended`.

    The type that a file records is looked up in the registry; nothing that the file names is imported.
    """
    defence_options = {name: options.pop(name) for name in _DEFENCE_KEYWORDS & options.keys()} if plus else {}
    network = _load_stored_network(paths, key, options)
    if not plus:
        return network
    source = " with ".join(map(str, paths))
    state = extract_state_dict({"params": network.state_dict()})
    return _build_loaded_network(_to_plus_config(network), defence_options, state, source)
