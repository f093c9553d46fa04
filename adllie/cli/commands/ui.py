"""`adllie ui`"""

import importlib.util
import os
import sys
import threading
import webbrowser
from pathlib import Path
from typing import Any

from adllie.cli.commands._network import open_command_network
from adllie.console import exit_on_signals
from adllie.photos import console
from adllie.ui.library import open_library
from adllie_arch.errors import UserError
from adllie_model.inference.engine import Engine


@exit_on_signals()
@console.format_warnings()
def run(
    port: int | None,
    open_browser: bool,
    weights: list[Path] | None,
    settings: list[tuple[str, Any]],
    device: str | None,
    memory: float | None,
) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise UserError("the page requires a web server: run `pip install starlette uvicorn`")
    from adllie.ui.server import HOST, open_listener, run_server

    with open_listener(port) as listener:
        engine = Engine(open_command_network(weights, settings), device, memory)
        url = f"http://{HOST}:{listener.getsockname()[1]}/"
        try:
            with open_library(engine) as library, run_server(library, listener) as server_thread:
                print(url, flush=True)
                console.print_notice("open this address in a browser; Ctrl-C stops the server")
                if open_browser:  # `webbrowser.open` may wait until the browser exits
                    threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
                while server_thread.is_alive():
                    server_thread.join(timeout=0.5)  # on Windows, signals do not interrupt a join
        except SystemExit as signal_exit:
            # A thread inside PyTorch cannot be interrupted, and would abort the interpreter's finalization.
            sys.stderr.flush()
            os._exit(signal_exit.code if isinstance(signal_exit.code, int) else 1)
    raise UserError("the server stopped unexpectedly: see its error above")
