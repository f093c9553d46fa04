"""Text files that list images or scenes, one per line."""

import json
import re
from pathlib import Path

from adllie_arch.errors import UserError
from adllie_model.image_io.images import ARRAY_SUFFIX
from adllie_model.image_io.photo import SUFFIXES

_SUFFIX_PATTERN = "|".join(map(re.escape, [*SUFFIXES, ARRAY_SUFFIX]))
_FILE_NAME = re.compile(rf"""["']?(.+?)(?:{_SUFFIX_PATTERN})(?![^\s,;("'])""", re.IGNORECASE)
_SHAPE = re.compile(r"\s+\(\d+(, *\d+)+\).*")


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a file in UTF-8, UTF-16 or UTF-32."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # Windows PowerShell writes UTF-16
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): restore it, or correct the path") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not encoded in UTF-8 or UTF-16 ({error.reason}): save it as UTF-8") from None
    # Concatenated files have a byte-order mark in the middle.
    return [line.rstrip() for line in text.replace("\ufeff", "").splitlines() if line.strip()]


def read_image_names(path: Path) -> list[str]:
    """Return the relative path, without its suffix, that starts each line. Other columns and comments are ignored."""
    names = []
    for line in map(str.lstrip, read_lines(path)):
        match = _FILE_NAME.match(line)
        is_comment = line.startswith("# ") or (line.startswith("#") and not match)
        if not is_comment and line.strip(",;\t"):  # a spreadsheet saves an empty row as separators
            names.append((match[1] if match else _SHAPE.sub("", line)).replace("\\", "/").removeprefix("./"))
    return names
