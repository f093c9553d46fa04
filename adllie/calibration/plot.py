"""Plots variance against level, with the fit. Requires matplotlib, which is the `plots` extra."""

import textwrap

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from adllie.calibration.calibration import Calibration, IsoResult

_MAX_ISO_COUNT, _MAX_POINT_COUNT = 12, 2000  # more are subsampled evenly
_LINEAR_RANGE = 1e-4  # the level axis is logarithmic above it, and linear down to black


def _format_label(result: IsoResult) -> str:
    fit, relation = result.fit, "~" if result.fit.read_limit else "="
    return rf"ISO {result.iso}, {result.source}: k = {fit.shot:.2e}, $\sigma$ {relation} {fit.read:.2e}"


def plot_calibration(calibration: Calibration, camera_name: str) -> Figure:
    """A tag's line is dashed, as it is not fitted to the points."""
    count = len(calibration.results)
    indices = np.linspace(0, count - 1, min(count, _MAX_ISO_COUNT), dtype=int)
    figure = Figure((10, 5.5), layout="constrained")
    axes = figure.subplots()
    levels = np.append(np.linspace(0, _LINEAR_RANGE, 20), np.geomspace(_LINEAR_RANGE, 1, 200))
    for index, color in zip(indices, colormaps["viridis"](np.linspace(0, 0.85, len(indices))), strict=True):
        result = calibration.results[index]
        step = len(result.points.levels) // _MAX_POINT_COUNT + 1
        axes.plot(
            result.points.levels[::step].clip(0), result.points.variances[::step], "o", color=color, ms=3.5, mew=0
        )
        line_style = "--" if result.source == "tag" else "-"
        axes.plot(levels, result.fit.compute_variances(levels), line_style, color=color, label=_format_label(result))
    axes.set_xscale("symlog", linthresh=_LINEAR_RANGE, linscale=0.5)
    axes.set(yscale="log", xlim=(0, 1), xlabel="level, from 0 (black) to 1 (white)", ylabel="variance")
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    subset = f", at {len(indices)} of {count} ISO values" if len(indices) < count else ""
    axes.set_title(textwrap.fill(f"Noise of {camera_name}{subset}"), parse_math=False)  # a name may contain $
    figure.legend(loc="outside right upper", frameon=False, fontsize=9, reverse=True)
    return figure
