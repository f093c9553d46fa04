"""The arguments that several commands share, each with the functions that resolve it."""

from __future__ import annotations

import argparse
import importlib.util
import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from adllie import console
from adllie.cli.argument_types import (
    parse_metric_names,
    parse_metric_weights,
    parse_path,
    parse_positive_int,
    parse_setting,
)
from adllie_arch.errors import UserError
from adllie_model.metrics.registry import METRIC_NAMES

if TYPE_CHECKING:
    from adllie.photos.network_loading import Settings, Weights
    from adllie_arch.backbone import Backbone
    from adllie_model.pds import PDS

RecordT = TypeVar("RecordT")


def _parse_network_setting(text: str) -> tuple[str, Any]:
    key, value = parse_setting(text)
    if not key.isidentifier() or text.rstrip().endswith("="):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form KEY=VALUE, with a network option as KEY")
    return key, value


def add_settings_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        type=_parse_network_setting,
        action="append",
        default=[],
        dest="settings",
        metavar="KEY=VALUE",
        help="a network option that cannot be inferred from upstream weights, such as LEDNet's value_range=signed",
    )


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """Declare --import. `cli.main` imports the modules before the command runs."""
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="run this module or .py file first, to register your own network; may be repeated",
    )


def add_weights_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        type=parse_path,
        action="append",
        metavar="W",
        help="a checkpoint (repeated for a multi-file network), hf:OWNER/REPO/FILE, or a name from `adllie models`",
    )


def open_command_network(weights: Weights, settings: Settings = ()) -> Backbone:
    """Import BasicSR, which takes seconds, only if the checkpoint records a type that is not registered yet."""
    from adllie.photos.network_loading import open_network
    from adllie_arch.registry import UnregisteredNetworkError

    try:
        return open_network(weights, settings)
    except UserError as error:
        if not isinstance(error.__context__, UnregisteredNetworkError) or not importlib.util.find_spec("basicsr"):
            raise
    from adllie_model.host.dependency import import_basicsr

    import_basicsr()
    return open_network(weights, settings)


def split_weight_files(argument: str) -> list[Path]:
    """Return the files of one network. Commas separate them, unless `argument` is an existing path."""
    return [parse_path(argument)] if parse_path(argument).exists() else list(map(parse_path, argument.split(",")))


def add_checkpoint_arguments(parser: argparse.ArgumentParser, required: bool = False) -> None:
    """Declare a --weights of several networks, for `name_checkpoints`, with --set and --import."""
    summary = "checkpoints, model names or sweeps; commas join the files of one network"
    parser.add_argument("--weights", nargs="+", action="extend", required=required, metavar="[NAME=]W", help=summary)
    add_settings_argument(parser)
    add_import_argument(parser)


def name_checkpoints(arguments: list[str]) -> tuple[dict[str, list[Path]], dict[str, Any]]:
    """Return each checkpoint's files by name, and the `SweepRun` of each that is from a sweep."""
    from adllie.experiments.sources import find_manifest, find_sweep_checkpoints

    checkpoints: dict[str, list[Path]] = {}
    runs = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path or not name or "/" in name or Path(argument).exists():  # a path may contain =
            name, path = "", argument
        files = split_weight_files(path)
        if manifest := find_manifest(files[0]):
            entries = {}
            for run, file in find_sweep_checkpoints(manifest).items():
                row = f"{name}: {run.row}" if name else run.row
                entries[key := f"{row}, seed {run.seed}"], runs[key] = [file], run._replace(row=row)
        else:
            entries = {name or path: files}
        if duplicates := checkpoints.keys() & entries.keys():
            raise UserError(f"--weights has '{min(duplicates)}' twice: give each argument its own NAME=")
        checkpoints |= entries
    if duplicates := checkpoints.keys() & {run.row for run in runs.values()}:
        raise UserError(f"'{min(duplicates)}' names both a checkpoint and a sweep's row: use another NAME=")
    return checkpoints, runs


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; default: a GPU if there is one")


def add_metric_arguments(parser: argparse.ArgumentParser, default_metrics: str) -> None:
    """Declare the arguments that every scoring command has. `default_metrics` is only shown in the help."""
    add = parser.add_argument
    add(
        "--metrics",
        type=parse_metric_names,
        action="extend",
        metavar="A,B",
        help=f"any of {', '.join(METRIC_NAMES)} or pyiqa:NAME; ssim is on luma; default: {default_metrics}",
    )
    add("--match-mean", action="store_true", help="scale each image to its reference's brightness; inflates scores")
    add(
        "--metric-weights",
        type=parse_metric_weights,
        action="append",
        default=[],
        metavar="METRIC=FILE",
        help="a local weight file for a metric, instead of the download",
    )
    add_device_argument(parser)


def _parse_iso_values(text: str) -> list[int]:
    return [parse_positive_int(item.strip()) for item in text.split(",")]


def add_iso_argument(parser: argparse.ArgumentParser, usage: str) -> None:
    description = f"ISO values of the --camera profile; {usage}; default: all calibrated values"
    parser.add_argument("--iso", type=_parse_iso_values, action="extend", metavar="A,B", help=description)


def add_camera_arguments(parser: argparse.ArgumentParser, iso_usage: str) -> None:
    parser.add_argument("--camera", type=parse_path, metavar="FILE.yml", help="a profile from `adllie calibrate`")
    add_iso_argument(parser, iso_usage)


def build_calibrated_pds(camera: Path | None, iso: list[int] | None) -> PDS:
    """Return the default distributions if `camera` is None."""
    from adllie_model.pds import PDS

    if iso and not camera:
        raise UserError("--iso needs a camera profile: pass --camera with a file from `adllie calibrate`")
    return PDS(camera=camera, iso=tuple(iso) if iso else None)


def describe_camera(pds: PDS) -> dict[str, Any] | None:
    """Return, as JSON data, the values of a profile that affect an attack. Its path would not identify them."""
    if (profile := pds.profile) is None:
        return None
    return {
        "xyz_to_camera": profile.xyz_to_camera,
        "red_gain": profile.red_gain,
        "blue_gain": profile.blue_gain,
        "noise": [{"iso": iso, "shot": shot, "read": read} for iso, (shot, read) in pds.noise_by_iso.items()],
    }


def check_writable(file: Path) -> None:
    """Called before scoring, which may take an hour."""
    directory = next(parent for parent in file.absolute().parents if parent.exists())
    if file.is_dir() or not directory.is_dir() or not os.access(directory, os.W_OK):
        raise UserError(f"cannot write a file at {file}: pass another path to -o")


def check_new_file(path: Path, overwrite: bool) -> None:
    check_writable(path)
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} already exists: add --overwrite, or change -o")


def write_new_file(path: Path, content: bytes, overwrite: bool) -> None:
    from adllie_model.files import open_atomic

    with open_atomic(path, overwrite) as file:
        file.write(content)
    console.print_notice(f"wrote {path}")


def build_from_arguments(record_class: type[RecordT], arguments: argparse.Namespace, **overrides: Any) -> RecordT:
    """Return a dataclass whose fields are the arguments of the same names, except for `overrides`."""
    values = vars(arguments) | overrides
    return record_class(**{name: values[name] for name in inspect.signature(record_class).parameters if name in values})
