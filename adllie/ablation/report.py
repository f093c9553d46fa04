"""Compares methods with a baseline, and formats the comparison as Markdown, LaTeX or CSV."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adllie.ablation import columns
from adllie.ablation.bootstrap import CONFIDENCE, RESAMPLE_COUNT, Difference, estimate_difference
from adllie.ablation.markup import format_latex, format_markdown
from adllie.ablation.methods import Method
from adllie.ablation.protocol import describe_option_differences, describe_protocol, list_mismatches
from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.evaluation.score_files import format_csv_rows, to_text_cell
from adllie_model.metrics.registry import METRIC_NAMES, get_metric_class
from adllie_model.options import look_up_entry

_CSV_SUFFIXES = ("", "_std", "_difference", "_difference_low", "_difference_high", "_is_best")


@dataclass(frozen=True)
class ReportOptions:
    baseline: str | None = None  # None selects the first row
    metrics: Sequence[str] = ()  # empty selects every metric of the runs
    lower_is_better: Collection[str] = ()
    allow_mixed: bool = False
    seed: int = 0  # of the bootstrap


def _is_set_metric(method: Method, metric: str) -> bool:
    return any(metric in run.mean and not any(metric in row for row in run.images.values()) for run in method.runs)


def _compare_methods(method: Method, baseline: Method, metric: str, seed: int) -> Difference:
    """Use the images that every run of both methods has a score for."""
    if not method.runs or not baseline.runs:
        return Difference()
    if _is_set_metric(method, metric):
        scores, baseline_scores = (np.array(side.list_means(metric))[:, None] for side in (method, baseline))
    else:
        runs = [*method.runs, *baseline.runs]
        names = sorted(runs[0].images)
        values = np.array([[run.images.get(name, {}).get(metric, math.nan) for name in names] for run in runs])
        scores, baseline_scores = np.split(values[:, ~np.isnan(values).any(0)], [len(method.runs)])
    return estimate_difference(scores, baseline_scores, bool(method.seeds) and method.seeds == baseline.seeds, seed)


def _find_direction(methods: Sequence[Method], metric: str) -> str | None:
    """Return higher or lower, or None if no run records which is better and the metric is not built in."""
    recorded = (run.protocol.get("better", {}).get(metric) for method in methods for run in method.runs)
    return next(filter(None, recorded), None) or (get_metric_class(metric).better if metric in METRIC_NAMES else None)


class Report:
    """Raises UserError if the methods' protocols or images differ, unless `options.allow_mixed` is set."""

    def __init__(self, methods: Sequence[Method], options: ReportOptions) -> None:
        self.options = options
        methods_by_name = {method.name: method for method in methods}
        self.baseline = look_up_entry(options.baseline or methods[0].name, methods_by_name, "--baseline")
        recorded_metrics = {metric: metric for method in methods for run in method.runs for metric in run.mean}
        for flag, names in (("--metrics", options.metrics), ("--lower-is-better", options.lower_is_better)):
            for name in names:
                look_up_entry(name, recorded_metrics, flag)
        self.directions = {
            metric: "lower" if metric in options.lower_is_better else _find_direction(methods, metric)
            for metric in options.metrics or recorded_metrics
        }
        self.methods = [method.select_metrics(self.directions) for method in methods]
        self.mismatches = list_mismatches(self.methods)
        if self.mismatches and not options.allow_mixed:
            cause = format_truncated_list(self.mismatches, 1)
            raise UserError(f"{cause}: score all rows alike, or pass --allow-mixed to print the differences as notes")

    def _list_differences(self, metric: str) -> list[Difference | None]:
        baseline, seed = self.baseline, self.options.seed
        return [None if m.name == baseline.name else _compare_methods(m, baseline, metric, seed) for m in self.methods]

    def _describe_intervals(self) -> list[str]:
        if len(self.methods) < 2 or not self.directions:
            return []
        notes = [
            f"Differences are from {self.baseline.name}, paired by image, and by seed where both rows have the same "
            f"seeds. Brackets are {CONFIDENCE:.0%} bootstrap intervals: {RESAMPLE_COUNT} resamples of the images and "
            f"of the seeds, widened by Student's t, with random seed {self.options.seed}."
        ]
        if names := [method.name for method in self.methods if len(method.runs) == 1]:
            notes.append(f"Intervals omit the seed variance of rows with one run: {format_truncated_list(names)}.")
        if names := [metric for metric in self.directions if any(_is_set_metric(m, metric) for m in self.methods)]:
            notes.append(f"Only seeds are resampled for {', '.join(names)}, which has no per-image scores.")
        return notes

    def _list_notes(self) -> list[str]:
        notes = [f"NOT comparable: {mismatch}." for mismatch in self.mismatches]
        datasets = (run.protocol.get("dataset", {}) for method in self.methods for run in method.runs)
        if names := sorted({str(dataset["name"]) for dataset in datasets if "name" in dataset}):
            notes.append(f"Test set: {', '.join(names)}.")
        notes += [note for method in self.methods for note in describe_option_differences(method, self.baseline)]
        notes += [*describe_protocol(self.methods), *self._describe_intervals()]
        if names := [metric for metric, better in self.directions.items() if better == "lower"]:
            notes.append(f"Lower is better for {', '.join(names)}.")
        if names := [metric for metric, better in self.directions.items() if better is None]:
            notes.append(f"No best value is marked for {', '.join(names)}: the runs do not record its direction.")
        return notes

    def _format_csv(self) -> str:
        headers = [metric + suffix for metric in self.directions for suffix in _CSV_SUFFIXES]
        headers = [header if header.isidentifier() else to_text_cell(header) for header in headers]
        rows: list[list[Any]] = [
            [to_text_cell(method.name), len(method.runs), max(method.list_parameter_counts(), default=None)]
            for method in self.methods
        ]
        for metric, better in self.directions.items():
            comparisons = self._list_differences(metric), columns.mark_best_methods(self.methods, metric, better)
            for row, method, difference, is_best in zip(rows, self.methods, *comparisons, strict=True):
                summary = columns.compute_mean_and_std(method.list_means(metric))
                row += [*summary, *(difference or Difference()), is_best]
        protocol = " ".join(["Protocol:", *self._list_notes()])
        return format_csv_rows(["row", "seeds", "parameters", *headers, "protocol"], [[*row, protocol] for row in rows])

    def format_text(self, format_name: str) -> str:
        """`format_name` is markdown, latex or csv."""
        if format_name == "csv":
            return self._format_csv()
        table = [*columns.build_label_columns(self.methods), columns.build_parameter_column(self.methods)]
        for metric, better in self.directions.items():
            table.append(columns.build_score_column(self.methods, metric, better))
            if len(self.methods) > 1:
                table.append(columns.build_difference_column(self._list_differences(metric), metric))
        return (format_latex if format_name == "latex" else format_markdown)(table, self._list_notes())
