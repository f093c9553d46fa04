"""Converters for argparse's `type`. Importing this module loads neither torch nor pydantic, so `--help` is fast."""

import argparse
import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from adllie_model.metrics.registry import METRIC_NAMES, PYIQA_PREFIX


def make_number_parser(number_type: type[int | float], low: int, high: float = math.inf) -> Callable[[str], Any]:
    """Return a converter that accepts finite numbers from `low` to `high`."""
    kind = "an integer" if number_type is int else "a number"
    bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"

    def parse_number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (value := number_type(text)) <= high and value != math.inf:
                return value
        raise argparse.ArgumentTypeError(f"'{text}' is not {kind} {bounds}")

    return parse_number


parse_non_negative_float = make_number_parser(float, 0)
parse_fraction = make_number_parser(float, 0, 1)
parse_non_negative_int = make_number_parser(int, 0)
parse_positive_int = make_number_parser(int, 1)
parse_jpeg_quality = make_number_parser(int, 1, 100)


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,5})[xX]([1-9]\d{0,5})", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not HEIGHTxWIDTH, such as 400x600")
    return int(match[1]), int(match[2])


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_setting(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE, with VALUE read as in an option file."""
    from adllie_model.options import parse_assignment

    try:
        return parse_assignment(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_named_path(text: str, expected_form: str) -> tuple[str, str]:
    """Parse NAME=PATH. `expected_form` is shown in the error message."""
    from adllie_model.options import parse_assignment

    with contextlib.suppress(ValueError):
        name, path = parse_assignment(text, parse_value=str)
        if path:
            return name, path
    raise argparse.ArgumentTypeError(f"'{text}' is not {expected_form}")


def parse_metric_name(text: str) -> str:
    if text.strip().startswith(PYIQA_PREFIX):  # checked later, as importing pyiqa loads torch
        return text.strip()
    if (name := text.strip().lower().replace("-", "_")) not in METRIC_NAMES:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a metric: choose from {', '.join(METRIC_NAMES)} or {PYIQA_PREFIX}NAME"
        )
    return name


def parse_metric_names(text: str) -> list[str]:
    return [parse_metric_name(name) for name in text.replace(",", " ").split() or [text]]


def parse_metric_weights(text: str) -> tuple[str, str]:
    name, path = parse_named_path(text, "METRIC=FILE, such as lpips=alexnet.pth")
    return parse_metric_name(name), path
