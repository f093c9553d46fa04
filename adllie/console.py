"""Error reporting shared by the command-line programs. Results go to stdout; progress and errors go to stderr."""

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGINT", "SIGTERM")]


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`\n")


@contextlib.contextmanager
def report_errors() -> Iterator[None]:
    """Exit with a one-line message on UserError or OSError, and with status 130 on Ctrl-C."""
    from adllie_arch.errors import UserError, format_error_line  # imports torch

    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(format_error_line(error))
    except KeyboardInterrupt:
        sys.exit(130)


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Raise SystemExit on SIGHUP, SIGINT or SIGTERM, so that partial files are completed or removed."""
    is_exiting = False

    def handle_signal(number: int, frame: FrameType | None) -> None:
        nonlocal is_exiting
        if not is_exiting:  # launchers forward signals, and a second exception would abort the cleanup
            is_exiting = True
            sys.exit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield
