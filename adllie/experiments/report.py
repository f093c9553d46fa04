"""Compares rows with a baseline or with published scores, as Markdown, LaTeX or CSV."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from adllie.experiments.bootstrap import CONFIDENCE, RESAMPLE_COUNT, Difference, estimate_difference
from adllie.experiments.jobs import compute_content_digest
from adllie.experiments.markup import Column, format_latex, format_markdown
from adllie.experiments.options import describe_differences
from adllie.experiments.results import Result
from adllie_arch.errors import format_truncated_list
from adllie_model.evaluation import score_files
from adllie_model.evaluation.score_files import format_score, to_text_cell
from adllie_model.evaluation.scoring import Scores
from adllie_model.metrics.registry import METRIC_NAMES, get_metric_class

_TABLE_FORMATTERS = {"markdown": format_markdown, "latex": format_latex}
_CSV_SUFFIXES = ("", "_std", "_difference", "_difference_low", "_difference_high", "_is_best")


def _get_decimal_places(metric: str) -> int:
    return 4 if "ssim" in metric or "lpips" in metric else 2 if "psnr" in metric or metric == "fid" else 3


def _compute_mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """Both are NaN if any value is, as they would otherwise cover fewer seeds than the table states."""
    mean = statistics.fmean(values) if values else math.nan
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 and math.isfinite(mean) else math.nan


def _format_mean_and_std(values: Sequence[float], decimal_places: int) -> str:
    mean, std = (format_score(value, decimal_places) for value in _compute_mean_and_std(values))
    return mean if std == "n/a" else f"{mean} +- {std}"


def _format_difference(difference: Difference, decimal_places: int) -> str:
    mean, low, high = (f"{value:+.{decimal_places}f}" for value in difference)
    return "n/a" if math.isnan(difference.mean) else mean if math.isnan(difference.low) else f"{mean} [{low}, {high}]"


def _is_set_metric(result: Result, metric: str) -> bool:
    return any(metric in run.mean and not any(metric in row for row in run.images.values()) for run in result.runs)


def _are_equivalent(first: Any, second: Any) -> bool:
    """Two data roots are equivalent if one is a copy of the other."""
    if not isinstance(first, Path) or not isinstance(second, Path):
        return first == second
    return first.samefile(second) or compute_content_digest(first) == compute_content_digest(second)


@dataclass(frozen=True)
class Report:
    results: Sequence[Result]
    baseline: Result | None = None  # None omits the differences
    selected_metrics: Sequence[str] = ()  # empty selects every metric of the runs
    lower_is_better: Collection[str] = ()
    seed: int = 0  # of the bootstrap
    extra_notes: Sequence[str] = ()

    @property
    def metrics(self) -> list[str]:
        return list(
            dict.fromkeys(self.selected_metrics or (key for _, run in self._iterate_runs() for key in run.mean))
        )

    def _iterate_runs(self) -> Iterator[tuple[Result, Scores]]:
        return ((result, run) for result in self.results for run in result.runs)

    def _list_properties(self, result: Result, run: Scores, has_checksums: bool) -> dict[str, Any]:
        """Return what must be equal in all runs. None means that the run does not record it."""
        protocol = run.protocol
        properties = {
            "images": frozenset(run.images),
            **{key: protocol.get(key) for key in ("rounded_to_8_bits", "match_mean", "self_ensemble", "window_size")},
            "input_attack": (protocol["dataset"].get("input_attack") or 0) if "dataset" in protocol else None,
            **{f"{role}, by checksum": checksum for role, checksum in protocol.get("checksums", {}).items()},
            **({} if has_checksums else protocol["roots"]),
            "the digest of the test set's options and files": result.dataset_digest,
        }
        for metric in filter(run.mean.__contains__, self.metrics):
            properties[f"the definition of {metric}"] = protocol["metrics"][metric]
            unscored_names = (name for name, row in run.images.items() if math.isnan(row.get(metric, 0)))
            properties[f"the images without {metric}"] = frozenset(unscored_names)
        return properties

    def list_mismatches(self) -> list[str]:
        """Return a phrase for each difference in protocol or images from the first run that records it."""
        has_checksums = all("checksums" in run.protocol for _, run in self._iterate_runs())
        first_values: dict[str, tuple[str, Any]] = {}
        phrases = []
        for result, run in self._iterate_runs():
            for key, value in self._list_properties(result, run, has_checksums).items():
                if value is None:
                    continue
                name, expected = first_values.setdefault(key, (result.name, value))
                if not _are_equivalent(expected, value):
                    subject = f"the runs of {name}" if name == result.name else f"{name} and {result.name}"
                    if isinstance(value, frozenset):
                        details = f"only one has {format_truncated_list(sorted(value ^ expected))}"
                    else:
                        details = f"{expected} and {value}"
                    phrases.append(f"{subject} differ in {key} ({details})")
        return list(dict.fromkeys(phrases))

    def _find_direction(self, metric: str) -> str | None:
        """Return higher or lower, or None if no run records which is better and the metric is not built in."""
        if metric in self.lower_is_better:
            return "lower"
        recorded = filter(None, (run.protocol.get("better", {}).get(metric) for _, run in self._iterate_runs()))
        return next(recorded, None) or (get_metric_class(metric).better if metric in METRIC_NAMES else None)

    def _mark_best_results(self, metric: str) -> list[bool]:
        """Flag each mean that equals the best one as printed."""
        decimal_places, better = _get_decimal_places(metric), self._find_direction(metric)
        means = [round(_compute_mean_and_std(result.list_means(metric))[0], decimal_places) for result in self.results]
        candidates = [mean for mean in means if not math.isnan(mean)]
        best = (min if better == "lower" else max)(candidates) if better and len(candidates) > 1 else math.nan
        return [mean == best for mean in means]

    def _compare_with_baseline(self, result: Result, metric: str) -> Difference:
        """Use the images that every run of both rows has a score for."""
        if not (baseline := self.baseline) or result is baseline or not result.runs or not baseline.runs:
            return Difference()
        runs = [*result.runs, *baseline.runs]
        if _is_set_metric(result, metric):
            values = np.array([[run.mean.get(metric, math.nan)] for run in runs])
        else:
            names = sorted(runs[0].images)
            values = np.array([[run.images.get(name, {}).get(metric, math.nan) for name in names] for run in runs])
        scores, baseline_scores = np.split(values[:, ~np.isnan(values).any(0)], [len(result.runs)])
        pairs_seeds = bool(result.seeds) and result.seeds == baseline.seeds
        return estimate_difference(scores, baseline_scores, pairs_seeds, self.seed)

    def _format_comparison(self, index: int, metric: str) -> tuple[str, bool]:
        """Return the baseline's score or another result's difference, and whether its interval excludes 0."""
        result, places = self.results[index], _get_decimal_places(metric)
        if result is self.baseline:
            return _format_mean_and_std(result.list_means(metric), places), False
        difference = self._compare_with_baseline(result, metric)
        return _format_difference(difference, places), difference.low > 0 or difference.high < 0

    def _describe_protocol(self) -> Iterator[str]:
        """Describe the protocol recorded in the score files, which may differ from the requested one."""
        datasets = (run.protocol.get("dataset", {}) for _, run in self._iterate_runs())
        if names := sorted({str(dataset["name"]) for dataset in datasets if "name" in dataset}):
            yield f"Test set: {', '.join(names)}."
        if any(result.seeds for result in self.results):
            yield "The last checkpoint of each run of a sweep or table is scored."
        if any(len(result.runs) > 1 for result in self.results):
            yield "Mean +- sample standard deviation over the finished seeds."
        metrics = self.metrics
        for result, run in self._iterate_runs():
            rounding = "rounded to 8 bits" if run.protocol["rounded_to_8_bits"] else "NOT rounded"
            used_flags = " and ".join(score_files.list_protocol_flags(run))
            flags = f"WITH {used_flags}" if used_flags else "no mean-matching or self-ensemble"
            images = f"center crops of {size} pixels" if (size := run.protocol.get("crop")) else "whole images"
            yield f"{len(run.images)} {images}, {rounding}, {flags}."
            yield from (f"{key}: {text}." for key, text in run.protocol["metrics"].items() if key in metrics)
            reasons = {key: value for key, value in run.not_computed.items() if key in metrics}
            for line in score_files.describe_missing_scores(replace(run, not_computed=reasons)):
                yield f"{result.name}: {line}"
        if names := [metric for metric in metrics if self._find_direction(metric) == "lower"]:
            yield f"Lower is better for {', '.join(names)}."
        if names := [metric for metric in metrics if self._find_direction(metric) is None]:
            yield f"No best value is marked for {', '.join(names)}: the runs do not record its direction."

    def _describe_differences(self) -> Iterator[str]:
        if not (baseline := self.baseline) or len(self.results) < 2:
            return
        for result in self.results:
            if result is not baseline and result.options and baseline.options:
                changes = "; ".join(describe_differences(result.options, baseline.options)) or "no effective option"
                yield f"{result.name} differs from {baseline.name} in {changes}."
                if result.runs and [run.images for run in result.runs] == [run.images for run in baseline.runs]:
                    yield f"{result.name} has exactly the scores of {baseline.name}: its options had no effect."
        yield (
            f"Differences are from {baseline.name}, paired by image, and by seed where both rows have the same "
            f"seeds. Brackets are {CONFIDENCE:.0%} bootstrap intervals: {RESAMPLE_COUNT} resamples of the images and "
            f"of the seeds, widened by Student's t, with random seed {self.seed}."
        )
        if names := [result.name for result in self.results if len(result.runs) == 1]:
            yield f"Intervals omit the seed variance of rows with one run: {format_truncated_list(names)}."
        if names := [key for key in self.metrics if any(_is_set_metric(result, key) for result in self.results)]:
            yield f"Only seeds are resampled for {', '.join(names)}, which has no per-image scores."

    def _list_notes(self) -> list[str]:
        mismatches = (f"NOT comparable: {phrase}." for phrase in self.list_mismatches())
        notes = (*mismatches, *self._describe_protocol(), *self._describe_differences(), *self.extra_notes)
        return list(dict.fromkeys(notes))

    def _list_csv_rows(self) -> list[dict[str, Any]]:
        protocol, rows = " ".join(["Protocol:", *self._list_notes()]), []
        best_flags = {metric: self._mark_best_results(metric) for metric in self.metrics}
        for index, result in enumerate(self.results):
            parameter_count = max(result.list_parameter_counts(), default=None)
            row = {"row": to_text_cell(result.name), "seeds": len(result.runs), "parameters": parameter_count}
            for metric, flags in best_flags.items():
                summary = _compute_mean_and_std(result.list_means(metric))
                values = *summary, *self._compare_with_baseline(result, metric), flags[index]
                for header, value in zip((metric + suffix for suffix in _CSV_SUFFIXES), values, strict=True):
                    row[header if header.isidentifier() else to_text_cell(header)] = value
            rows.append({**row, **result.costs, "protocol": protocol})
        return rows

    def _iterate_columns(self) -> Iterator[Column]:
        results = self.results
        yield Column("row", [result.name for result in results], is_numeric=False)
        if any(result.planned_paths for result in results):
            yield Column("seeds", [f"{len(result.runs)} of {len(result.planned_paths)}" for result in results])
        if self.baseline or results[0].costs:
            counts = (" or ".join(f"{count:,}" for count in result.list_parameter_counts()) for result in results)
            yield Column("parameters", [text or "n/a" for text in counts])
        for unit in results[0].costs:
            yield Column(unit, [f"{result.costs[unit]:,.2f}" for result in results])
        for metric in self.metrics:
            places = _get_decimal_places(metric)
            texts = [_format_mean_and_std(result.list_means(metric), places) for result in results]
            yield Column(metric.upper(), texts, self._mark_best_results(metric))
            if self.baseline and len(results) > 1:
                texts = [_format_difference(self._compare_with_baseline(result, metric), places) for result in results]
                texts[results.index(self.baseline)] = "baseline"
                yield Column("difference", texts)
            if any(metric in result.published for result in results):
                yield Column("paper", [format_score(row.published.get(metric, math.nan), places) for row in results])

    def format_text(self, format_name: str = "markdown") -> str:
        """`format_name` is markdown, latex or csv."""
        if format_name == "csv":
            return score_files.format_csv(self._list_csv_rows())
        return _TABLE_FORMATTERS[format_name](list(self._iterate_columns()), self._list_notes())


def format_conditions(reports: Mapping[str, Report], format_name: str) -> str:
    """Join one report for each attack condition: a line for each metric and condition, and a column for each row."""
    first = next(iter(reports.values()))
    if format_name == "csv":
        tables = {to_text_cell(condition): report._list_csv_rows() for condition, report in reports.items()}
        return score_files.format_csv([{"condition": key, **row} for key, rows in tables.items() for row in rows])
    lines = [(metric, condition) for metric in first.metrics for condition in reports]
    columns = [
        Column("metric", [metric.upper() for metric, _ in lines], is_numeric=False),
        Column("condition", [condition for _, condition in lines], is_numeric=False),
    ]
    for index, result in enumerate(first.results):
        cells = [reports[condition]._format_comparison(index, metric) for metric, condition in lines]
        columns.append(Column(result.name, [text for text, _ in cells], [is_bold for _, is_bold in cells]))
    notes = [
        f"Runs: {', '.join(f'{result.name} {len(result.runs)}' for result in first.results)}.",
        "The baseline has scores, and the other columns differences, in bold if the interval excludes 0.",
        *dict.fromkeys(note for report in reports.values() for note in report._list_notes()),
    ]
    return _TABLE_FORMATTERS[format_name](columns, notes)
