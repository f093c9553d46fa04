"""`adllie report`"""

import argparse
from pathlib import Path
from typing import Any

from adllie import console
from adllie.argument_types import parse_metric_weights, parse_non_negative_int, parse_path
from adllie.cli.shared_arguments import build_from_arguments, check_new_file

FORMATS_BY_SUFFIX = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def _choose_format(format_name: str | None, output: Path | None) -> str:
    from adllie_arch.errors import UserError

    if output and not format_name and output.suffix.lower() not in FORMATS_BY_SUFFIX:
        raise UserError(
            f"the format of {output} is unknown: end it in {', '.join(FORMATS_BY_SUFFIX)}, or pass --format"
        )
    return format_name or (FORMATS_BY_SUFFIX[output.suffix.lower()] if output else "markdown")


def _split_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names: dict[str, Any] = {"type": _split_names, "action": "extend", "default": [], "metavar": "A,B"}
    add(
        "runs",
        nargs="+",
        metavar="[NAME=]RUN",
        help="a sweep, a results directory, a scores JSON or a directory of images; repeat a NAME for its seeds",
    )
    add("--baseline", metavar="NAME", help="the row that differences are from; default: the first")
    add("--metrics", **names, help="default: all that the runs have")
    add("--lower-is-better", **names, help="for a metric whose direction the runs do not record")
    add("--dataset", metavar="NAME", help="the test set, if the runs have several")
    add("--allow-mixed", action="store_true", help="accept different protocols or images, and list them as notes")
    add("--seed", type=parse_non_negative_int, default=0, metavar="N", help="of the bootstrap")
    add("--format", dest="format_name", choices=FORMATS_BY_SUFFIX.values(), help="default: by -o's suffix, or markdown")
    add("-o", "--output", type=parse_path, metavar="FILE", help="also write a .md, a .csv or a .tex")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add = parser.add_argument_group("directories of images, as in adllie evaluate").add_argument
    add("--references", type=parse_path, metavar="DIR", help="default: those of the other runs")
    add("--suffix", default="", metavar="TEXT", help="of the file names, ignored for pairing")
    add("--match-mean", action="store_true", help="scale each image to its reference's brightness")
    add("--metric-weights", type=parse_metric_weights, action="append", default=[], metavar="METRIC=FILE")
    add("--device", help="such as cpu or cuda:1; default: CUDA if available")


def run(arguments: argparse.Namespace) -> None:
    from adllie.ablation.report import Report, ReportOptions
    from adllie.ablation.sources import SourceOptions, load_methods
    from adllie_model.files import open_atomic

    format_name = _choose_format(arguments.format_name, arguments.output)
    if arguments.output:
        check_new_file(arguments.output, arguments.overwrite)
    methods = load_methods(
        arguments.runs, build_from_arguments(SourceOptions, arguments, metric_weights=dict(arguments.metric_weights))
    )
    text = Report(
        methods,
        ReportOptions(
            arguments.baseline, arguments.metrics, arguments.lower_is_better, arguments.allow_mixed, arguments.seed
        ),
    ).format_text(format_name)
    console.print_document(text.removeprefix("\ufeff"))
    if arguments.output:
        with open_atomic(arguments.output, arguments.overwrite) as file:
            file.write(text.encode())
