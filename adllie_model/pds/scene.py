"""Synthesizes a noisy photo, and its clean version at the same exposure, from a well-lit one. Not in the paper."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.precision import float32
from adllie_model.options import Fraction, Range
from adllie_model.pds.jpeg import merge_luma_chroma
from adllie_model.pds.output_stage import OutputParameters, apply_gaussian_blur
from adllie_model.pds.pipeline import Attack, apply_color_matrix, demosaic_adaptively, from_raw, mosaic, to_raw
from adllie_model.pds.random import SEED_COUNT, pack_row, sample_log_uniform, sample_normal, sample_uniform, unpack_rows
from adllie_model.srgb import decode_srgb, encode_srgb

_FIELD_WIDTHS = {
    **dict.fromkeys(("is_synthetic", "seed", "is_relit", "level", "highlight_gain", "star_gain", "star_std"), 1),
    **dict.fromkeys(("inverse_snr", "shot_fraction", "row_noise", "grain", "is_downscaled", "is_calibrated"), 1),
    "shoulder": 1,
    "color_matrix": 9,
    "log_light": 9,
    "log_tint": 3,
    **dict.fromkeys(("is_raw", "column_noise", "black_point"), 1),
    "is_flipped": 2,
    "blotch_gains": 3,
}
_BLOTCH_SIZES = (5, 12, 28)  # pixels
_HIGHLIGHT_THRESHOLD = 0.88  # sRGB values above it may have been clipped light sources
_MAX_CRUSHED_LEVEL = 0.1  # in sRGB; a brighter photo gets the black point of this mean level
_STAR_DENSITY = 3e-4  # per pixel


@dataclass(frozen=True)
class Scene:
    """The `pds.scene` block, for clean photos under `match_exposure`. Ranges are log-uniform."""

    illumination: Fraction = 0.0  # the probability of darker, uneven and tinted light, at times with lamps and stars
    mean_level: Range = (3.5, 170.0)  # of a relit photo, in 8-bit sRGB levels
    noise: Fraction = 1.0  # the probability of sensor noise
    snr: Range = (1.5, 70.0)  # at the mean level of a very dark photo; up to 5 times higher in a bright one
    raw: Fraction = 0.0  # the probability that a noisy photo is a developed raw file, with no output stage
    raw_snr: Range = (0.9, 25.0)  # replaces `snr` there
    chroma_blotches: Fraction = 0.0  # the probability of low-frequency chroma noise
    crushed_shadows: Fraction = 0.0  # the probability of a black point of up to 0.6 of the mean level, unless raw

    def sample_parameters(self, rng: np.random.Generator, is_synthetic: bool, is_calibrated: bool = False) -> Tensor:
        """Return one sample's row for `SceneParameters`. A real pair has `is_synthetic` false, and is not changed.

        With `is_calibrated`, the noise has the input attack's k and sigma, from a camera profile, and `snr` is unused.
        """
        saturation = rng.uniform(0.7, 1.3)
        channel_order = np.roll(np.eye(3), rng.choice(3, p=(0.84, 0.08, 0.08)), 0)
        is_noisy = rng.random() < self.noise
        is_raw = is_noisy and rng.random() < self.raw
        banding = rng.uniform(0, 0.2) * (rng.random() < (0.4 if is_raw else 0.15)) * rng.permutation(2)
        return pack_row(
            _FIELD_WIDTHS,
            is_synthetic=is_synthetic,
            seed=rng.integers(SEED_COUNT),
            is_relit=rng.random() < self.illumination,
            level=sample_log_uniform(rng, self.mean_level) / 255,
            highlight_gain=sample_log_uniform(rng, (1, 100)) * (rng.random() < 0.25),
            star_gain=10 * (rng.random() < 0.08),
            star_std=rng.uniform(0.6, 1.4),
            inverse_snr=is_noisy / sample_log_uniform(rng, self.raw_snr if is_raw else self.snr),
            shot_fraction=rng.uniform(0.05, 0.98),
            row_noise=banding[0],
            column_noise=banding[1],
            grain=rng.uniform(0, 1.3),
            is_downscaled=rng.random() < 0.25,
            is_calibrated=is_calibrated,
            shoulder=0 if is_calibrated else rng.uniform(0.2, 0.9),
            color_matrix=saturation * channel_order + (1 - saturation) / 3,
            log_light=rng.normal(0, rng.uniform(0, 1.2), 9),
            log_tint=rng.uniform(-0.5, 0.5, 3) * (rng.random() < 0.5),
            is_raw=is_raw,
            black_point=rng.uniform(0, 0.6) * (rng.random() < self.crushed_shadows),
            is_flipped=rng.integers(2, size=2),
            blotch_gains=rng.random(3) * sample_log_uniform(rng, (0.02, 0.25)) * (rng.random() < self.chroma_blotches),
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

    def _flip_samples(self, images: Tensor) -> Tensor:
        for axis, is_flipped in enumerate(self.fields["is_flipped"].split(1, 1), 2):
            images = torch.where(is_flipped > 0, images.flip(axis), images)
        return images

    def _sample_blotches(self, height: int, width: int) -> Tensor:
        """Return smooth (B, 3, H, W) chroma noise, relative to the deviation of one pixel's noise."""
        chroma = torch.zeros((), device=self.seed.device)
        for index, size in enumerate(_BLOTCH_SIZES):
            grid = sample_normal(self.seed + (2 + index) * SEED_COUNT, 2, height // size + 2, width // size + 2)
            grid = grid * self.fields["blotch_gains"][:, index : index + 1]
            chroma = chroma + F.interpolate(grid, (height, width), mode="bilinear")
        return merge_luma_chroma(torch.zeros_like(chroma[:, :1]), chroma)

    def sample_noise(self, scene: Tensor, level: Tensor, sensor: Attack, output: OutputParameters) -> Tensor:
        """Return the noise of Eq. 2 in linear sRGB, with the sampled SNR at `level` unless `sensor` is calibrated."""
        fields, shot_fraction = self.fields, self.fields["shot_fraction"]
        std = level * fields["inverse_snr"] / (1 + 4 * level)
        normal = sample_normal(self.seed, *scene.shape[1:])
        is_calibrated = (fields["is_calibrated"] > 0) & (fields["inverse_snr"] > 0)
        shot, read = sensor.noise[:, :, None, None].split(1, 1)

        def compute_std(signal: Tensor) -> Tensor:
            sampled_std = std * (shot_fraction * signal.clamp(0, 1) / level + 1 - shot_fraction).sqrt()
            return torch.where(is_calibrated, (shot * signal.clamp(0, 1) + read.square()).sqrt(), sampled_std)

        # A photo may be rotated or cropped, so the network must not learn where the red samples are.
        flipped = self._flip_samples(scene)
        signal = to_raw(flipped, sensor)
        banding = fields["row_noise"] * normal[:, 1:2, :, :1] + fields["column_noise"] * normal[:, 2:, :1]
        pixel_noise = compute_std(signal) * normal[:, :1]
        raw = pixel_noise + compute_std(torch.zeros_like(level)) * banding
        balanced = mosaic((signal + raw) * sensor.gains[:, :, None, None])
        developed = apply_color_matrix(demosaic_adaptively(balanced), sensor.cam2rgb) - flipped
        # A camera's demosaic keeps the fine grain that a bilinear one blurs.
        full_size = from_raw(raw, sensor) + fields["grain"] * (pixel_noise - F.avg_pool2d(pixel_noise, 3, 1, 1))
        downscaled = apply_color_matrix(compute_std(flipped) * normal, sensor.cam2rgb)  # downscaling whitens the noise
        # A camera's tone curve compresses highlights and their noise, so grain there is usually texture.
        attenuation = (1 - fields["shoulder"] * flipped.clamp(0, 1)) ** 1.5
        processed = output.correlate_noise(
            attenuation * torch.where(fields["is_downscaled"] > 0, downscaled, full_size)
        )
        processed = processed * output.compute_edge_gain(encode_srgb(flipped))
        noise = self._flip_samples(torch.where(fields["is_raw"] > 0, developed, processed))
        return noise + compute_std(torch.minimum(scene.mean(1, keepdim=True), level)) * self._sample_blotches(
            *scene.shape[2:]
        )

    @float32
    def synthesize_pair(
        self, photo: Tensor, sensor: Attack, output: OutputParameters, levels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the input and its target, both sRGB, for (B, 3, H, W) photos with sides of at least 2."""
        scene, level = self.illuminate_photo(photo)
        clean, noisy = encode_srgb(scene), encode_srgb(scene + self.sample_noise(scene, level, sensor, output))
        black_point = self.fields["black_point"] * encode_srgb(level).clamp_max(_MAX_CRUSHED_LEVEL)
        camera_clean, camera_noisy = (
            output.apply_tone_curve(((image - black_point) / (1 - black_point)).clamp_min(0))
            for image in (clean, noisy)
        )
        is_raw = self.fields["is_raw"] > 0
        return torch.where(is_raw, noisy, output.encode_image(camera_noisy, levels)), torch.where(
            is_raw, clean, camera_clean
        )
