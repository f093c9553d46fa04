"""Synthesizes a noisy photo, and its clean version at the same exposure, from a well-lit one. Not in the paper."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.precision import float32
from adllie_model.options import Fraction, Range
from adllie_model.pds.output_stage import OutputParameters, apply_gaussian_blur
from adllie_model.pds.pipeline import Attack, apply_color_matrix, from_raw, to_raw
from adllie_model.pds.random import SEED_COUNT, pack_row, sample_log_uniform, sample_normal, sample_uniform, unpack_rows
from adllie_model.srgb import decode_srgb, encode_srgb

_FIELD_WIDTHS = {
    **dict.fromkeys(("is_synthetic", "seed", "is_relit", "level", "highlight_gain", "star_gain", "star_std"), 1),
    **dict.fromkeys(("inverse_snr", "shot_fraction", "row_noise", "grain", "is_downscaled", "is_calibrated"), 1),
    "shoulder": 1,
    "color_matrix": 9,
    "log_light": 9,
    "log_tint": 3,
}
_HIGHLIGHT_THRESHOLD = 0.88  # sRGB values above it may have been clipped light sources
_STAR_DENSITY = 3e-4  # per pixel


@dataclass(frozen=True)
class Scene:
    """The `pds.scene` block, for clean photos under `match_exposure`. Ranges are log-uniform."""

    illumination: Fraction = 0.0  # the probability of darker, uneven and tinted light, at times with lamps and stars
    mean_level: Range = (3.5, 170.0)  # of a relit photo, in 8-bit sRGB levels
    noise: Fraction = 1.0  # the probability of sensor noise
    snr: Range = (1.5, 70.0)  # at the mean level of a very dark photo; up to 5 times higher in a bright one

    def sample_parameters(self, rng: np.random.Generator, is_synthetic: bool, is_calibrated: bool = False) -> Tensor:
        """Return one sample's row for `SceneParameters`. A real pair has `is_synthetic` false, and is not changed.

        With `is_calibrated`, the noise has the input attack's k and sigma, from a camera profile, and `snr` is unused.
        """
        saturation = rng.uniform(0.7, 1.3)
        channel_order = np.roll(np.eye(3), rng.choice(3, p=(0.84, 0.08, 0.08)), 0)
        return pack_row(
            _FIELD_WIDTHS,
            is_synthetic=is_synthetic,
            seed=rng.integers(SEED_COUNT),
            is_relit=rng.random() < self.illumination,
            level=sample_log_uniform(rng, self.mean_level) / 255,
            highlight_gain=sample_log_uniform(rng, (1, 100)) * (rng.random() < 0.25),
            star_gain=10 * (rng.random() < 0.08),
            star_std=rng.uniform(0.6, 1.4),
            inverse_snr=(rng.random() < self.noise) / sample_log_uniform(rng, self.snr),
            shot_fraction=rng.uniform(0.05, 0.98),
            row_noise=rng.uniform(0, 0.15) * (rng.random() < 0.15),
            grain=rng.uniform(0, 1.3),
            is_downscaled=rng.random() < 0.25,
            is_calibrated=is_calibrated,
            shoulder=0 if is_calibrated else rng.uniform(0.2, 0.9),
            color_matrix=saturation * channel_order + (1 - saturation) / 3,
            log_light=rng.normal(0, rng.uniform(0, 1.2), 9),
            log_tint=rng.uniform(-0.5, 0.5, 3) * (rng.random() < 0.5),
        )


def _compute_mean_level(linear: Tensor) -> Tensor:
    return linear.mean((1, 2, 3), keepdim=True) + 1e-4


class SceneParameters:
    """A batch's rows from `Scene`, and the steps that apply them. No step reads a value on the host."""

    def __init__(self, rows: Tensor) -> None:
        self.fields = unpack_rows(_FIELD_WIDTHS, rows)
        self.is_synthetic = self.fields["is_synthetic"] > 0
        self.seed = self.fields["seed"].flatten().long()  # adding multiples of SEED_COUNT gives independent fields

    def _sample_stars(self, height: int, width: int) -> Tensor:
        """Return point lights, relative to the mean level, which a denoiser must not take for noise."""
        rank = sample_uniform(self.seed + SEED_COUNT, 1, height, width) / _STAR_DENSITY
        points = (rank < 1) * (4 * rank.clamp_max(1)).exp() * self.fields["star_gain"]
        return apply_gaussian_blur(points, self.fields["star_std"], 3)

    def illuminate_photo(self, photo: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scene in linear light, and its (B, 1, 1, 1) mean level without the light sources."""
        fields, size = self.fields, photo.shape[2:]
        recolored = apply_color_matrix(photo, fields["color_matrix"].reshape(-1, 3, 3)).clamp(0, 1)
        log_light = F.interpolate(fields["log_light"].reshape(-1, 1, 3, 3), size, mode="bilinear")
        lit = decode_srgb(recolored) * (log_light + fields["log_tint"]).exp()
        mean = _compute_mean_level(lit)
        level = torch.minimum(decode_srgb(fields["level"]), 1.5 * mean)
        highlights = ((photo.amax(1, keepdim=True) - _HIGHLIGHT_THRESHOLD) / (1 - _HIGHLIGHT_THRESHOLD)).clamp(0, 1)
        relit = (
            lit * ((1 + highlights.square() * fields["highlight_gain"]) / mean) + self._sample_stars(*size)
        ) * level
        original, is_relit = decode_srgb(photo), fields["is_relit"] > 0
        return torch.where(is_relit, relit, original), torch.where(is_relit, level, _compute_mean_level(original))

    def sample_noise(self, scene: Tensor, level: Tensor, sensor: Attack) -> Tensor:
        """Return the noise of Eq. 2 in linear sRGB, with the sampled SNR at `level` unless `sensor` is calibrated."""
        fields, shot_fraction = self.fields, self.fields["shot_fraction"]
        std = level * fields["inverse_snr"] / (1 + 4 * level)
        normal = sample_normal(self.seed, *scene.shape[1:])
        is_calibrated = (fields["is_calibrated"] > 0) & (fields["inverse_snr"] > 0)
        shot, read = sensor.noise[:, :, None, None].split(1, 1)

        def compute_std(signal: Tensor) -> Tensor:
            sampled_std = std * (shot_fraction * signal.clamp(0, 1) / level + 1 - shot_fraction).sqrt()
            return torch.where(is_calibrated, (shot * signal.clamp(0, 1) + read.square()).sqrt(), sampled_std)

        raw = compute_std(to_raw(scene, sensor)) * normal[:, :1]
        row_noise = torch.where(is_calibrated, read, std) * fields["row_noise"] * normal[:, 1:2, :, :1]
        grain = raw - F.avg_pool2d(raw, 3, 1, 1)  # a good demosaic keeps the fine grain that a bilinear one blurs
        full_size = from_raw(raw + row_noise, sensor) + fields["grain"] * grain
        downscaled = apply_color_matrix(compute_std(scene) * normal, sensor.cam2rgb)  # downscaling whitens the noise
        # A camera's tone curve compresses highlights and their noise, so grain there is usually texture.
        attenuation = (1 - fields["shoulder"] * scene.clamp(0, 1)) ** 1.5
        return attenuation * torch.where(fields["is_downscaled"] > 0, downscaled, full_size)

    @float32
    def synthesize_pair(
        self, photo: Tensor, sensor: Attack, output: OutputParameters, levels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the input and its target, both sRGB, for (B, 3, H, W) photos with sides of at least 2."""
        scene, level = self.illuminate_photo(photo)
        noise = output.correlate_noise(self.sample_noise(scene, level, sensor))
        clean = encode_srgb(scene)
        noisy = encode_srgb(scene + noise * output.compute_edge_gain(clean))
        return output.encode_image(output.apply_tone_curve(noisy), levels), output.apply_tone_curve(clean)
