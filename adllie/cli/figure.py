"""`adllie figure`"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from adllie import console
from adllie.cli import argument_types as types
from adllie.cli.shared_arguments import add_device_argument
from adllie_arch.errors import UserError, require_extra

_OUTPUT_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def _parse_method(text: str) -> tuple[str, Path]:
    title, source = types.parse_named_path(text, "TITLE=PATH, such as Ours=results/mine")
    return title, types.parse_path(source)


def _parse_image_box(text: str) -> tuple[str, tuple[int, ...] | None]:
    if "@" not in text:
        return text, None
    if not (match := re.fullmatch(r"(.+)@ *(\d+), *(\d+), *([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME or NAME@LEFT,TOP,SIDE, such as 22@300,120,96")
    return match[1], tuple(map(int, match.groups()[1:]))


def add_images_argument(parser: argparse.ArgumentParser) -> None:
    summary = "the images and boxes of the crops; default: three, each at its most detailed region"
    parser.add_argument(
        "--images", type=_parse_image_box, nargs="+", default=[], metavar="NAME[@LEFT,TOP,SIDE]", help=summary
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    figures = parser.add_subparsers(dest="figure", required=True, metavar="FIGURE")

    def add_figure(name: str, summary: str) -> Callable[..., Any]:
        add = figures.add_parser(name, help=summary, description=summary).add_argument
        default, output_help = Path(f"results/figures/{name}.png"), "PNG, PDF, SVG or JPEG; default: %(default)s"
        add("-o", "--output", type=types.parse_path, default=default, metavar="FILE", help=output_help)
        return add

    add = add_figure("variance", "Fig. 4: variance against intensity, for PDS and sRGB noise")
    add("--shot", type=types.parse_non_negative_float, default=3e-3, metavar="K", help="default: 3e-3")
    add("--read", type=types.parse_non_negative_float, default=1e-3, metavar="S", help="default: 1e-3")
    add("--seed", type=types.parse_non_negative_int, default=0, metavar="N", help="also selects the camera")
    add = add_figure("noise", "the noise predictor's estimates against the added noise")
    add("weights", type=types.parse_path, metavar="WEIGHTS", help="the checkpoint of a Plus network")
    add("photos", type=types.parse_path, metavar="PHOTOS", help="a directory or LMDB of clean, unseen photos")
    add("--attacks", type=types.parse_positive_int, default=150, metavar="N", help="for each lighting condition")
    add("--seed", type=types.parse_non_negative_int, default=0, metavar="N")
    add = add_figure("crops", "Figs. 5 and 6: results side by side, each with an enlarged crop")
    add("inputs", type=types.parse_path, metavar="INPUTS", help="a directory or an LMDB")
    add("methods", type=_parse_method, nargs="+", metavar="TITLE=PATH", help="a checkpoint, or a directory of results")
    add("--reference", type=types.parse_path, metavar="DIR", help="its detail selects the default crops")
    add_images_argument(figures.choices["crops"])
    for name in ("noise", "crops"):
        add_device_argument(figures.choices[name])


def run(arguments: argparse.Namespace) -> None:
    from adllie_model.files import open_atomic

    if arguments.output.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise UserError(f"cannot write {arguments.output}: the suffix must be one of {', '.join(_OUTPUT_SUFFIXES)}")
    require_extra("matplotlib", "adllie figure")
    from adllie.experiments import crops, noise_figures

    if arguments.figure == "variance":
        figure = noise_figures.plot_variances(arguments.shot, arguments.read, arguments.seed)
    elif arguments.figure == "noise":
        engine = noise_figures.load_predictor(arguments.weights, arguments.device)
        cases = noise_figures.measure_estimates(
            engine.estimate_noise, arguments.photos, arguments.attacks, arguments.seed
        )
        for name, estimates in cases.items():
            shot, read = estimates.compute_r_squared()
            console.print_result(f"{name}: R^2 {shot:.2f} for log k, {read:.2f} for log sigma")
        figure = noise_figures.plot_estimates(cases)
    else:
        rows = crops.build_comparisons(
            arguments.inputs, arguments.reference, arguments.methods, arguments.images, arguments.device
        )
        for row in rows:
            console.print_result(f"{row.name}@{','.join(map(str, row.box))}")
        figure = crops.plot_comparisons(rows)
    with open_atomic(arguments.output) as file:
        figure.savefig(file, format=arguments.output.suffix[1:].lower(), dpi=150)
    console.print_result(arguments.output)
