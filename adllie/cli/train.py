"""`adllie train` and `adllie test`: BasicSR's runners, for installations without the start-up hook."""

import argparse

from adllie.cli.argument_types import parse_path
from adllie.cli.shared_arguments import add_import_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option_help = "an option file, or the name of a shipped one, such as train_FourLLIE_plus"
    parser.add_argument("-opt", type=parse_path, required=True, metavar="FILE", help=option_help)
    add_import_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from adllie_model.host.dependency import import_basicsr

    import_basicsr()
    from adllie_model.host.runner import run_pipeline  # it imports BasicSR

    run_pipeline(arguments.command, ["-opt", str(arguments.opt), *arguments.extra_args])
