"""`adllie calibrate`"""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from adllie import console
from adllie.cli.argument_types import parse_path, parse_positive_int
from adllie.cli.shared_arguments import build_from_arguments, check_new_file, write_new_file
from adllie_arch.errors import UserError, require_extra

if TYPE_CHECKING:
    from adllie.calibration.calibration import Calibration, IsoResult

_PLOT_FORMATS = ("png", "pdf", "svg")
_CAVEATS = {
    "single": "single: fine texture may raise these values, so a burst is more accurate.",
    "developed": "developed: not the sensor's values, but those with which PDS gives these images' luminance noise.",
}


def _get_plot_format(path: Path) -> str:
    if (plot_format := path.suffix[1:].lower()) not in _PLOT_FORMATS:
        raise UserError(f"--plot must end in .png, .pdf or .svg, got {path}")
    return plot_format


def _choose_plot_path(plot: Path | None, output: Path, input_paths: list[Path]) -> Path | None:
    from adllie.calibration.inputs import PLOT_SUFFIX

    if plot:
        require_extra("matplotlib", "--plot")
    elif importlib.util.find_spec("matplotlib") is None:
        console.print_notice("writing the profile only: for the plot, run `pip install matplotlib`")
        return None
    path = plot or output.with_name(output.stem + PLOT_SUFFIX)
    _get_plot_format(path)
    if path.exists() and any(os.path.samefile(path, other) for other in input_paths if other.exists()):
        raise UserError(f"{path} is an input, which is never overwritten: pass another path to --plot")
    return path


def _render_plot(calibration: Calibration, path: Path) -> bytes:
    from adllie.calibration.plot import plot_calibration
    from adllie.robustness.plots import render_figure
    from adllie_model.evaluation.score_files import escape_text

    figure = plot_calibration(calibration, escape_text(calibration.profile.name or "an unknown camera"))
    return render_figure(figure, _get_plot_format(path))


def _format_row(result: IsoResult) -> list[str]:
    fit = result.fit
    shot_error, read_error = ("" if error is None else f"{error:.1%}" for error in (fit.shot_error, fit.read_error))
    read = f"{'~' if fit.read_limit else ''}{fit.read:.3e}"
    return [str(result.iso), f"{fit.shot:.3e}", shot_error, read, read_error, result.source, str(len(result.files))]


def _print_report(calibration: Calibration, output: Path) -> None:
    from adllie_model.evaluation.score_files import align_columns, escape_text

    profile, results = calibration
    header = ["ISO", "shot k", "+-", "read sigma", "+-", "source", "files"]
    lines = [escape_text(profile.name or "Unknown camera"), *align_columns([header, *map(_format_row, results)])]
    lines += [_CAVEATS[source] for source in _CAVEATS if any(result.source == source for result in results)]
    lines += [f"ISO {entry.iso}: {entry.note}." for entry in profile.noise if entry.note]
    if profile.red_gain and profile.blue_gain:
        lines.append(
            "White balance: red {:g} to {:g}, blue {:g} to {:g}.".format(*profile.red_gain, *profile.blue_gain)
        )
    if not profile.xyz_to_camera:
        lines.append("The files have no colour matrix, so PDS uses its own cameras'.")
    usage = ["adllie", "attack", "PHOTOS", "-o", "OUTPUT", "--camera", str(output), "--iso", str(results[-1].iso)]
    for line in (*lines, f"Use it:  {shlex.join(usage)}"):
        console.print_result(line)


def _parse_level_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,5}), ?(\d{1,5})", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"'{text}' is not BLACK,WHITE with BLACK below WHITE, such as 0,65535")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=parse_path, nargs="+", metavar="INPUT", help="RAW files, bursts of a still scene, directories")
    add("-o", "--output", type=parse_path, required=True, metavar="FILE.yml", help="the camera profile")
    add(
        "--plot",
        type=parse_path,
        metavar="FILE",
        help="variance against level, as .png, .pdf or .svg; default: the output's name with .noise.png",
    )
    add(
        "--source",
        choices=["burst", "tag", "single", "developed"],
        help="use only RAW bursts, DNG NoiseProfile tags, single RAW files, or bursts of developed images; "
        "default: for each ISO, the first of these that gives a result",
    )
    model_help = "part of the camera's name, if the files are from several; for a phone's sensor, such as '6.9 mm'"
    add("--model", metavar="NAME", help=model_help)
    add("--iso", type=parse_positive_int, metavar="N", help="of files without an ISO tag; default: from the path")
    add(
        "--linear",
        type=_parse_level_range,
        dest="linear_range",
        metavar="BLACK,WHITE",
        help="PNG, TIFF and PGM inputs hold undeveloped sensor values between these levels, such as 64,1023",
    )
    add("--overwrite", action="store_true", help="replace an existing profile and plot")


def run(arguments: argparse.Namespace) -> None:
    from adllie.calibration.calibration import calibrate_camera
    from adllie.calibration.inputs import CalibrationSettings, list_input_paths, read_input_files
    from adllie_model.pds.cameras import PROFILE_SUFFIXES, format_camera_profile

    settings = build_from_arguments(CalibrationSettings, arguments)
    if arguments.output.suffix.lower() not in PROFILE_SUFFIXES:
        raise UserError(f"-o must end in .yml or .yaml, got {arguments.output}")
    check_new_file(arguments.output, arguments.overwrite)
    paths = list_input_paths(arguments.inputs)
    if plot_path := _choose_plot_path(arguments.plot, arguments.output, paths):
        check_new_file(plot_path, arguments.overwrite)
    files = read_input_files(paths, settings, console.print_notice)
    calibration = calibrate_camera(files, settings, console.print_notice)
    write_new_file(arguments.output, format_camera_profile(calibration.profile).encode(), arguments.overwrite)
    if plot_path:
        write_new_file(plot_path, _render_plot(calibration, plot_path), arguments.overwrite)
    _print_report(calibration, arguments.output)
