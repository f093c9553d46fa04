"""`adllie sweep`"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adllie import console
from adllie.argument_types import parse_metric_names, parse_path, parse_positive_int
from adllie.cli.shared_arguments import add_import_argument
from adllie_model.metrics.registry import build_metrics, get_metric_options

if TYPE_CHECKING:
    from adllie.ablation.jobs import Job
    from adllie.ablation.option_blocks import Options


def _check_options(opt: Options) -> Options:
    """Run the checks of `adllie train`, which build the data sets, the network, the losses and the metrics."""
    import yaml

    from adllie_arch.errors import UserError, summarize_error
    from adllie_model.host.dependency import import_basicsr

    import_basicsr()
    from adllie_model.host.runner import check_run  # it imports BasicSR

    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(None):
        option_file = Path(directory, "options.yml")
        option_file.write_text(yaml.safe_dump(opt, sort_keys=False))
        try:
            return check_run(option_file)
        except (UserError, OSError):
            raise
        except Exception as error:  # a user's constructor can raise anything
            cause = f"{type(error).__name__}: {summarize_error(error)}"
            raise UserError(
                f"its options fail with {cause}: correct them; `adllie train` shows the traceback"
            ) from error


def _print_plan(tests: Mapping[str, Mapping[int, Job]]) -> None:
    from adllie_model.evaluation.score_files import escape_text

    for name, tests_by_seed in tests.items():
        for test in tests_by_seed.values():
            assert test.dependency
            status = "finished" if test.output_path.exists() else "pending"
            console.print_document(f"{status}\t{test.dependency.name}\t{escape_text(name)}\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("option_path", type=parse_path, metavar="OPTIONS", help="a training option file, or a shipped one's name")
    add("--grid", **repeatable, metavar="KEY=V1,V2", help="a row for each combination, such as network_g:nf=8,16")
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
    from adllie.ablation.jobs import check_no_failures, order_by_seed, run_jobs
    from adllie.ablation.manifest import read_manifest, write_manifest
    from adllie.ablation.markup import escape_markdown
    from adllie.ablation.report import Report, ReportOptions
    from adllie.ablation.rows import build_rows
    from adllie.ablation.sweep import Sweep
    from adllie_arch.errors import UserError
    from adllie_arch.user_modules import list_imported_modules
    from adllie_model.option_files import find_option_file

    rows, option_path = (
        build_rows(arguments.grid, arguments.rows_file, arguments.seed_count),
        find_option_file(arguments.option_path),
    )
    output_directory = (arguments.output or Path("sweeps", option_path.stem)).absolute()
    if output_directory.is_file():
        raise UserError(f"{output_directory} is a file: pass a directory to -o")
    metric_blocks = {name: get_metric_options(name) for name in build_metrics(arguments.metrics or [], {})}
    seeds = range(1, arguments.seed_count + 1)
    sweep = Sweep(
        option_path,
        output_directory,
        seeds,
        arguments.settings,
        list_imported_modules(),
        arguments.iters,
        arguments.gpus,
        metric_blocks,
    )
    tests, options = sweep.plan_tests(rows, _check_options)
    if arguments.dry_run:
        _print_plan(tests)
        return
    manifest_path = write_manifest(output_directory, rows, tests, options)
    jobs = order_by_seed(row.values() for row in tests.values())
    finished_count = sum(job.output_path.exists() for job in jobs)
    print(f"{finished_count} of {len(jobs)} runs have finished, in {output_directory}", file=sys.stderr)
    failed_names = run_jobs(jobs, output_directory / "options")
    methods_by_dataset = read_manifest(manifest_path)
    for dataset_name, methods in methods_by_dataset.items():
        if len(methods_by_dataset) > 1:
            console.print_document(f"## {escape_markdown(dataset_name)}\n\n")
        # A row may vary the protocol deliberately, and the notes say so.
        console.print_document(Report(methods, ReportOptions(allow_mixed=True)).format_text("markdown") + "\n")
    check_no_failures(failed_names)
