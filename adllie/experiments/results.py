"""The scores of a report's rows: score files, and the manifest that lists them for each row and seed."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adllie.experiments.jobs import DIGEST_LENGTH
from adllie.experiments.planner import PlannedRow
from adllie.photos.manifest import compute_digest
from adllie.robustness.measurement import Condition
from adllie_arch.errors import UserError
from adllie_model.evaluation.scoring import Scores
from adllie_model.files import open_atomic

MANIFEST_NAME = "sweep.json"
_FORMAT_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Result:
    """One row's scores on one test set. Only some sources have the fields with defaults."""

    name: str
    runs: Sequence[Scores]  # the finished ones
    planned_paths: Sequence[Path]  # of every run
    seeds: Sequence[int] = ()  # of `runs`
    options: Mapping[str, Any] = field(default_factory=dict)  # flat
    published: Mapping[str, float] = field(default_factory=dict)  # by metric
    dataset_digest: str | None = None  # of the test set, in a manifest of 0.3, whose runs have no checksums
    costs: Mapping[str, float] = field(default_factory=dict)  # of a forward pass by unit, from `adllie benchmark`

    def list_means(self, metric: str) -> list[float]:
        return [run.mean.get(metric, math.nan) for run in self.runs]

    def list_parameter_counts(self) -> list[int]:
        """Return the distinct counts that the runs record."""
        return sorted({run.protocol["parameters"] for run in self.runs if run.protocol.get("parameters") is not None})


def _decode_numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {key: math.nan if value is None else float(value) for key, value in row.items()}


def _locate_roots(protocol: Mapping[str, Any], score_path: Path) -> dict[str, Path | str]:
    """Return the recorded root of the inputs and of the references: a `Path`, or the string if it cannot be found.

    A relative one is from the directory of the scoring command, which is usually above `score_path`. The current
    directory may be another project, so it is tried only if a checksum would reveal that.
    """
    dataset = protocol.get("dataset", {})
    roots = {
        "inputs": dataset.get("dataroot_lq"),
        "references": dataset.get("dataroot_gt") or protocol.get("references"),
    }
    directories = [*score_path.resolve().parents, *([Path.cwd()] if "checksums" in protocol else [])]
    return {
        role: next(filter(Path.exists, (directory / Path(root).expanduser() for directory in directories)), root)
        for role, root in roots.items()
        if root
    }


def _decode_scores(content: Mapping[str, Any], protocol: dict[str, Any], path: Path) -> Scores:
    mean = _decode_numbers(content["mean"])
    protocol |= {key: bool(protocol[key]) for key in ("rounded_to_8_bits", "match_mean", "self_ensemble")}
    protocol |= {key: dict(protocol[key]) for key in protocol.keys() & {"dataset", "better", "checksums"}}
    protocol["metrics"] = {key: str(protocol["metrics"][key]) for key in mean}
    images = {name: _decode_numbers(row) for name, row in content["images"].items()}
    return Scores(mean, images, dict(content["not_computed"]), protocol | {"roots": _locate_roots(protocol, path)})


def read_scores(path: Path) -> Scores:
    """Read the JSON of `adllie test` or `adllie evaluate`, and add `_locate_roots` to its protocol as `roots`."""
    content: dict[str, Any] = {}
    try:
        content.update(json.loads(path.read_bytes()))
        return _decode_scores(content, content["protocol"], path)
    except _FORMAT_ERRORS as error:
        if "checkpoints" in content:
            raise UserError(f"{path} is from adllie robustness: pass it as the only RUN") from None
        remedy = "pass the JSON of adllie test or evaluate; if one of them wrote this file, remove it and score again"
        raise UserError(f"{path} is not a scores file: {remedy}") from error


def read_robustness(path: Path) -> dict[str, list[Result]]:
    """Return the rows of each condition in the JSON of `adllie robustness`."""
    conditions: dict[str, dict[str, Result]] = {}
    try:
        content = json.loads(path.read_bytes())
        for name, entries in content["checkpoints"].items():
            run = content.get("runs", {}).get(name)
            name, seeds = (str(run["row"]), [int(run["seed"])]) if run else (name, [])
            for entry in entries:
                rows = conditions.setdefault(str(Condition(entry["attack"], entry["strength"])), {})
                row, scores = rows.get(name, Result(name, [], [])), _decode_scores(entry, content["protocol"], path)
                rows[name] = Result(name, [*row.runs, scores], [*row.planned_paths, path], [*row.seeds, *seeds])
    except _FORMAT_ERRORS as error:
        raise UserError(f"{path} is not a complete result of adllie robustness: repeat that command") from error
    return {condition: list(rows.values()) for condition, rows in conditions.items()}


def build_manifest(plan: Sequence[PlannedRow], directory: Path) -> dict[str, Any]:
    """Return the content of a manifest in `directory`. Its paths are relative, so that the directory can be moved."""
    rows = []
    for row, options, tests in plan:
        datasets: dict[str, Any] = {}
        for seed, test in tests.items():
            for name, path in test.score_paths.items():
                datasets.setdefault(name, {"scores": {}})["scores"][seed] = Path(
                    os.path.relpath(path, directory)
                ).as_posix()
        fields = {"settings": row.settings, "options": options, "published": row.published, "datasets": datasets}
        rows.append({"name": row.name, **fields})
    return {"rows": rows}


def add_digest_suffix(path: Path, manifest: Mapping[str, Any]) -> Path:
    """Return a variant of `path` that a manifest with other rows or runs does not have."""
    return path.with_stem(f"{path.stem}_{compute_digest(manifest['rows'])[:DIGEST_LENGTH]}")


def write_manifest(path: Path, manifest: Mapping[str, Any]) -> None:
    with open_atomic(path) as file:
        file.write(json.dumps(manifest, indent=2, default=str).encode() + b"\n")


def read_manifest(path: Path, manifest: Mapping[str, Any] | None = None) -> dict[str, list[Result]]:
    """Return the rows of each test set, with their finished runs. `manifest` replaces the content of `path`."""
    results: dict[str, list[Result]] = {}
    try:
        for row in (manifest or json.loads(path.read_bytes()))["rows"]:
            for dataset_name, entry in row["datasets"].items():
                paths = {int(seed): (path.parent / name).resolve() for seed, name in entry["scores"].items()}
                seeds = sorted(seed for seed in paths if paths[seed].exists())
                runs = [read_scores(paths[seed]) for seed in seeds]
                fields = dict(row.get("options", {})), dict(row.get("published", {})), entry.get("digest")
                result = Result(str(row["name"]), runs, list(paths.values()), seeds, *fields)
                results.setdefault(dataset_name, []).append(result)
    except UserError:
        raise
    except _FORMAT_ERRORS as error:
        raise UserError(
            f"{path} is not from this version of adllie sweep or table: move it, and repeat that"
        ) from error
    return results
