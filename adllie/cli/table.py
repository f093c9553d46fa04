"""`adllie table`"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adllie import console
from adllie.cli import argument_types as types
from adllie.cli import report, robustness
from adllie.cli.shared_arguments import build_from_arguments
from adllie_arch.errors import UserError
from adllie_model.metrics.registry import build_metrics, get_metric_options

_NUMBERS_BY_NUMERAL = dict(zip(("i", "ii", "iii", "iv", "v", "vi", "vii"), "1234567", strict=True))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    positive: dict[str, Any] = {"type": types.parse_positive_int, "metavar": "N"}
    non_negative: dict[str, Any] = {"type": types.parse_non_negative_int, "metavar": "N"}
    directory: dict[str, Any] = {"type": types.parse_path, "metavar": "DIR"}
    assignments: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "KEY=VALUE"}
    add("names", nargs="+", type=str.lower, metavar="TABLE", help="1 to 7, defence, defence-small, recipes[-fourllie]")
    add("--seeds", nargs="+", **non_negative, default=[1, 2, 3], help="default: 1 2 3")
    add("--rows", nargs="+", default=[], metavar="ROW", help="only these, such as FourLLIE+ or no_gate")
    add("--sets", nargs="+", default=[], metavar="SET", help="only these training sets, such as LOLv1")
    add("--report", action="store_true", help="run and download nothing; print what has finished")
    add("-o", "--output", **directory, default=Path(), help="where experiments/ and results/ go")
    add("--data", dest="data_root", **directory, default=Path("datasets"), help="replaces datasets/")
    add("--hold-out", **non_negative, default=0, help="score N scenes kept out of training, not the test set")
    add("--additions", action="store_true", help="give Plus rows the input attack and dark supervision")
    add("--iters", **positive, help="the length of each run; schedules are scaled to it")
    add("--crop", **positive, help="replaces gt_size; progressive phases are scaled")
    add("--batch", **positive, help="replaces batch_size_per_gpu")
    add("--workers", **non_negative, help="replaces num_worker_per_gpu")
    add("--gpus", **positive, default=1, help="train each run on N GPUs, which multiplies its batch")
    add("--vgg", type=str.lower, choices=("vgg19", "vgg16"), default="vgg19", help="for the losses")
    add("--vgg-weights", type=types.parse_path, metavar="FILE", help="a local file of that network")
    add("--metrics", type=types.parse_metric_names, action="extend", metavar="A,B", help="default: the table's")
    add("--metric-weights", type=types.parse_metric_weights, action="append", default=[], metavar="METRIC=FILE")
    add(
        "--set", dest="settings", type=types.parse_setting, **assignments, help="as --force_yml, where the block exists"
    )


def _find_unavailable_metrics(names: set[str], weight_files: Mapping[str, str]) -> dict[str, str]:
    """Return a note for each metric whose package or weights are missing, so that it is known before training."""
    build_metrics(weight_files.keys() & names, weight_files)  # an unusable --metric-weights file is an error
    notes = {}
    for name in sorted(names - weight_files.keys()):
        try:
            build_metrics([name], {})
        except UserError as error:
            notes[name] = f"{name} was not computed: {error}"
            console.print_notice(f"continuing without {name}: {error}")
    return notes


def _report_robustness(manifest: Path, flags: str) -> None:
    """Score a table's checkpoints under attack, and write the results to a directory named after `manifest`."""
    directory = manifest.with_suffix("")
    for command, arguments in (
        (robustness, [manifest, *flags.split(), "-o", directory]),
        (report, [directory, "-o", directory / "robustness.md"]),
    ):
        command.add_arguments(parser := argparse.ArgumentParser())
        command.run(parser.parse_args([*map(str, arguments), "--overwrite"]))


def run(arguments: argparse.Namespace) -> None:
    from adllie.experiments import tables
    from adllie.experiments.planner import Planner, run_plan
    from adllie.experiments.rows import select_presets

    names = [_NUMBERS_BY_NUMERAL.get(name, name) for name in arguments.names]
    presets, weight_files = select_presets(names, arguments.sets, arguments.rows), dict(arguments.metric_weights)
    flags = build_from_arguments(tables.TableFlags, arguments, settings=dict(arguments.settings))
    directory, planned_tables = arguments.output.absolute(), []
    all_metrics = {name for preset in presets for name in arguments.metrics or preset.metrics}
    unavailable = {} if arguments.report else _find_unavailable_metrics(all_metrics, weight_files)
    for preset in presets:
        metrics = arguments.metrics or preset.metrics
        if not (blocks := {name: get_metric_options(name) for name in metrics if name not in unavailable}):
            raise UserError(f"none of {', '.join(metrics)} can be computed: choose others with --metrics")
        for name in blocks.keys() & weight_files:
            blocks[name]["weights"] = weight_files[name]
        planner = Planner(directory, arguments.seeds, arguments.gpus, blocks)
        notes = [unavailable[name] for name in metrics if name in unavailable]
        try:
            planned_tables.append(tables.Table(preset, planner, flags, metrics, notes))
        except UserError as error:  # such as a data set that the finished runs read from another --data
            cause = f"{error} (--data replaces datasets/, and --sets selects data sets)"
            raise UserError(". ".join([cause, *tables.describe_other_tables(directory, presets)])) from None
    if unused_keys := set.intersection(*(table.unused_keys for table in planned_tables)):
        raise UserError(f"--set names {min(unused_keys)}, but none of these rows has that block: correct the key")
    if arguments.report:
        console.print_document(tables.format_finished_runs(planned_tables))
        return
    for table in planned_tables:
        table.save_manifest(arguments.command_line)
    with run_plan([row for table in planned_tables for row in table.plan], directory / tables.TABLES_DIRECTORY):
        for table in planned_tables:
            console.print_document(table.save_markdown() + "\n")
            console.print_notice(f"wrote {table.path.with_suffix('.md')}")
    for table in planned_tables:
        if table.preset.robustness:
            _report_robustness(table.path, table.preset.robustness)
