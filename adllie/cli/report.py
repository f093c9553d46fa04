"""`adllie report`"""

import argparse
from typing import Any

from adllie import console
from adllie.cli.argument_types import parse_metric_weights, parse_non_negative_int, parse_path
from adllie.cli.shared_arguments import add_device_argument, build_from_arguments, check_new_file
from adllie_arch.errors import UserError, format_truncated_list

FORMATS_BY_SUFFIX = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def _split_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names: dict[str, Any] = {"type": _split_names, "action": "extend", "default": [], "metavar": "A,B"}
    add("runs", nargs="+", metavar="[NAME=]RUN", help="a sweep, scores, images or robustness; repeat NAME for seeds")
    add("--baseline", metavar="NAME", help="the row that differences are from; default: the first")
    add("--metrics", **names, help="default: all that the runs have")
    add("--lower-is-better", **names, help="for a metric whose direction the runs do not record")
    add("--dataset", metavar="NAME", help="the test set, if the runs have several, or one robustness condition")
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
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from adllie.experiments.report import Report, format_conditions
    from adllie.experiments.sources import SourceOptions, load_conditions
    from adllie_model.files import open_atomic
    from adllie_model.options import look_up_entry

    output = arguments.output
    if not (format_name := arguments.format_name or FORMATS_BY_SUFFIX.get(output.suffix.lower() if output else ".md")):
        raise UserError(f"the format of {output} is unknown: end it in .md, .csv or .tex, or pass --format")
    if output:
        check_new_file(output, arguments.overwrite)
    options = build_from_arguments(SourceOptions, arguments, metric_weights=dict(arguments.metric_weights))
    reports = {}
    for condition, results in load_conditions(arguments.runs, options).items():
        rows = {row.name: row for row in results}
        baseline = look_up_entry(arguments.baseline or results[0].name, rows, "--baseline")
        for name in (*arguments.metrics, *arguments.lower_is_better):
            look_up_entry(name, dict.fromkeys(Report(results).metrics), "a metric of these runs")
        reports[condition] = Report(results, baseline, arguments.metrics, arguments.lower_is_better, arguments.seed)
        if not arguments.allow_mixed and (mismatches := reports[condition].list_mismatches()):
            remedy = "score all rows alike, or pass --allow-mixed to print the differences as notes"
            raise UserError(f"{format_truncated_list(mismatches, 1)}: {remedy}")
    text = reports[""].format_text(format_name) if "" in reports else format_conditions(reports, format_name)
    console.print_document(text.removeprefix("\ufeff"))
    if output:
        with open_atomic(output, arguments.overwrite) as file:
            file.write(text.encode())
