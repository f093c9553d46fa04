"""`adllie sweep`"""

import argparse
from pathlib import Path
from typing import Any

from adllie import console
from adllie.cli.argument_types import parse_metric_names, parse_path, parse_positive_int
from adllie.cli.shared_arguments import add_import_argument
from adllie_arch.errors import UserError
from adllie_model.metrics.registry import build_metrics, get_metric_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("option_path", type=parse_path, metavar="OPTIONS", help="a training option file, or a shipped one's name")
    grid_help = "a row for each combination, such as network_g:nf=8,16; commas in brackets or quotes do not split"
    add("--grid", **repeatable, metavar="KEY=V1,V2", help=f'{grid_help}; none is null, and "none" the string')
    add("--rows", dest="rows_file", type=parse_path, metavar="FILE", help="YAML: each row's name, and the keys it sets")
    add("--seeds", dest="seed_count", type=parse_positive_int, default=3, metavar="N", help="seeds 1 to N; default: 3")
    add("--set", dest="settings", **repeatable, metavar="KEY=VALUE", help="for every row, as --force_yml")
    add("--iters", type=parse_positive_int, metavar="N", help="the length of each run; schedules are scaled to it")
    add("--gpus", type=parse_positive_int, default=1, metavar="N", help="for each run, which multiplies its batch")
    add("--metrics", type=parse_metric_names, action="extend", metavar="A,B", help="default: the file's val.metrics")
    add("-o", "--output", type=parse_path, metavar="DIR", help="default: sweeps/<the file's stem>")
    add("--dry-run", action="store_true", help="check every row and list its runs; train nothing")
    add_import_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from adllie.experiments import results
    from adllie.experiments.markup import escape_markdown
    from adllie.experiments.planner import Planner, run_plan
    from adllie.experiments.report import Report
    from adllie.experiments.rows import build_rows
    from adllie_model.option_files import find_option_file

    rows = build_rows(arguments.grid, arguments.rows_file, arguments.seed_count)
    option_path = find_option_file(arguments.option_path)
    if (directory := (arguments.output or Path("sweeps", option_path.stem)).absolute()).is_file():
        raise UserError(f"{directory} is a file: pass a directory to -o")
    metrics = {name: get_metric_options(name) for name in build_metrics(arguments.metrics or [], {})}
    planner = Planner(directory, range(1, arguments.seed_count + 1), arguments.gpus, metrics)
    plan = planner.plan_sweep(option_path, rows, arguments.settings, arguments.iters)
    if arguments.dry_run:
        for row, _, tests in plan:
            for test in tests.values():
                status = "finished" if test.output_path.exists() else "pending"
                name = test.name.rpartition("_")[0]  # of its training job
                console.print_document(f"{status}\t{name}\t{console.escape_controls(row.name)}\n")
        return
    manifest, path = results.build_manifest(plan, directory), directory / results.MANIFEST_NAME
    if path.exists():
        results.read_manifest(path)  # a file of another program must not be replaced
    results.write_manifest(results.add_digest_suffix(path, manifest), manifest)
    results.write_manifest(path, manifest)
    with run_plan(plan, directory):
        results_by_dataset = results.read_manifest(path, manifest)
        for name, row_results in results_by_dataset.items():
            heading = f"## {escape_markdown(name)}\n\n" if len(results_by_dataset) > 1 else ""
            console.print_document(f"{heading}{Report(row_results, row_results[0]).format_text()}\n")
