"""The terminal output of the commands. Results go to stdout; progress, notices and errors go to stderr."""

import argparse
import contextlib
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn, TextIO

from tqdm import tqdm

from adllie_arch.errors import UserError, format_error_line

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGINT", "SIGTERM")]


def escape_controls(text: str) -> str:
    return "".join(repr(character)[1:-1] if character < " " else character for character in text)


def _print_line(text: str, stream: TextIO) -> None:
    """A file's name may hold control characters, or bytes that the terminal's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    tqdm.write(escape_controls(text).encode(encoding, "backslashreplace").decode(encoding), stream)
    stream.flush()


def print_result(text: object) -> None:
    _print_line(str(text), sys.stdout)


def print_lines(text: str) -> None:
    """Print a result of several lines, such as a table."""
    for line in text.removesuffix("\n").split("\n"):
        print_result(line)


def print_notice(text: object) -> None:
    _print_line(f"adllie: {text}", sys.stderr)


def print_document(text: str) -> None:
    """Write `text` to stdout as UTF-8, like its file: the locale may be unable to encode a row's name."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_line(record.getMessage(), sys.stderr)


@contextlib.contextmanager
def show_logs() -> Iterator[None]:
    """Print the three packages' log records from INFO up on stderr, which also enables their progress bars."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("adllie", "adllie_arch", "adllie_model")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler := _LogHandler())
            stack.callback(logger.removeHandler, handler)
        yield


@contextlib.contextmanager
def format_warnings() -> Iterator[None]:
    """Print each warning as one line. The decoders' warnings name no file, so they are suppressed in favour of ours."""
    for library in ("tifffile", "imagecodecs"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        warnings.showwarning = lambda message, *_, **__: print_notice(message)
        yield


class Parser(argparse.ArgumentParser):
    """An argument parser that reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`\n")


@contextlib.contextmanager
def report_errors() -> Iterator[None]:
    """Exit with a one-line message on UserError or OSError, and with status 130 on Ctrl-C."""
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
