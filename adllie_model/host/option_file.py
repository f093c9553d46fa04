"""Reads and normalizes an option file and its --force_yml overrides before BasicSR's parser sees them."""

import codecs
import contextlib
import difflib
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import yaml
from basicsr.utils import options as basicsr_options
from basicsr.utils.dist_util import master_only
from pydantic import Field, NonNegativeInt

from adllie_arch.errors import UserError
from adllie_model.host.command_line import CommandLine, apply_overrides
from adllie_model.option_files import read_option_document
from adllie_model.options import convert_numeric_strings, parse_block, validate_value
from adllie_model.overrides import override_items
from adllie_model.runtime.device import has_usable_cuda

_OPTIONAL_KEYS = {"manual_seed", "num_gpu", "scale", "path", "val", "find_unused_parameters", "dist_params", "imports"}
_PATH_KEY_PREFIXES = ("dataroot_", "pretrain_network", "resume_state", "experiments_root", "results_root")
_Name = Annotated[str, Field(max_length=200)]  # file names of at most 255 characters contain it
_Seed = Annotated[int, Field(ge=0, lt=2**32 - 2**16)]  # NumPy takes 32 bits, and BasicSR adds the rank and the worker


def read_option_file(command_line: CommandLine) -> dict[str, Any]:
    """Return the content of the `-opt` file, with the overrides applied."""
    document = read_option_document(command_line.option_path)
    apply_overrides(document, command_line.overrides)
    return document


def _encode_for_file_system(text: str) -> str:
    """Under an ASCII locale, Python can open a non-ASCII path only as surrogate-escaped bytes."""
    return os.fsdecode(text.encode(errors="surrogateescape")) if sys.getfilesystemencoding() == "ascii" else text


def normalize_options(document: dict[str, Any], is_train: bool) -> dict[str, Any]:
    """Return a copy in which every value that BasicSR's parser reads has the type that it expects."""
    opt = convert_numeric_strings(document)
    for key in opt.keys() - _OPTIONAL_KEYS:  # only near misses: forks and YAML anchors add other keys
        if close_matches := difflib.get_close_matches(str(key).lower(), _OPTIONAL_KEYS - opt.keys(), n=1, cutoff=0.85):
            raise UserError(f"{key} is not a known key: did you mean '{close_matches[0]}'?")
    if opt.get("name") is None:
        raise UserError("name is missing or empty: set it to the name of the run directory")
    name = opt["name"] = validate_value(_Name, opt["name"], "name").strip().rstrip("/")
    if name in ("", ".", "..") or Path(name).name != name or "\0" in name:
        raise UserError(f"name cannot be {name!r}, as it names the run directory: give a plain name")
    opt["manual_seed"] = validate_value(_Seed | None, opt.get("manual_seed"), "manual_seed")
    opt["num_gpu"] = validate_value(NonNegativeInt | Literal["auto"], opt.get("num_gpu", "auto"), "num_gpu")
    if opt["num_gpu"] == "auto" and not has_usable_cuda():  # BasicSR would count a GPU that has no kernels
        opt["num_gpu"] = 0
    for key in ("path", "datasets", *(("train", "logger") if is_train else ())):
        opt[key] = parse_block(opt.get(key), key)
    if opt.get("val") is None:  # --debug assigns to `val` if the key exists
        opt.pop("val", None)
    else:
        opt["val"] = parse_block(opt["val"], "val")
        if isinstance(metrics := opt["val"].get("metrics"), dict):
            opt["val"]["metrics"] = {key: item for key, item in metrics.items() if item is not None} or None
    datasets = opt["datasets"] = {
        str(key): parse_block(item, f"datasets.{key}") for key, item in opt["datasets"].items() if item is not None
    }
    if not datasets:
        raise UserError("there are no datasets: add them to the option file")
    for key, options in datasets.items():
        options["name"] = validate_value(_Name, options.get("name") or key, f"datasets.{key}.name")
    for label in (name, *(options["name"] for options in datasets.values())):
        if _encode_for_file_system(label) != label:  # a directory name, which TensorBoard must be able to encode
            raise UserError(f"the locale cannot encode the name {label}: set PYTHONUTF8=1, or change the name")
    for where, options in {"path": opt["path"], **{f"datasets.{key}": item for key, item in datasets.items()}}.items():
        for key, value in options.items():
            if value is not None and str(key).startswith(_PATH_KEY_PREFIXES):
                if isinstance(value, list | dict | bool):
                    raise UserError(f"{where}.{key} cannot be {value!r}: write one path")
                options[key] = _encode_for_file_system(str(value))
    return opt


@contextlib.contextmanager
def substitute_document(command_line: CommandLine, document: dict[str, Any]) -> Iterator[None]:
    """Make BasicSR's parser use `document` as the file's content, and hide --force_yml from it.

    It would run code from both, decode the file by the locale, and leave 1e-4 a string.
    """
    argv = [sys.argv[0], "-opt", str(command_line.option_path), *command_line.other_args]
    opt = OrderedDict(document)  # BasicSR's own type. Unlike a dict, it supports the weak reference of `run_lock`.
    yaml_proxy = SimpleNamespace(**vars(yaml) | {"load": lambda *_, **__: opt})
    with override_items(vars(sys), argv=argv), override_items(vars(basicsr_options), yaml=yaml_proxy):
        yield


@master_only
def copy_option_file(option_path: str, run_directory: str) -> None:
    """Copy the file's bytes to `run_directory`, after a header with the time and the command line."""
    source, target = Path(option_path), Path(run_directory, Path(option_path).name)
    if not (target.exists() and target.samefile(source)):
        content = source.read_bytes()
        header = f"# GENERATE TIME: {time.asctime()}\n# CMD:\n# {' '.join(sys.argv)}\n\n"
        has_bom = content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # a BOM must be first
        target.write_bytes(content if has_bom else os.fsencode(header) + content)
