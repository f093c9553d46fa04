"""The exception for invalid user input, and helpers that format its messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

_REMEDIES_BY_PACKAGE = {
    **dict.fromkeys(("starlette", "uvicorn"), "`pip install starlette uvicorn`"),
    "pillow_heif": "`pip install pillow-heif`, which includes the GPL-licensed x265 encoder",
    "pyiqa": "`pip install --no-deps pyiqa`",  # its requirements include a second OpenCV
}


class UserError(ValueError):
    """An error that the user can correct. The message is one line: the cause, then the remedy."""


def require_extra(module_name: str, purpose: str) -> ModuleType:
    """Import a module of an optional package. If that fails, raise a UserError that says that `purpose` needs it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        remedy = _REMEDIES_BY_PACKAGE.get(package, f"`pip install {package}`")
        raise UserError(f"{purpose} needs {package} ({summarize_error(error)}): run {remedy}") from error


def format_error_line(error: Exception) -> str:
    """Return the message as one line, without the traceback that a DataLoader worker prepends."""
    return "adllie: " + " ".join(str(error).rpartition("UserError: ")[2].splitlines())


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's error, for use in a UserError."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def suggest_alternative(name: str, valid_names: Iterable[str]) -> str:
    """Return the remedy for a misspelled `name`: the closest of `valid_names`, or else all of them."""
    names = sorted(valid_names)
    names_by_casefold = {candidate.casefold(): candidate for candidate in names}
    matches = difflib.get_close_matches(name.casefold(), names_by_casefold, n=1)
    return f"did you mean '{names_by_casefold[matches[0]]}'?" if matches else f"choose from {', '.join(names)}"


def format_truncated_list(names: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` names and count the others, so that a message stays one line."""
    strings = [str(name) for name in names]
    suffix = f" and {len(strings) - limit} more" if len(strings) > limit else ""
    return ", ".join(strings[:limit]) + suffix
