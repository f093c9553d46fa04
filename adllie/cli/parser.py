"""Parses the command line and dispatches to a module of `adllie.cli.commands`."""

import argparse
import gc
import importlib
import os
import sys

from adllie.cli.arguments import (
    calibrate,
    data,
    finetune,
    photos,
    profile,
    report,
    robustness,
    running,
    scoring,
    sweep,
    ui,
)
from adllie.console import Parser, exit_on_signals, report_errors


def _limit_spin_waiting() -> None:
    """OpenMP's threads spin for milliseconds at each barrier, which makes a busy CPU several times slower."""
    if "OMP_WAIT_POLICY" not in os.environ:  # GOMP_SPINCOUNT would override the policy
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def _import_torch() -> None:
    """Import torch and exclude its objects from garbage collection, which saves a fifth of the start-up time."""
    if "torch" not in sys.modules:
        _limit_spin_waiting()  # OpenMP reads its variables when torch loads it
        gc.disable()
        try:
            importlib.import_module("torch")
            gc.freeze()
        finally:
            gc.enable()


def _enable_huge_pages() -> None:
    """Fewer page faults save up to a tenth of the time on a large photo. Without kernel support, torch would warn."""
    if "torch" not in sys.modules and os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="adllie", description="Low-light enhancement with physics-based attack and defence.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    for group in (photos, ui, scoring, robustness, profile, data, calibrate, finetune, running, sweep, report):
        group.add_commands(add_command)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _build_parser()
    namespace, extra_args = parser.parse_known_args(argv)
    arguments = vars(namespace)
    module_name, imports = arguments.pop("command"), arguments.pop("imports", [])
    if module_name in ("train", "test"):
        module_name, arguments = "runners", {"runner": module_name, "extra_args": extra_args, **arguments}
    elif extra_args:
        parser.error(f"unrecognised arguments: {' '.join(extra_args)}")

    if module_name in ("enhance", "ui"):
        _enable_huge_pages()
    with exit_on_signals():
        _import_torch()
    with report_errors():
        importlib.import_module("adllie_arch.user_modules").import_user_modules(imports)
        importlib.import_module(f"adllie.cli.commands.{module_name}").run(**arguments)
