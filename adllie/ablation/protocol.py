"""Describes how runs were scored, and finds the differences that make their scores incomparable."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from adllie.ablation.digests import compute_content_digest
from adllie.ablation.methods import Method
from adllie_arch.errors import format_truncated_list
from adllie_model.evaluation.score_files import describe_missing_scores, list_protocol_flags
from adllie_model.evaluation.scoring import Scores


def describe_protocol(methods: Sequence[Method]) -> list[str]:
    """Describe the protocol recorded in the score files, which may differ from the requested one."""
    subject = "each run" if all(method.seeds for method in methods if method.runs) else "each run of a sweep"
    lines = [f"The last checkpoint of {subject} is scored."] * any(method.seeds for method in methods)
    if any(len(method.runs) > 1 for method in methods):
        lines.append("Mean +- sample standard deviation over the finished seeds.")
    for method in methods:
        for run in method.runs:
            rounding = "rounded to 8 bits" if run.protocol["rounded_to_8_bits"] else "NOT rounded"
            used_flags = " and ".join(list_protocol_flags(run))
            flags = f"WITH {used_flags}" if used_flags else "no mean-matching or self-ensemble"
            lines.append(f"{len(run.images)} whole images, {rounding}, {flags}.")
            lines += [f"{metric}: {definition}." for metric, definition in run.protocol["metrics"].items()]
            lines += [f"{method.name}: {gap}" for gap in describe_missing_scores(run)]
    return list(dict.fromkeys(lines))


def _list_properties(method: Method, run: Scores, has_checksums: bool) -> dict[str, Any]:
    """Return what must be equal in all runs. None means that the run does not record it."""
    protocol = run.protocol
    return {
        "images": frozenset(run.images),
        **{key: protocol[key] for key in ("rounded_to_8_bits", "match_mean", "self_ensemble")},
        "window_size": protocol.get("window_size"),
        "input_attack": (protocol["dataset"].get("input_attack") or 0) if "dataset" in protocol else None,
        **{f"the definition of {metric}": definition for metric, definition in protocol["metrics"].items()},
        **{
            f"the images without {metric}": frozenset(
                name for name, row in run.images.items() if math.isnan(row.get(metric, 0))
            )
            for metric in run.mean
        },
        **{f"{role}, by checksum": checksum for role, checksum in protocol.get("checksums", {}).items()},
        **({} if has_checksums else protocol["roots"]),
        "the digest of the test set's options and files": method.dataset_digest,
    }


def _are_equivalent(first: Any, second: Any) -> bool:
    """Two data roots are equivalent if one is a copy of the other."""
    if not isinstance(first, Path) or not isinstance(second, Path):
        return first == second
    return first.samefile(second) or compute_content_digest(first) == compute_content_digest(second)


def _iterate_mismatches(methods: Sequence[Method]) -> Iterator[str]:
    first_values: dict[str, tuple[str, Any]] = {}
    has_checksums = all("checksums" in run.protocol for method in methods for run in method.runs)
    for method in methods:
        for run in method.runs:
            for key, value in _list_properties(method, run, has_checksums).items():
                if value is None:
                    continue
                first_name, expected = first_values.setdefault(key, (method.name, value))
                if not _are_equivalent(expected, value):
                    subject = (
                        f"the runs of {first_name}" if first_name == method.name else f"{first_name} and {method.name}"
                    )
                    if isinstance(value, frozenset):
                        details = f"only one has {format_truncated_list(sorted(value ^ expected))}"
                    else:
                        details = f"{expected} and {value}"
                    yield f"{subject} differ in {key} ({details})"


def describe_option_differences(method: Method, baseline: Method) -> list[str]:
    """Return the notes on how a sweep's row differs from `baseline`. Only the type of a removed block is listed."""
    if method.name == baseline.name or not method.options or not baseline.options:
        return []
    changes = []
    for key in sorted({*method.options, *baseline.options}):
        value, baseline_value = (side.options.get(key) for side in (method, baseline))
        type_key = f"{key.rpartition(':')[0]}:type"
        has_other_type = key != type_key and method.options.get(type_key) != baseline.options.get(type_key)
        if value != baseline_value and not (has_other_type and value is None):
            changes.append(f"{key} = {value}" + ("" if baseline_value is None else f" (not {baseline_value})"))
    notes = [f"{method.name} differs from {baseline.name} in {'; '.join(changes) or 'no effective option'}."]
    if method.runs and [run.images for run in method.runs] == [run.images for run in baseline.runs]:
        notes.append(f"{method.name} has exactly the scores of {baseline.name}: its options had no effect.")
    return notes


def list_mismatches(methods: Sequence[Method]) -> list[str]:
    """Return a phrase for each difference in protocol or images from the first run that records it."""
    return list(dict.fromkeys(_iterate_mismatches(methods)))
