"""`adllie robustness`"""

import argparse
import contextlib
import functools
import importlib.util
import math
import sys
from collections.abc import Callable
from dataclasses import replace

from adllie import console
from adllie.cli import argument_types as types
from adllie.cli import shared_arguments as shared
from adllie_arch.errors import UserError
from adllie_model.metrics.registry import build_metrics

_THRESHOLD_EXIT_STATUS = 3  # 1 and 2 are errors


def _parse_strengths(parse_strength: Callable[[str], float], text: str) -> list[float]:
    return [parse_strength(item.strip()) for item in text.split(",")]


def _parse_threshold(text: str) -> tuple[str | None, float]:
    name, separator, value = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if math.isfinite(threshold := float(value)):
            return types.parse_metric_name(name) if separator else None, threshold
    raise argparse.ArgumentTypeError(f"'{text}' is not METRIC=VALUE or a number, such as psnr=20")


_ATTACKS: dict[str, tuple[Callable[[str], float], str, list[float]]] = {  # parser, description, default strengths
    "shot": (types.parse_fraction, "shot gains k", [1e-4, 3e-4, 1e-3, 3e-3]),
    "read": (types.parse_fraction, "read deviations sigma", [1e-4, 3e-4, 1e-3, 3e-3]),
    "shot_read": (types.parse_fraction, "both at once, with k = sigma", []),
    "gaussian": (types.make_number_parser(float, 0, 255), "control: white noise in sRGB, in levels", [1, 2, 4, 8]),
    "jpeg": (types.parse_jpeg_quality, "control: JPEG qualities", [90, 70, 50, 30]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=types.parse_path, metavar="INPUTS", help="a directory, an LMDB, a data set's root, or a sweep")
    add("references", type=types.parse_path, nargs="?", metavar="REFERENCES", help="a directory or an LMDB")
    shared.add_checkpoint_arguments(parser)
    add("-o", "--output", type=types.parse_path, metavar="DIR", help="also write CSV, JSON and plots")
    add("--overwrite", action="store_true", help="replace existing outputs")
    add("--plot-format", choices=["png", "pdf", "svg"], default="png", help="default: png; needs matplotlib")
    description = "exit with status 3 if any mean is worse than VALUE; METRIC defaults to the first; repeatable"
    add("--fail-under", type=_parse_threshold, action="append", default=[], metavar="[METRIC=]VALUE", help=description)
    shared.add_metric_arguments(parser, "psnr,ssim")
    add("--add-matched", action="store_true", help="also score each metric after mean-matching, as METRIC_matched")
    add("--crop", type=types.parse_positive_int, metavar="N", help="use only the central N x N pixels of each pair")
    shared.add_camera_arguments(parser, "each is one attack")
    add("--seed", type=types.parse_non_negative_int, default=0, metavar="N", help="of the attacks; default: 0")
    group = parser.add_argument_group("attacks", "Comma-separated strengths. If any attack is given, only those run.")
    for attack, (parse_strength, description, defaults) in _ATTACKS.items():
        description += f"; default: {','.join(map(str, defaults)) or 'none'}"
        parse = functools.partial(_parse_strengths, parse_strength)
        group.add_argument(
            f"--{attack.replace('_', '-')}", type=parse, action="extend", metavar="A,B", help=description
        )


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie.experiments.sources import find_manifest, find_sweep_images
    from adllie.robustness import measurement, summary
    from adllie_model.data.pairing import find_split
    from adllie_model.evaluation.score_files import format_csv, format_json
    from adllie_model.runtime.device import choose_device

    inputs, references, directory = arguments.inputs, arguments.references, arguments.output
    pds = shared.build_calibrated_pds(arguments.camera, arguments.iso)
    strengths = {"iso": list(pds.noise_by_iso), **{attack: getattr(arguments, attack) or [] for attack in _ATTACKS}}
    if not any(strengths.values()):
        strengths = {attack: defaults for attack, (_, _, defaults) in _ATTACKS.items()}
    manifest = None if references else find_manifest(inputs)
    checkpoints, runs = shared.name_checkpoints(arguments.weights or [str(manifest or "default")])
    if len(conditions := measurement.list_conditions(strengths)) == 1 and not runs:
        raise UserError("every strength is 0, which is always scored: add a strength above 0, or use `adllie evaluate`")
    metric_names = arguments.metrics or ["psnr", "ssim"]
    thresholds = {name or metric_names[0]: value for name, value in arguments.fail_under}
    if directory:
        json_path, csv_path = directory / "robustness.json", directory / "robustness.csv"
        plot_paths = [directory / f"{stem}.{arguments.plot_format}" for stem in ("robustness", "gates")]
        for path in (json_path, csv_path, *plot_paths):
            shared.check_new_file(path, arguments.overwrite)
        if not importlib.util.find_spec("matplotlib"):
            console.print_notice("writing CSV and JSON only: for the plots, run `pip install matplotlib`")
    device = choose_device(arguments.device, torch.float64)  # the metrics' dtype
    split = None if references else "test"
    images = find_sweep_images(manifest) if manifest else find_split(inputs, references or inputs, split)
    if not references and images.low is images.high:
        raise UserError(f"{inputs} has no references: pass their directory after it")
    metrics = build_metrics([*metric_names, *thresholds], dict(arguments.metric_weights))
    metrics = measurement.add_matched_metrics(metrics) if arguments.add_matched else metrics
    networks = {name: shared.open_command_network(files, arguments.settings) for name, files in checkpoints.items()}
    result = measurement.measure_robustness(
        networks, images, conditions, metrics, device, arguments.seed, arguments.match_mean, None, pds, arguments.crop
    )
    result = replace(result, runs=runs)
    console.print_lines(summary.tabulate_means(result))
    if directory:
        sources = {
            "weights": {name: list(map(str, files)) for name, files in checkpoints.items()},
            "settings": dict(arguments.settings),
            "images": str(inputs),
            "references": references and str(references),
            **({"camera": shared.describe_camera(pds)} if arguments.camera else {}),
        }
        shared.write_new_file(
            json_path, format_json(summary.encode_result(result, **sources)).encode(), arguments.overwrite
        )
        shared.write_new_file(csv_path, format_csv(summary.list_csv_rows(result)).encode(), arguments.overwrite)
        if importlib.util.find_spec("matplotlib") and conditions[1:]:
            from adllie.robustness import plots

            for path, figure in zip(plot_paths, (plots.plot_scores(result), plots.plot_gates(result)), strict=True):
                if figure:
                    shared.write_new_file(path, plots.render_figure(figure, arguments.plot_format), arguments.overwrite)
                elif arguments.overwrite:  # it would show an earlier run
                    path.unlink(missing_ok=True)
    if failures := summary.list_failures(result, thresholds):
        for line in failures:
            console.print_notice(line)
        sys.exit(_THRESHOLD_EXIT_STATUS)
