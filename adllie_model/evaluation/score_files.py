"""Formats scores as a table, JSON or CSV. Each format records whether mean-matching or self-ensemble was used."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from adllie_arch.errors import format_truncated_list
from adllie_model.evaluation.scoring import WHOLE_SET, Scores
from adllie_model.files import open_atomic

_FLAGS = {"match_mean": "mean-matching", "self_ensemble": "self-ensemble"}


def escape_text(text: str) -> str:
    """Escape control characters and surrogates."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_score(value: float, digits: int = 4) -> str:
    return "n/a" if math.isnan(value) else f"{value:.{digits}f}"


def list_protocol_flags(scores: Scores) -> list[str]:
    return [label for key, label in _FLAGS.items() if scores.protocol[key]]


def describe_missing_scores(scores: Scores) -> list[str]:
    """Return a line for each metric and reason that left images without a score."""
    lines = []
    for key, reasons in scores.not_computed.items():
        for reason in dict.fromkeys(reasons.values()):
            names = [name for name in reasons if reasons[name] == reason]
            count = f"{len(names)} of {len(scores.images)} images: " if names != [WHOLE_SET] else ""
            suffix = "" if math.isnan(scores.mean[key]) else "; the mean is of the others"
            lines.append(
                escape_text(f"{key} not computed ({reason}) for {count}{format_truncated_list(names)}{suffix}")
            )
    return lines


def describe_protocol(scores: Scores) -> list[str]:
    flags = ", ".join(f"{'WITH' if scores.protocol[key] else 'no'} {label}" for key, label in _FLAGS.items())
    definitions = [f"{key}: {definition}" for key, definition in scores.protocol["metrics"].items()]
    return [f"Protocol: 8 bits, {flags}.", *map(escape_text, definitions)]


def align_columns(cells: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the first column aligned left and the others right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, values, widths)]).rstrip() for name, *values in cells]


def format_table(blocks: Iterable[Sequence[Sequence[str]]], notes: Iterable[str]) -> str:
    """Return each block of cells in aligned columns and followed by an empty line, then the notes."""
    return "\n".join([*(line for cells in blocks for line in (*align_columns(cells), "")), *notes])


def tabulate_scores(scores: Scores, per_image: bool = False) -> str:
    rows = [*(scores.images.items() if per_image else ()), (f"mean of {len(scores.images)}", scores.mean)]
    cells = [["image", *scores.mean]]
    for name, row in rows:
        values = (format_score(row[key], 5 if "ssim" in key else 4) if key in row else "" for key in scores.mean)
        cells.append([escape_text(name), *values])
    return format_table([cells], [*describe_missing_scores(scores), *describe_protocol(scores)])


def encode_json_numbers(row: Mapping[str, float]) -> dict[str, Any]:
    """JSON has neither NaN nor infinity. Python's float() and JavaScript's Number() both read "Infinity"."""
    return {
        key: value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)
        for key, value in row.items()
    }


def encode_scores(scores: Scores) -> dict[str, Any]:
    return {
        "mean": encode_json_numbers(scores.mean),
        "images": {name: encode_json_numbers(row) for name, row in scores.images.items()},
        "not_computed": scores.not_computed,
        "protocol": scores.protocol,
        **({"noise": scores.noise} if scores.noise else {}),
    }


def format_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def to_text_cell(name: str) -> str:
    """Prefix a user's name with ./ so that spreadsheets do not parse it as a formula, a number or a date."""
    return f"./{escape_text(name)}"


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Write a column for each key of any row. Missing values, NaN and None become empty cells.

    The caller passes each user-defined string through `to_text_cell`.
    """
    header, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    text.write("\ufeff")  # Excel requires a BOM to read UTF-8
    # Some locales split unquoted cells at semicolons.
    has_semicolon = any(";" in name for name in header)
    csv.writer(text, quoting=csv.QUOTE_ALL if has_semicolon else csv.QUOTE_MINIMAL).writerow(header)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        ["" if isinstance(cell, float) and math.isnan(cell) else cell for cell in map(row.get, header)] for row in rows
    )
    return text.getvalue()


def write_scores(scores: Scores, path: Path) -> None:
    """Write CSV if `path` ends in .csv, else JSON."""
    if path.suffix.lower() == ".csv":
        rows = {to_text_cell(name): row for name, row in scores.images.items()} | {"mean": scores.mean}
        blank, flags = dict.fromkeys(scores.mean), {key: scores.protocol[key] for key in _FLAGS}
        text = format_csv([{"image": name, **blank, **row, **flags} for name, row in rows.items()])
    else:
        text = format_json(encode_scores(scores))
    with open_atomic(path) as file:
        file.write(text.encode())
