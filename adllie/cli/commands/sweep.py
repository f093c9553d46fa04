"""`adllie sweep`"""

import contextlib
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import yaml

from adllie.ablation.jobs import Job, check_no_failures, order_by_seed, run_jobs
from adllie.ablation.manifest import read_manifest, write_manifest
from adllie.ablation.markup import escape_markdown
from adllie.ablation.option_blocks import Options
from adllie.ablation.report import Report, ReportOptions
from adllie.ablation.rows import build_rows
from adllie.ablation.sweep import Sweep
from adllie.cli.commands._outputs import print_document
from adllie.console import exit_on_signals
from adllie_arch.errors import UserError, summarize_error
from adllie_arch.user_modules import list_imported_modules
from adllie_model.evaluation.score_files import escape_text
from adllie_model.host.dependency import import_basicsr
from adllie_model.metrics.registry import build_metrics, get_metric_options
from adllie_model.option_files import find_option_file


def _check_options(opt: Options) -> Options:
    """Run the checks of `adllie train`, which build the data sets, the network, the losses and the metrics."""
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
    for name, tests_by_seed in tests.items():
        for test in tests_by_seed.values():
            assert test.dependency
            status = "finished" if test.output_path.exists() else "pending"
            print_document(f"{status}\t{test.dependency.name}\t{escape_text(name)}\n")


def run(
    option_path: Path,
    grid: list[str],
    rows_file: Path | None,
    seed_count: int,
    settings: list[str],
    iters: int | None,
    gpus: int,
    metrics: list[str] | None,
    output: Path | None,
    dry_run: bool,
) -> None:
    rows, option_path = build_rows(grid, rows_file, seed_count), find_option_file(option_path)
    output_directory = (output or Path("sweeps", option_path.stem)).absolute()
    if output_directory.is_file():
        raise UserError(f"{output_directory} is a file: pass a directory to -o")
    metric_blocks = {name: get_metric_options(name) for name in build_metrics(metrics or [], {})}
    seeds = range(1, seed_count + 1)
    sweep = Sweep(option_path, output_directory, seeds, settings, list_imported_modules(), iters, gpus, metric_blocks)
    tests, options = sweep.plan_tests(rows, _check_options)
    if dry_run:
        _print_plan(tests)
        return
    manifest_path = write_manifest(output_directory, rows, tests, options)
    jobs = order_by_seed(row.values() for row in tests.values())
    finished_count = sum(job.output_path.exists() for job in jobs)
    print(f"{finished_count} of {len(jobs)} runs have finished, in {output_directory}", file=sys.stderr)
    with exit_on_signals():  # so that the running job gets SIGTERM and saves
        failed_names = run_jobs(jobs, output_directory / "options")
    methods_by_dataset = read_manifest(manifest_path)
    for dataset_name, methods in methods_by_dataset.items():
        if len(methods_by_dataset) > 1:
            print_document(f"## {escape_markdown(dataset_name)}\n\n")
        # A row may vary the protocol deliberately, and the notes say so.
        print_document(Report(methods, ReportOptions(allow_mixed=True)).format_text("markdown") + "\n")
    check_no_failures(failed_names)
