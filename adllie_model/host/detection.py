"""Decides whether a run uses adllie. Any other run keeps BasicSR's own behaviour, including its errors."""

import difflib
import os
import re
from typing import Any

from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY, MODEL_REGISTRY

from adllie_model.host.command_line import CommandLine
from adllie_model.options import is_adllie_component
from adllie_model.plugin.builders import get_registry_entries
from adllie_model.yaml_loading import MAX_FILE_BYTES

# A word after `type:`, `type=`, the `- type` of a dumped OrderedDict, or an anchor, which an alias may make a type.
_TYPE_NAME_PATTERN = re.compile(r"""(?:type\W{1,80}?(?:!!str\s+)?|&[\w-]{1,80}\s+)["']?(?=(\w+))""")


def resolve_type(registry: Any, options: Any) -> Any:
    """Return the entry of `registry` that a block's `type` selects, or None."""
    return get_registry_entries(registry).get(str(options.get("type"))) if isinstance(options, dict) else None


def resolve_model_class(opt: dict[str, Any]) -> Any:
    return resolve_type(MODEL_REGISTRY, {"type": opt.get("model_type")})


def is_subclass(entry: Any, base: type) -> bool:
    return isinstance(entry, type) and issubclass(entry, base)


def is_adllie_run(opt: dict[str, Any]) -> bool:
    """Return True if `opt` selects an adllie class. It may be any project's option file, with any structure."""
    model_class = resolve_model_class(opt)
    if model_class is None and difflib.get_close_matches(str(opt.get("model_type")).lower(), ["adlliemodel"], 1, 0.85):
        return True
    if model_class is None and opt.get("imports"):  # they may define the model, and BasicSR alone would fail
        return True
    components = [model_class, resolve_type(ARCH_REGISTRY, opt.get("network_g"))]
    for key, registry in (("datasets", DATASET_REGISTRY), ("train", LOSS_REGISTRY)):
        if isinstance(opt.get(key), dict):
            components += [resolve_type(registry, options) for options in opt[key].values()]
    return any(map(is_adllie_component, components))


def mentions_adllie_type(command_line: CommandLine) -> bool:
    """Search the text of an option file that cannot be parsed, and the overrides, for an adllie type."""
    text = " ".join(command_line.overrides)
    if os.path.isfile(command_line.option_path):
        with command_line.option_path.open("rb") as file:
            content = file.read(64 * MAX_FILE_BYTES).replace(b"\0", b"")  # without NULs, UTF-16 matches too
        text += "\n" + re.sub(r"(?<!\S)#[^\r\n]*", "", content.decode("ascii", "ignore"))
    names = set(_TYPE_NAME_PATTERN.findall(text))
    return any(
        name in names and is_adllie_component(entry)
        for registry in (ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY, MODEL_REGISTRY)
        for name, entry in get_registry_entries(registry).items()
    )
