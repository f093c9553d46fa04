"""The `adllie` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

These modules import torch, NumPy and pydantic only inside functions, so that help and usage errors are instant.
"""

import argparse
import contextlib
import gc
import importlib
import os
import sys

from adllie import __version__, console

_COMMAND_GROUPS = {
    "photos and videos": {
        "enhance": "brighten and denoise photos and videos, keeping names, formats and metadata",
        "ui": "enhance photos in a local web page, with a before/after slider",
        "models": "list the names that --weights accepts, with sources, licences and scores",
        "export": "export a network to ONNX, and verify it in ONNX Runtime",
    },
    "sensor noise": {
        "attack": "add physically modelled sensor noise to photos",
        "noise": "estimate each photo's sensor noise: shot gain k and read standard deviation sigma",
        "calibrate": "measure a camera's noise at each ISO, and write a profile for --camera",
    },
    "training": {
        "finetune": "adapt a model to your own pairs or clean photos, with no option file",
        "lmdb": "convert a dataset, or two directories of paired images, to LMDB databases",
        "train": "run BasicSR's train.py, with or without the hook; other arguments are passed to it",
        "test": "run BasicSR's test.py, with or without the hook; other arguments are passed to it",
    },
    "measuring": {
        "evaluate": "score images, optionally against references with the same names",
        "benchmark": "compare networks on a test set: scores, parameters, FLOPs, time and a figure of crops",
        "robustness": "score checkpoints on a paired set under increasing noise, from zero",
        "profile": "measure the parameters, FLOPs, latency and memory of networks",
    },
    "experiments": {
        "sweep": "train and score variants of an option file over several seeds; repeat to resume",
        "report": "compare runs or directories of outputs in a Markdown, CSV or LaTeX table",
        "table": "train and score a table of the paper; repeat to resume",
        "figure": "draw a figure of the paper",
    },
    "installation": {
        "demo": "train and test FourLLIE+ on built-in photos, in about three minutes",
        "doctor": "show the installation, or with --gpu check and time the fast paths",
    },
}
_RUNNERS = ("train", "test")  # both are in `adllie.cli.train`, and leave signals and warnings to BasicSR's pipeline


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


def _build_parser(selected_names: list[str]) -> argparse.ArgumentParser:
    """Import only the modules of `selected_names`, and declare their arguments."""
    sections = (
        "\n".join([f"{title}:", *(f"  {name:12}{summary}" for name, summary in group.items())])
        for title, group in _COMMAND_GROUPS.items()
    )
    parser = console.Parser(
        prog="adllie",
        description="Low-light enhancement with physics-based attack and defence.",
        epilog="\n\n".join(sections),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"adllie {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", help="one of those below")
    for name, summary in (entry for group in _COMMAND_GROUPS.values() for entry in group.items()):
        command_parser = commands.add_parser(name, description=summary)
        if name in selected_names:
            module = importlib.import_module(f"adllie.cli.{'train' if name in _RUNNERS else name}")
            module.add_arguments(command_parser)
            command_parser.set_defaults(run=module.run)
    return parser


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = _build_parser(argv)
    arguments, extra_args = parser.parse_known_args(argv)
    arguments.extra_args, arguments.command_line = extra_args, argv
    if extra_args and arguments.command not in _RUNNERS:
        parser.error(f"unrecognised arguments: {' '.join(extra_args)}")
    if arguments.command in ("enhance", "ui"):
        _enable_huge_pages()
    with console.exit_on_signals():
        _import_torch()
    from adllie_arch.user_modules import import_user_modules

    with console.report_errors(), console.show_logs(), contextlib.ExitStack() as stack:
        if arguments.command not in _RUNNERS:
            stack.enter_context(console.exit_on_signals())
            stack.enter_context(console.format_warnings())
        import_user_modules(getattr(arguments, "imports", []))
        arguments.run(arguments)
