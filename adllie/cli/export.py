"""`adllie export`"""

import argparse

from adllie import console
from adllie.cli import shared_arguments as shared
from adllie.cli.argument_types import parse_path, parse_size
from adllie_arch.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=parse_path, required=True, metavar="FILE.onnx")
    parser.add_argument(
        "--size", type=parse_size, metavar="HxW", help="for this size only, as Fourier networks require; default: any"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    shared.add_weights_argument(parser)
    shared.add_import_argument(parser)
    shared.add_settings_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from adllie_model.files import open_atomic, remove_partial_files
    from adllie_model.inference.onnx_export import CHECKED_SHAPES, export_network

    if arguments.output.suffix.lower() != ".onnx":
        raise UserError(f"{arguments.output} is not an ONNX file name: end it in .onnx")
    shared.check_new_file(arguments.output, arguments.overwrite)
    content, difference = export_network(
        shared.open_command_network(arguments.weights, arguments.settings), arguments.size
    )
    remove_partial_files(arguments.output.parent)
    with open_atomic(arguments.output, arguments.overwrite) as file:
        file.write(content)
    sizes = f"{arguments.size[0]}x{arguments.size[1]}" if arguments.size else f"{len(CHECKED_SHAPES)} sizes"
    console.print_notice(f"ONNX Runtime is within {difference:.1e} of PyTorch at {sizes}")
    console.print_result(arguments.output)
