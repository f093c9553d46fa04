"""The rows of an experiment: named lists of KEY=VALUE assignments, from --grid, a rows file or a preset."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from adllie_arch.errors import UserError, suggest_alternative
from adllie_model.options import parse_assignment
from adllie_model.yaml_loading import load_yaml_file

MAX_RUN_COUNT = 1000

_TOKEN_PATTERN = re.compile(r""""[^"]*"|(?<!\w)'[^']*'|.""", re.DOTALL)
_ROW_EXAMPLE = "such as `low_rate: {train:optim_g:lr: 1.0e-4}`"


@dataclass(frozen=True)
class Row:
    """In presets.yml, `settings` is a block as in a rows file, and `files` is written as `stages` and `file`."""

    name: str
    settings: Sequence[str] = ()
    files: Sequence[str] = ()  # a preset's shipped training files; each starts from the previous one's checkpoint
    published: Mapping[str, float] = field(default_factory=dict)  # by metric
    note: str = ""


@dataclass(frozen=True)
class Preset:
    """One training set's part of a table: an entry of presets.yml."""

    name: str
    title: str
    dataset: str
    metrics: Sequence[str]
    base: str  # the default `file` of a row; {} stands for the row's name, with _plus for +
    rows: Sequence[Row]
    settings: Sequence[str] = ()  # applied before each row's
    baseline: str = ""  # the name of the row that differences are from, if any
    omits_additions: bool = False  # Plus rows have the input attack and dark supervision only with --additions
    robustness: str = ""  # if set, the finished table is passed to `adllie robustness` with these flags


def _split_values(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN_PATTERN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _parse_grid(entries: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for entry in entries:
        key, values = parse_assignment(entry, _split_values)
        if key in grid:
            raise UserError(f"--grid has {key} twice: list all of its values in one KEY=V1,V2")
        if "" in values or len(set(values)) < len(values):
            raise UserError(f"--grid {key} has an empty or repeated value: remove it, or write ~ for null")
        grid[key] = values
    return grid


def _flatten_settings(block: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A nested block is merged into the file's, unless it has a `type`, whose keywords replace the old type's."""
    for key, value in block.items():
        if isinstance(value, dict) and value and "type" not in value:
            yield from _flatten_settings(value, f"{prefix}{key}:")
        elif prefix.startswith("network_g:") and isinstance(value, str) and value.lower() == "none":
            yield f'{prefix}{key}="{value}"'  # as in the option file; an assignment reads it unquoted as null
        else:
            yield f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _read_rows(path: Path) -> dict[str, list[str]]:
    """Read a mapping from each row's name to a block of keys, a list of KEY=VALUE, or nothing."""
    if not path.is_file():
        raise UserError(f"there is no file {path}: pass --rows a YAML file of named rows, {_ROW_EXAMPLE}")
    document = load_yaml_file(path)
    if not isinstance(document, dict) or not document:
        raise UserError(f"{path} has no named rows: write one on each line, {_ROW_EXAMPLE}")
    rows = {}
    for name, settings in document.items():
        if not name.strip():
            raise UserError(f"{path} has a row with an empty name: name it")
        if settings is None or isinstance(settings, dict):
            rows[name] = list(_flatten_settings(settings or {}))
        elif isinstance(settings, list) and all(isinstance(item, str) for item in settings):
            rows[name] = settings
        else:
            raise UserError(f"row '{name}' of {path} cannot be {settings!r}: write a block of keys, {_ROW_EXAMPLE}")
    return rows


def build_rows(grid_entries: Sequence[str], rows_file: Path | None, seed_count: int) -> list[Row]:
    """Return each row of the file combined with each point of the grid. With neither, return one row."""
    grid, named_rows = _parse_grid(grid_entries), _read_rows(rows_file) if rows_file else {"": []}
    row_count = len(named_rows) * math.prod(map(len, grid.values()))
    if row_count * seed_count > MAX_RUN_COUNT:
        cause = f"{row_count:,} rows with {seed_count:,} seeds exceed the limit of {MAX_RUN_COUNT:,} runs"
        raise UserError(f"{cause}: use fewer values or --seeds")
    last_parts = [key.rpartition(":")[2] for key in grid]
    labels = [part if last_parts.count(part) == 1 else key for key, part in zip(grid, last_parts, strict=True)]
    rows = []
    for name, assignments in named_rows.items():
        if shared_keys := grid.keys() & {assignment.partition("=")[0].strip() for assignment in assignments}:
            raise UserError(f"both --grid and row '{name}' set {min(shared_keys)}: remove one")
        for values in itertools.product(*grid.values()):
            full_name = ", ".join(filter(None, [name, *map("{}={}".format, labels, values)]))
            rows.append(Row(full_name or "baseline", [*assignments, *map("{}={}".format, grid, values)]))
    return rows


def parse_preset(entry: Mapping[str, Any]) -> Preset:
    rows = []
    for name, block in entry["rows"].items():
        fields = dict(block or {})
        files = [*fields.pop("stages", ()), fields.pop("file", entry["base"].format(name.replace("+", "_plus")))]
        published = dict(zip(entry["metrics"], fields.pop("published", ()), strict=False))
        rows.append(Row(name, list(_flatten_settings(fields.pop("settings", {}))), files, published, **fields))
    return Preset(**{**entry, "rows": rows, "settings": list(_flatten_settings(entry.get("settings", {})))})


def _select_names(requested: Sequence[str], names: Sequence[str], flag: str) -> set[str]:
    """Match `requested` to `names`, ignoring case and hyphens. An empty request selects every name."""
    canonical_names = {name.casefold().replace("-", ""): name for name in names}
    for name in requested:
        if name.casefold().replace("-", "") not in canonical_names:
            raise UserError(f"{flag} cannot be '{name}' here: {suggest_alternative(name, set(names))}")
    return {canonical_names[name.casefold().replace("-", "")] for name in requested} or set(names)


def select_presets(names: Sequence[str] = (), datasets: Sequence[str] = (), rows: Sequence[str] = ()) -> list[Preset]:
    """Return the shipped presets with these names and training sets, and only these rows. Empty selects all."""
    presets = list(map(parse_preset, yaml.safe_load(Path(__file__).with_name("presets.yml").read_bytes())))
    selected = _select_names(names, [preset.name for preset in presets], "TABLE")
    presets = [preset for preset in presets if preset.name in selected]
    selected = _select_names(datasets, [preset.dataset for preset in presets], "--sets")
    presets = [preset for preset in presets if preset.dataset in selected]
    selected = _select_names(rows, [row.name for preset in presets for row in preset.rows], "--rows")
    presets = [replace(preset, rows=[row for row in preset.rows if row.name in selected]) for preset in presets]
    return [preset for preset in presets if preset.rows]
