"""Measures and plots the variance of PDS, and a noise predictor's estimates. Requires matplotlib."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_arch.loading import load_network
from adllie_model.data.pairing import find_split
from adllie_model.image_io.images import to_tensor
from adllie_model.image_io.pixels import crop_center
from adllie_model.inference.engine import Engine
from adllie_model.pds import PDS, AttackParameters, apply_attack
from adllie_model.pds.pipeline import GAMMA, apply_srgb_noise, expand_gamma, sample_sensor_noise, to_raw
from adllie_model.runtime.progress import track_progress

_RED, _BLUE = "#d55e00", "#0072b2"  # from Okabe and Ito's palette, which is safe for colour-blind readers
_RAMP_HEIGHT, _STEP_WIDTH = 512, 64
_MAX_SIDE = 1024  # noise is local, so a centre crop of a large photo is sufficient


def plot_variances(shot: float, read: float, seed: int, step_count: int = 40) -> Figure:
    """Plot Fig. 4: a grey ramp's variance under PDS and under Table V's sRGB noise, beside the sensor's of Eq. 2."""
    levels = (torch.arange(step_count) + 0.5) / step_count
    ramp = levels.repeat_interleave(_STEP_WIDTH).expand(1, 3, _RAMP_HEIGHT, -1)
    attack = PDS().attack(ramp, shot, read, seed)
    raw = to_raw(expand_gamma(ramp), attack)
    images = (
        raw,
        sample_sensor_noise(raw, attack),
        apply_attack(ramp, attack, noise_only=True),
        apply_srgb_noise(ramp, attack),
    )
    raw, *noisy = (image[0].unflatten(2, (step_count, _STEP_WIDTH)) for image in images)
    sensor, pds, gaussian = (image.var((1, 3)).mean(0).numpy() for image in noisy)
    raw_levels = raw.mean((0, 1, 3)).numpy()
    figure = Figure((10, 4.4), layout="constrained")
    figure.suptitle(rf"Noise variance on a grey ramp, at k = {shot:g} and $\sigma$ = {read:g}")
    (sensor_axes, srgb_axes), ramp_axes = figure.subplots(2, 2, sharex="col", height_ratios=(16, 1))
    sensor_axes.plot(raw_levels, sensor, "o", color=_RED, markersize=4, clip_on=False, label="PDS")
    label = r"k $\cdot$ raw + $\sigma^2$ (Eq. 2)"
    sensor_axes.plot(raw_levels, shot * raw_levels + read**2, color="0.3", linewidth=1, label=label)
    sensor_axes.set(title="On the sensor")
    srgb_axes.plot(levels, pds, "o-", color=_RED, markersize=4, label="PDS")
    label = "Gaussian in sRGB, same mean variance"
    srgb_axes.plot(levels, gaussian, "s--", color=_BLUE, markersize=4, label=label)
    srgb_axes.set(title="In the photo (both ends clip)")
    scales = (("raw", raw_levels[-1], 1 / GAMMA), ("sRGB", 1, 1))
    for axes, ramp, (name, white_level, power) in zip((sensor_axes, srgb_axes), ramp_axes, scales, strict=True):
        axes.set(ylabel=f"variance ({name})", ylim=(0, None))
        axes.ticklabel_format(axis="y", style="sci", scilimits=(0, 0), useMathText=True)
        axes.grid(alpha=0.3)
        axes.legend()
        ramp.imshow(np.linspace(0, 1, 256)[None] ** power, cmap="gray", extent=(0, white_level, 0, 1), aspect="auto")
        ramp.set(xlabel=f"intensity ({name})", yticks=[], xlim=(0, white_level))
    return figure


class NoiseEstimates(NamedTuple):
    """True and predicted physical (k, sigma), each of shape (N, 2)."""

    true: np.ndarray
    predicted: np.ndarray

    def compute_r_squared(self) -> np.ndarray:
        """Return R² of log k and log sigma about predicted = true. Below 0 is worse than predicting the mean."""
        true, predicted = np.log(self.true), np.log(self.predicted)
        return 1 - np.square(predicted - true).mean(0) / true.var(0)


def load_predictor(weights: Path, device: str | None) -> Engine:
    if not (network := load_network(weights)).predicts_noise:
        raise UserError(f"{weights} has no noise predictor: pass the checkpoint of a Plus network")
    return Engine(network, device)


@torch.no_grad()
def measure_estimates(
    estimate_noise: Callable[[np.ndarray], tuple[float, float]], photo_root: Path, attack_count: int, seed: int
) -> dict[str, NoiseEstimates]:
    """Attack clean photos `attack_count` times in total, as in training, in normal light (Eq. 4) and darkened.

    `estimate_noise` maps an (H, W, 3) float image to physical (k, sigma).
    """
    if attack_count < 2:
        raise UserError(f"--attacks must be at least 2, got {attack_count}")
    photos, rng, pds = find_split(None, photo_root, "test"), np.random.default_rng(seed), PDS()
    samples: dict[str, list[Tensor]] = {"normal light": [], "darkened": []}
    for index in track_progress(range(attack_count), "Attacking"):
        photo = photos.high.read_image(photos.pairs[index * len(photos.pairs) // attack_count].high)
        clean = to_tensor(crop_center(photo, _MAX_SIDE, _MAX_SIDE))[None]
        parameters = AttackParameters(pds.sample_parameters(rng)[None])
        cases = (
            (parameters.negative, parameters.make_negative(clean)),
            (parameters.dark, parameters.darken_image(clean)),
        )
        for case_samples, (attack, attacked) in zip(samples.values(), cases, strict=True):
            estimate = estimate_noise(attacked[0].permute(1, 2, 0).numpy())
            case_samples.append(torch.cat([attack.noise, torch.tensor([estimate])]))
    return {name: NoiseEstimates(*torch.stack(rows, 1).numpy()) for name, rows in samples.items()}


def plot_estimates(cases: Mapping[str, NoiseEstimates]) -> Figure:
    figure = Figure((10, 5.2), layout="constrained")
    figure.suptitle("Predicted against true noise; the line is a perfect prediction")
    for column, (axes, title) in enumerate(
        zip(figure.subplots(1, 2), ("shot gain k", r"read deviation $\sigma$"), strict=True)
    ):
        for (name, estimates), colour, marker in zip(cases.items(), (_RED, _BLUE), "o^", strict=True):
            label = f"{name}: R² of the logarithm {estimates.compute_r_squared()[column]:.2f}"
            true, predicted = (values[:, column] for values in estimates)
            axes.scatter(true, predicted, 16, colour, marker=marker, alpha=0.7, linewidths=0, label=label)
        values = np.array(list(cases.values()))[..., column]
        limits = values.min() / 1.5, values.max() * 1.5
        axes.plot(limits, limits, color="0.4", linewidth=1)
        axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits, box_aspect=1)
        axes.set(xlabel=f"true {title}", ylabel=f"predicted {title}")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure
