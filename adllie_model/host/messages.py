"""Reports user errors and storage errors in one line, without a traceback."""

import errno
import functools
import inspect
import io
import logging
import sys
import threading
from typing import Any

from adllie_arch.errors import UserError, format_error_line

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def _handle_error(error: BaseException | None) -> bool:
    """Print an expected error. Return False if the error needs a traceback."""
    if isinstance(error, UserError):
        logging.getLogger(__name__).error(format_error_line(error))
    elif isinstance(error, OSError) and error.errno in _STORAGE_ERRORS:
        logging.getLogger(__name__).error(f"{format_error_line(error)}: check the run directory and its free space")
    else:
        return isinstance(error, KeyboardInterrupt)
    return True


def install_exception_hooks() -> None:
    main_hook, thread_hook = sys.excepthook, threading.excepthook  # TensorBoard writes from a thread
    sys.excepthook = lambda cls, error, traceback: _handle_error(error) or main_hook(cls, error, traceback)
    threading.excepthook = lambda args: _handle_error(args.exc_value) or thread_hook(args)


def patch_log_handler(runner_globals: dict[str, Any]) -> None:
    """Write the log file in UTF-8, and ignore its write errors."""
    original_function = inspect.unwrap(runner_globals["get_root_logger"])

    @functools.wraps(original_function)
    def get_root_logger(*args: Any, **kwargs: Any) -> logging.Logger:
        logger = original_function(*args, **kwargs)
        for handler in logger.handlers:
            if isinstance(handler, logging.FileHandler) and isinstance(handler.stream, io.TextIOWrapper):
                handler.stream.reconfigure(encoding="utf-8", errors="surrogateescape")
                # The line is also on stderr, and the next checkpoint reports a full disk.
                handler.handleError = lambda record: None  # type: ignore[method-assign]
        return logger

    runner_globals["get_root_logger"] = get_root_logger
