"""A row of a report: one method's scores, for each of its seeds."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from adllie_arch.errors import UserError
from adllie_model.evaluation.scoring import Scores


@dataclass(frozen=True)
class Method:
    name: str
    runs: Sequence[Scores]  # the finished ones
    planned_count: int
    seeds: Sequence[int] = ()  # of `runs`, if a sweep trained them
    dataset_digest: str | None = None  # of a sweep's test block and its images, if its runs have no checksums
    options: Mapping[str, Any] = field(default_factory=dict)  # a sweep's `compute_effective_options`

    def list_means(self, metric: str) -> list[float]:
        return [run.mean.get(metric, math.nan) for run in self.runs]

    def select_metrics(self, metrics: Collection[str]) -> "Method":
        """Return a copy whose means and protocols have no other metrics."""

        def select_items(items: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in items.items() if key in metrics}

        runs = [
            replace(
                run,
                mean=select_items(run.mean),
                not_computed=select_items(run.not_computed),
                protocol=run.protocol | {"metrics": select_items(run.protocol["metrics"])},
            )
            for run in self.runs
        ]
        return replace(self, runs=runs)

    def list_parameter_counts(self) -> list[int]:
        """Return the distinct counts that the runs record."""
        return sorted({run.protocol["parameters"] for run in self.runs if run.protocol.get("parameters") is not None})


def _decode_numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {key: math.nan if value is None else float(value) for key, value in row.items()}


def _locate_root(root: str | None, score_path: Path, is_verifiable: bool) -> Path | None:
    """Return the absolute path of a recorded data root, or None if it cannot be found.

    A relative one is from the directory of the scoring command, which is usually above `score_path`. The current
    directory may be another project, so it is tried only if a checksum would reveal that.
    """
    directories = [*score_path.resolve().parents, Path.cwd()] if is_verifiable else score_path.resolve().parents
    candidates = (directory / Path(root).expanduser() for directory in directories if root)
    return next(filter(Path.exists, candidates), None)


def read_scores(path: Path) -> Scores:
    """Read the JSON of `adllie test` or `adllie evaluate`.

    Adds `roots` to its protocol: by role, a `Path`, or the recorded string if that cannot be found.
    """
    try:
        content = json.loads(path.read_bytes())
        if "checkpoints" in content:
            raise UserError(f"{path} is from adllie robustness: score each checkpoint with `adllie evaluate -o FILE`")
        mean, protocol = _decode_numbers(content["mean"]), content["protocol"]
        protocol |= {key: bool(protocol[key]) for key in ("rounded_to_8_bits", "match_mean", "self_ensemble")}
        protocol |= {key: dict(protocol[key]) for key in ("dataset", "better", "checksums") if key in protocol}
        protocol["metrics"] = {key: str(protocol["metrics"][key]) for key in mean}
        dataset = protocol.get("dataset", {})
        roots = {
            "inputs": dataset.get("dataroot_lq"),
            "references": dataset.get("dataroot_gt") or protocol.get("references"),
        }
        protocol["roots"] = {
            role: _locate_root(root, path, "checksums" in protocol) or root for role, root in roots.items() if root
        }
        images = {name: _decode_numbers(row) for name, row in content["images"].items()}
        return Scores(mean, images, dict(content["not_computed"]), protocol)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        remedy = "pass the JSON of adllie test or evaluate; if one of them wrote this file, remove it and score again"
        raise UserError(f"{path} is not a scores file: {remedy}") from error


def read_method(name: str, score_paths: Mapping[int, Path], dataset_digest: str | None = None) -> Method:
    """Read the finished runs among `score_paths`, which has each planned seed."""
    seeds = sorted(seed for seed, path in score_paths.items() if path.exists())
    return Method(name, [read_scores(score_paths[seed]) for seed in seeds], len(score_paths), seeds, dataset_digest)
