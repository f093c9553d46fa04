"""`adllie robustness`"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from adllie import console
from adllie.argument_types import (
    parse_fraction,
    parse_jpeg_quality,
    parse_metric_name,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_path,
)
from adllie.cli.shared_arguments import (
    add_camera_arguments,
    add_import_argument,
    add_metric_arguments,
    add_settings_argument,
    build_calibrated_pds,
    check_new_file,
    describe_camera,
    open_command_network,
    split_weight_files,
    write_new_file,
)
from adllie_model.metrics.registry import build_metrics

if TYPE_CHECKING:
    from adllie_model.data.pairing import PairedImages
    from adllie_model.evaluation.robustness.measurement import Robustness

DEFAULT_STRENGTHS: dict[str, list[float]] = {
    "shot": [1e-4, 3e-4, 1e-3, 3e-3],
    "read": [1e-4, 3e-4, 1e-3, 3e-3],
    "gaussian": [1, 2, 4, 8],
    "jpeg": [90, 70, 50, 30],
}

_THRESHOLD_EXIT_STATUS = 3  # 1 and 2 are errors


def _name_checkpoints(arguments: list[str]) -> dict[str, list[Path]]:
    """Return each checkpoint's files by name. The default name is the argument itself."""
    from adllie_arch.errors import UserError

    checkpoints = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path or not name or "/" in name or Path(argument).exists():  # a path may contain =
            name = path = argument
        if name in checkpoints:
            raise UserError(f"--weights has '{name}' twice: give each checkpoint its own NAME=")
        checkpoints[name] = split_weight_files(path)
    return checkpoints


def _find_paired_images(inputs: Path, references: Path | None) -> PairedImages:
    from adllie_arch.errors import UserError
    from adllie_model.data.pairing import find_pairs, find_split

    images = find_pairs(inputs, references) if references else find_split(inputs, inputs, "test")
    if not references and images.low is images.high:
        raise UserError(f"{inputs} has no references: pass their directory after it")
    return images


def _check_output_directory(directory: Path, plot_format: str, overwrite: bool) -> None:
    for name in ("robustness.csv", "robustness.json", f"robustness.{plot_format}", f"gates.{plot_format}"):
        check_new_file(directory / name, overwrite)


def _write_plots(result: Robustness, directory: Path, plot_format: str, overwrite: bool) -> None:
    from adllie_model.evaluation.robustness import plots

    for stem, figure in (("robustness", plots.plot_scores(result)), ("gates", plots.plot_gates(result))):
        path = directory / f"{stem}.{plot_format}"
        if figure:
            write_new_file(path, plots.render_figure(figure, plot_format), overwrite)
        elif overwrite:  # it would show an earlier run
            path.unlink(missing_ok=True)


def _parse_gaussian_sigma(text: str) -> float:
    if (sigma := parse_non_negative_float(text)) > 255:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0 to 255")
    return sigma


def _parse_strengths(parse_strength: Callable[[str], float], text: str) -> list[float]:
    return [parse_strength(item.strip()) for item in text.split(",")]


def _parse_threshold(text: str) -> tuple[str | None, float]:
    name, separator, value = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if math.isfinite(threshold := float(value)):
            return parse_metric_name(name) if separator else None, threshold
    raise argparse.ArgumentTypeError(f"'{text}' is not METRIC=VALUE or a number, such as psnr=20")


_ATTACKS = (
    ("shot", parse_fraction, "shot gains k"),
    ("read", parse_fraction, "read deviations sigma"),
    ("shot_read", parse_fraction, "both at once, with k = sigma"),
    ("gaussian", _parse_gaussian_sigma, "control: deviations of white noise in sRGB, in 8-bit levels"),
    ("jpeg", parse_jpeg_quality, "control: JPEG qualities"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs", type=parse_path, metavar="INPUTS", help="a directory or an LMDB, or a dataset root for its test split"
    )
    add("references", type=parse_path, nargs="?", metavar="REFERENCES", help="a directory or an LMDB")
    add(
        "--weights",
        nargs="+",
        action="extend",
        metavar="[NAME=]W",
        help="the checkpoints to compare, or packaged models; join a multi-file network's files with commas",
    )
    add_settings_argument(parser)
    add_import_argument(parser)
    add("-o", "--output", type=parse_path, metavar="DIR", help="write CSV, JSON and plots; default: only print a table")
    add("--overwrite", action="store_true", help="replace existing outputs")
    add("--plot-format", choices=["png", "pdf", "svg"], default="png")
    add(
        "--fail-under",
        type=_parse_threshold,
        action="append",
        default=[],
        dest="thresholds",
        metavar="[METRIC=]VALUE",
        help="exit with status 3 if any mean is worse than VALUE; METRIC defaults to the first; repeatable",
    )
    add_metric_arguments(parser, "psnr,ssim")
    attacks = parser.add_argument_group("attacks", "Comma-separated strengths. If any attack is given, only those run.")
    for attack, parse_strength, description in _ATTACKS:
        default = ",".join(f"{value:g}" for value in DEFAULT_STRENGTHS.get(attack, ())) or "none"
        attacks.add_argument(
            f"--{attack.replace('_', '-')}",
            type=functools.partial(_parse_strengths, parse_strength),
            action="extend",
            metavar="A,B",
            help=f"{description}; default: {default}",
        )
    add_camera_arguments(parser, "each is one attack")
    add("--seed", type=parse_non_negative_int, default=0, metavar="N", help="of the attacks; default: 0")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie_arch.errors import UserError
    from adllie_model.evaluation.robustness import summary
    from adllie_model.evaluation.robustness.attacks import list_conditions
    from adllie_model.evaluation.robustness.measurement import measure_robustness
    from adllie_model.runtime.device import choose_device

    pds = build_calibrated_pds(arguments.camera, arguments.iso)
    strengths = {"iso": list(pds.noise_by_iso), **{attack: getattr(arguments, attack) for attack, _, _ in _ATTACKS}}
    conditions = list_conditions({key: values for key, values in strengths.items() if values} or DEFAULT_STRENGTHS)
    if len(conditions) == 1:
        raise UserError("every strength is 0, which is always scored: add a strength above 0, or use `adllie evaluate`")
    metrics = arguments.metrics or ["psnr", "ssim"]
    metric_thresholds = {name or metrics[0]: value for name, value in arguments.thresholds}
    checkpoints = _name_checkpoints(arguments.weights or ["default"])
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if arguments.output:
        _check_output_directory(arguments.output, arguments.plot_format, arguments.overwrite)
        if not can_plot:
            console.print_notice("writing CSV and JSON only: for the plots, run `pip install matplotlib`")
    scoring_device = choose_device(arguments.device, torch.float64)  # the metrics' dtype
    images = _find_paired_images(arguments.inputs, arguments.references)
    built_metrics = build_metrics([*metrics, *metric_thresholds], dict(arguments.metric_weights))
    networks = {name: open_command_network(files, arguments.settings) for name, files in checkpoints.items()}
    result = measure_robustness(
        networks, images, conditions, built_metrics, scoring_device, arguments.seed, arguments.match_mean, pds=pds
    )
    print(summary.format_table(result), flush=True)
    if arguments.output:
        json_text = summary.format_json(
            result,
            weights={name: list(map(str, files)) for name, files in checkpoints.items()},
            settings=dict(arguments.settings),
            images=str(arguments.inputs),
            references=arguments.references and str(arguments.references),
            **({"camera": describe_camera(pds)} if arguments.camera else {}),
        )
        write_new_file(arguments.output / "robustness.json", json_text.encode(), arguments.overwrite)
        write_new_file(arguments.output / "robustness.csv", summary.format_csv(result).encode(), arguments.overwrite)
        if can_plot:
            _write_plots(result, arguments.output, arguments.plot_format, arguments.overwrite)
    if failures := summary.list_failures(result, metric_thresholds, built_metrics):
        for line in failures:
            console.print_notice(line)
        sys.exit(_THRESHOLD_EXIT_STATUS)
