"""Plots a robustness sweep. Requires matplotlib, which is the `plots` extra."""

import io
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from adllie.robustness.measurement import UNATTACKED, Condition, Robustness
from adllie.robustness.summary import summarize_noise
from adllie_model.evaluation.score_files import escape_text, list_protocol_flags

_AXIS_LABELS = {
    "shot": "shot gain k",
    "read": r"read deviation $\sigma$",
    "shot_read": r"k = $\sigma$",
    "iso": "ISO of the camera profile",
    "gaussian": "control: Gaussian in sRGB, 8-bit levels",
    "jpeg": "control: JPEG quality",
}
_ESTIMATE_LABELS = {"estimated_shot": "estimated k", "estimated_read": r"estimated $\sigma$"}
# Okabe and Ito's palette, which is safe for colour-blind readers. The two lengths are coprime.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv"
_PANEL_WIDTH, _PANEL_HEIGHT, _CHARACTER_WIDTH = 3.3, 2.4, 0.085  # inches
_MAX_TICK_COUNT = 6

Curves = Mapping[str, Mapping[Condition, float]]  # by network name


def _get_positions(conditions: list[Condition]) -> list[float]:
    """Return the x of `UNATTACKED` and of each strength: on a logarithmic scale, or a linear one for JPEG."""
    if conditions[1].attack == "jpeg":
        return [-conditions[1].strength - 20, *(-condition.strength for condition in conditions[1:])]
    logarithms = [math.log10(condition.strength) for condition in conditions[1:]]
    return [logarithms[0] - max((logarithms[-1] - logarithms[0]) / 3, 0.3), *logarithms]


def _get_style(index: int) -> dict[str, Any]:
    """The markers are hollow, so that equal curves are all visible."""
    return {"color": _COLORS[index % len(_COLORS)], "marker": _MARKERS[index % len(_MARKERS)], "fillstyle": "none"}


def _draw_panel(axes: Axes, conditions: list[Condition], curves: Curves, rows: Mapping[str, list[str]]) -> None:
    """Draw each row's mean and range over seeds. The first segment is dotted, as no attack is not on the scale."""
    positions = _get_positions(conditions)
    for index, names in enumerate(rows.values()):
        if names[0] in curves:
            style, values = _get_style(index), np.array([[curves[name][key] for key in conditions] for name in names])
            axes.fill_between(positions, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)
            axes.plot(positions[:2], values.mean(0)[:2], ":", **style)
            axes.plot(positions[1:], values.mean(0)[1:], **style)
    label_format = "d" if conditions[1].attack == "iso" else ".3g"
    labels = ["none", *(format(condition.strength, label_format) for condition in conditions[1:])]
    ticks, min_distance = {positions[0]: labels[0]}, (positions[-1] - positions[0]) / _MAX_TICK_COUNT
    for position, label in zip(positions, labels, strict=True):
        if position - max(ticks) >= min_distance:
            ticks[position] = label
    axes.set_xticks(list(ticks), list(ticks.values()), fontsize=9)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def _plot_grid(result: Robustness, rows: Mapping[str, Curves], title: str) -> Figure:
    """Plot a row of panels for each quantity of `rows`, with a column for each attack."""
    groups = itertools.groupby(list(result.input_rms)[1:], lambda condition: condition.attack)
    columns = {attack: [UNATTACKED, *conditions] for attack, conditions in groups}
    names = list(result.rows)
    shown_names = [name for name in names if any(result.rows[name][0] in curves for curves in rows.values())]
    entry_width = 0.9 + _CHARACTER_WIDTH * max(map(len, shown_names))  # a name may be a long path
    width = max(_PANEL_WIDTH * max(len(columns), 1.6), entry_width)
    legend_columns = min(len(shown_names), int(width / entry_width))
    height = _PANEL_HEIGHT * len(rows) + 0.7 + 0.25 * len(shown_names) / legend_columns
    figure = Figure((width, height), layout="constrained")
    grid = figure.subplots(len(rows), len(columns), sharex="col", sharey="row", squeeze=False)
    for row_axes, (label, curves) in zip(grid, rows.items(), strict=True):
        row_axes[0].set_ylabel(label)
        for axes, conditions in zip(row_axes, columns.values(), strict=True):
            _draw_panel(axes, conditions, curves, result.rows)
    for axes, attack in zip(grid[-1], columns, strict=True):
        axes.set_xlabel(_AXIS_LABELS[attack])
    handles = [Line2D([], [], **_get_style(names.index(name))) for name in shown_names]
    labels = list(map(escape_text, shown_names))
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name may contain $
    figure.suptitle(f"{title}, {result.describe_sample()}")
    return figure


def plot_scores(result: Robustness) -> Figure:
    """Plot each metric's mean against the strength of each attack."""
    rows = {key: {name: result.get_means(name, key) for name in result.scores} for key in result.first_scores.mean}
    flags = "".join(f" with {flag}" for flag in list_protocol_flags(result.first_scores))
    return _plot_grid(result, rows, f"Mean scores under attack{flags}")


def plot_gates(result: Robustness) -> Figure | None:
    """Plot the mean noise estimate and gate weights against each attack. None if no network has a noise predictor."""
    rows: dict[str, dict[str, dict[Condition, float]]] = {}
    for name, row in result.scores.items():
        for condition, scores in row.items():
            for key, value in summarize_noise(scores).items():
                label = _ESTIMATE_LABELS.get(key) or f"gate {key.split('_')[1]}: Poisson weight"
                rows.setdefault(label, {}).setdefault(name, {})[condition] = value
    if not rows:
        return None
    figure = _plot_grid(result, rows, "Mean noise estimates and gate weights")
    for axes in figure.axes:
        if axes.get_ylabel() in _ESTIMATE_LABELS.values():
            axes.set_yscale("log")
        elif axes.get_ylabel():
            axes.ticklabel_format(axis="y", useOffset=False)
    return figure


def render_figure(figure: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=130)
    return buffer.getvalue()
