"""The runners' `-opt` and `--force_yml` arguments. BasicSR applies the overrides with `eval` and `exec`."""

import argparse
import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adllie_arch.errors import UserError, suggest_alternative
from adllie_model.option_files import find_option_file
from adllie_model.options import parse_assignment
from adllie_model.yaml_loading import MAX_DEPTH

_TOP_LEVEL_BLOCKS = ("datasets", "network_g", "network_d", "path", "train", "val", "logger", "dist_params")
_DEFAULT_LOSS_TYPES = {"consist_opt": "NoiseConsistencyLoss", "metric_opt": "AMDLoss"}


@dataclass(frozen=True)
class CommandLine:
    option_path: Path
    overrides: list[str]
    other_args: list[str]


def parse_command_line() -> CommandLine:
    """Split `sys.argv`. BasicSR's parser reports any usage error later."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-opt", nargs="?")
    parser.add_argument("--force_yml", nargs="*", action="extend", default=[])
    arguments, other_args = parser.parse_known_args()
    return CommandLine(find_option_file(arguments.opt or ""), arguments.force_yml, other_args)


def _apply_override(document: dict[str, Any], entry: str) -> list[list[str]]:
    """Apply one `block:key=value`, and return the key paths of the blocks that it adds."""
    if "=" not in entry:
        raise UserError(f"--force_yml cannot take '{entry}': write block:key=value, with no spaces")
    key_path, value = parse_assignment(entry)
    *parents, key = (part.strip() for part in key_path.split(":"))
    if not all((*parents, key)) or len(parents) >= MAX_DEPTH:
        raise UserError(f"--force_yml cannot take '{entry}': write block:key=value, with at most {MAX_DEPTH} levels")
    if "." in (first_key := [*parents, key][0]) and first_key not in document:
        raise UserError(f"--force_yml cannot take '{entry}': write {key_path.replace('.', ':')}")
    added_paths = []
    for depth, parent in enumerate(parents, 1):
        if document.get(parent) is None:
            added_paths.append(parents[:depth])
            is_default_loss = parents[: depth - 1] == ["train"] and parent in _DEFAULT_LOSS_TYPES
            document[parent] = {"type": _DEFAULT_LOSS_TYPES[parent]} if is_default_loss else {}
        elif isinstance(document[parent], dict):
            document[parent] = dict(document[parent])  # a YAML alias may share it
        else:
            block_path = ":".join(parents[:depth])
            raise UserError(f"--force_yml cannot set {key_path}, as {block_path} is not a block: set its whole value")
        document = document[parent]
    document[key] = value
    return added_paths


def _reject_misspelled_block(document: dict[str, Any], key_path: list[str]) -> None:
    """Raise UserError for an added block that nothing would read. A block with a `type` is validated later."""
    *parents, name = key_path
    for parent in parents:
        document = document[parent] if isinstance(document.get(parent), dict) else {}
    if not isinstance(document.get(name), dict) or "type" in document[name]:
        return
    if parents:
        names = {key for key, value in document.items() if isinstance(value, dict)} | _DEFAULT_LOSS_TYPES.keys()
        matches = difflib.get_close_matches(name, names - {name}, n=1, cutoff=0.8)
        remedy = f"did you mean '{matches[0]}'?" if matches else None
    else:
        remedy = None if name in _TOP_LEVEL_BLOCKS else suggest_alternative(name, _TOP_LEVEL_BLOCKS)
    if remedy:
        raise UserError(f"--force_yml adds the unknown block '{':'.join(key_path)}': {remedy}")


def apply_overrides(document: dict[str, Any], overrides: list[str]) -> None:
    """Apply the entries of --force_yml in place and in order, adding the blocks that `document` lacks."""
    added_paths = [key_path for entry in overrides for key_path in _apply_override(document, entry)]
    for key_path in added_paths:
        _reject_misspelled_block(document, key_path)
