"""Declarations that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any

from adllie.argument_types import parse_path, parse_setting

CommandFactory = Callable[[str, str], argparse.ArgumentParser]  # takes the command's name and summary


def _parse_network_setting(text: str) -> tuple[str, Any]:
    key, value = parse_setting(text)
    if not key.isidentifier() or text.rstrip().endswith("="):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form KEY=VALUE, with a network option as KEY")
    return key, value


def add_settings_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        type=_parse_network_setting,
        action="append",
        default=[],
        dest="settings",
        metavar="KEY=VALUE",
        help="a network option that cannot be inferred from upstream weights, such as LEDNet's value_range=signed",
    )


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """Declare --import. `cli.parser.main` imports the modules, so the command's `run` has no such parameter."""
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="run this module or .py file first, to register your own network; may be repeated",
    )


def add_weights_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        type=parse_path,
        action="append",
        metavar="W",
        help="a checkpoint (repeated for a multi-file network), hf:OWNER/REPO/FILE, or a packaged model: "
        "default, lol, fourllie-plus-lolv1",
    )
