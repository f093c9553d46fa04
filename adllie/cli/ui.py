"""`adllie ui`"""

import argparse
import os
import threading
import webbrowser

from adllie import console
from adllie.cli import shared_arguments as shared
from adllie.cli.argument_types import make_number_parser, parse_non_negative_float
from adllie_arch.errors import UserError, require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=make_number_parser(int, 0, 65535),
        metavar="N",
        help="on 127.0.0.1; default: 7860, or else any free port",
    )
    parser.add_argument("--open", action="store_true", dest="open_browser", help="open the page in the default browser")
    shared.add_weights_argument(parser)
    shared.add_import_argument(parser)
    shared.add_settings_argument(parser)
    shared.add_device_argument(parser)
    parser.add_argument("--memory", type=parse_non_negative_float, metavar="GB", help="memory budget of the network")


def run(arguments: argparse.Namespace) -> None:
    from adllie.photos.network_loading import list_weight_files, open_network
    from adllie.ui.library import open_library
    from adllie_arch.weights import get_packaged_path
    from adllie_model.inference.engine import Engine

    for package in ("uvicorn", "starlette"):
        require_extra(package, "the page")
    from adllie.ui.server import HOST, open_listener, run_server

    with open_listener(arguments.port) as listener:
        engine = Engine(
            shared.open_command_network(arguments.weights, arguments.settings), arguments.device, arguments.memory
        )
        draft_engine = None
        if list_weight_files(arguments.weights) == [get_packaged_path()]:
            draft_engine = Engine(open_network(get_packaged_path("fast")), arguments.device, arguments.memory)
        url = f"http://{HOST}:{listener.getsockname()[1]}/"
        try:
            with open_library(engine, draft_engine) as library, run_server(library, listener) as server_thread:
                console.print_result(url)
                console.print_notice("open this address in a browser; Ctrl-C stops the server")
                if arguments.open_browser:  # `webbrowser.open` may wait until the browser exits
                    threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
                while server_thread.is_alive():
                    server_thread.join(timeout=0.5)  # on Windows, signals do not interrupt a join
        except SystemExit as signal_exit:
            # A thread inside PyTorch cannot be interrupted, and would abort the interpreter's finalization.
            os._exit(signal_exit.code if isinstance(signal_exit.code, int) else 1)
    raise UserError("the server stopped unexpectedly: see its error above")
