"""The distributions of attack parameters, and the four attacks of a training sample."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, InstanceOf
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_model.options import Range, validate_value
from adllie_model.pds.cameras import CAMERAS, Camera, CameraProfile, Iso, load_camera_profile, srgb_to_camera
from adllie_model.pds.output_stage import OutputParameters, OutputStage
from adllie_model.pds.pipeline import Attack, apply_sensor_noise, apply_srgb_noise
from adllie_model.pds.random import SEED_COUNT, sample_log_uniform
from adllie_model.pds.scene import Scene, SceneParameters
from adllie_model.pds.validation import check_image_range, check_noise, check_tensor

DRAW_KEYS = ("draws", "output_draws", "scene_draws")  # of a sample or batch: the rows of `AttackParameters`
# The row of "draws": gains, rgb2cam, cam2rgb; (k, sigma, seed) of each attack; a uniform value that gates the input
# attack; dark scale; levels.
_FIELD_WIDTHS = (3, 9, 9, 12, 1, 1, 1)

CameraSource = str | Path | InstanceOf[CameraProfile] | None
IsoSelection = Iso | Annotated[tuple[Iso, ...], Field(min_length=1)] | None


def create_generator(seed: int | None = None) -> np.random.Generator:
    """Without a `seed`, draw one from PyTorch's global generator, which a DataLoader seeds for each worker."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)


class AttackParameters:
    """A batch's attack parameters, unpacked from the (B, 36) rows that `PDS` samples, and methods that apply them."""

    def __init__(
        self, rows: Tensor, physical: bool = True, output_rows: Tensor | None = None, scene_rows: Tensor | None = None
    ) -> None:
        self.physical = physical
        self.output = None if output_rows is None else OutputParameters(output_rows)
        self.scene = None if scene_rows is None else SceneParameters(scene_rows)
        gains, rgb2cam, cam2rgb, attacks, *scalars = rows.split(_FIELD_WIDTHS, 1)
        sensor = gains, rgb2cam.unflatten(1, (3, 3)), cam2rgb.unflatten(1, (3, 3))
        self.negative, self.input, self.perturbation, self.dark = (
            Attack(attack[:, :2], attack[:, 2], *sensor) for attack in attacks.split(3, 1)
        )
        self.uniform_sample, self.dark_scale, self.levels = (scalar[:, :, None, None] for scalar in scalars)

    @classmethod
    def from_batch(cls, batch: Mapping[str, Tensor], physical: bool = True) -> "AttackParameters":
        """Unpack the entries of `DRAW_KEYS` that `batch` has."""
        return cls(batch["draws"], physical, batch.get("output_draws"), batch.get("scene_draws"))

    def _apply_attack(self, image: Tensor, attack: Attack, noise_only: bool = True, tone_curve: bool = False) -> Tensor:
        levels = None if self.output else self.levels
        if self.physical:
            attacked = apply_sensor_noise(image, attack, noise_only, levels)
        else:
            attacked = apply_srgb_noise(image, attack, levels)
        if self.output is None:
            return attacked
        attacked = (image + self.output.correlate_noise(attacked - image)).clamp(0, 1)
        return self.output.encode_image(self.output.apply_tone_curve(attacked) if tone_curve else attacked, self.levels)

    def make_negative(self, reference: Tensor) -> Tensor:
        """I_att of Eq. 3: AMD's negative, and the predictor's example in normal light."""
        return self._apply_attack(reference, self.negative, noise_only=False)

    def attack_input(self, image: Tensor, probability: float) -> Tensor:
        return torch.where(self.uniform_sample < probability, self._apply_attack(image, self.input), image)

    def degrade_pair(self, image: Tensor, reference: Tensor, probability: float) -> tuple[Tensor, Tensor]:
        """Attack each real input with `probability`, and replace each clean photo with a synthetic pair."""
        if probability:
            image = self.attack_input(image, probability)
        if self.scene is None or self.output is None:
            return image, reference
        noisy, target = self.scene.synthesize_pair(reference, self.input, self.output, self.levels)
        return torch.where(self.scene.is_synthetic, noisy, image), torch.where(
            self.scene.is_synthetic, target, reference
        )

    def perturb_image(self, image: Tensor) -> Tensor:
        """I_perturb of Eq. 7."""
        return self._apply_attack(image, self.perturbation)

    def darken_image(self, reference: Tensor) -> Tensor:
        """Return a dark image with known noise parameters."""
        return self._apply_attack(reference * self.dark_scale, self.dark, tone_curve=True)


@dataclass(frozen=True)
class PDS:
    """The `pds` block of a dataset. Gains are uniform between their bounds; all else is log-uniform.

    `camera` is a profile from `adllie calibrate`, or its path. It replaces `cameras`, the gains, and the ranges of k
    and sigma except `perturb_read`: each attack has the noise at one value of `iso`, by default any calibrated one.
    """

    cameras: Annotated[tuple[Camera, ...], Field(min_length=1)] = tuple(CAMERAS)  # names or XYZ-to-camera matrices
    red_gain: Range = (1.9, 2.4)  # the white balance, relative to green
    blue_gain: Range = (1.5, 1.9)  # likewise
    shot: Range = (1e-3, 1e-2)  # k of the attacked reference
    read: Range = (1e-4, 5e-3)  # sigma of the attacked reference
    input_shot: Range = (1e-6, 1e-3)  # k of the input attack
    input_read: Range = (1e-5, 1e-3)  # sigma of the input attack
    perturb_read: Range = (1e-5, 1e-3)  # sigma of Eq. 7's perturbation
    dark_scale: Range = (0.05, 0.5)  # the brightness in dark supervision, and of inputs made from clean photos
    dark_shot: Range = (1e-6, 1e-3)  # k of those images
    dark_read: Range = (1e-5, 1e-3)  # sigma of those images
    physical: bool = True  # false adds Gaussian noise of the same mean variance in sRGB instead
    output: OutputStage = field(default_factory=OutputStage)  # the camera's processing
    scene: Scene = field(default_factory=Scene)  # pairs made from clean photos
    camera: CameraSource = None  # a camera profile, or its path
    iso: IsoSelection = None  # one or a list of the profile's ISO values

    def __post_init__(self) -> None:
        for name in (entry.name for entry in fields(self) if entry.type == Range):
            validate_value(Range, getattr(self, name), name)
        _ = self._matrices, self.noise_by_iso  # a bad camera should fail here, not in a loader's worker

    def replace_camera(self, camera: CameraSource, iso: IsoSelection = None) -> "PDS":
        """Apply a dataset's own `camera` and `iso`, which may be written beside its `pds` block or in it."""
        keys = {key: value for key, value in (("camera", camera), ("iso", iso)) if value is not None}
        if repeated := [key for key in keys if getattr(self, key) is not None]:
            raise UserError(f"{repeated[0]} and pds.{repeated[0]} are both set: remove one")
        return replace(self, **keys) if keys else self  # type: ignore[arg-type]

    @cached_property
    def profile(self) -> CameraProfile | None:
        """The content of `camera`. The file is read only once, so a later edit does not affect a run."""
        if self.camera is None or isinstance(self.camera, CameraProfile):
            return self.camera
        return load_camera_profile(self.camera)

    @cached_property
    def noise_by_iso(self) -> dict[int, tuple[float, float]]:
        """(k, sigma) at each selected ISO. It is empty without `camera`."""
        if self.profile is None:
            if self.iso is not None:
                raise UserError("iso needs a camera profile: set camera to a file from `adllie calibrate`")
            return {}
        selection = validate_value(IsoSelection, self.iso, "iso") or self.profile.iso_values
        iso_values = [selection] if isinstance(selection, int) else sorted(selection)
        return {iso: self.profile.interpolate_noise(iso) for iso in iso_values}

    @cached_property
    def _matrices(self) -> list[list[float]]:
        cameras = [self.profile.xyz_to_camera] if self.profile and self.profile.xyz_to_camera else self.cameras
        return [[*matrix.ravel(), *np.linalg.inv(matrix).ravel()] for matrix in map(srgb_to_camera, cameras)]

    def _sample_sensor(self, rng: np.random.Generator) -> list[float]:
        """Return the white-balance gains and both colour matrices."""
        red_gain = (self.profile and self.profile.red_gain) or self.red_gain
        blue_gain = (self.profile and self.profile.blue_gain) or self.blue_gain
        gains = [rng.uniform(*red_gain), 1.0, rng.uniform(*blue_gain)]
        return gains + self._matrices[rng.integers(len(self._matrices))]

    def sample_parameters(self, rng: np.random.Generator, levels: int = 255) -> Tensor:
        """Return one sample's row for `AttackParameters`. `levels` is the largest value of its file: 255 or 65535."""
        row, calibrated_noise = self._sample_sensor(rng), list(self.noise_by_iso.values())
        for shot, read in (
            (self.shot, self.read),
            (self.input_shot, self.input_read),
            (None, self.perturb_read),
            (self.dark_shot, self.dark_read),
        ):
            if shot and calibrated_noise:  # scaling a uniform value keeps the seeds independent of `iso`
                row += calibrated_noise[int(rng.random() * len(calibrated_noise))]
            else:
                row += [sample_log_uniform(rng, shot) if shot else 0.0, sample_log_uniform(rng, read)]
            row.append(int(rng.integers(SEED_COUNT)))
        row += [rng.random(dtype=np.float32), sample_log_uniform(rng, self.dark_scale), levels]
        return torch.from_numpy(np.array(row, dtype=np.float32))

    def sample_draws(
        self, rng: np.random.Generator, levels: int = 255, is_synthetic: bool | None = None
    ) -> dict[str, Tensor]:
        """Return one sample's rows, by `DRAW_KEYS`. `is_synthetic` is None in a data set without clean photos."""
        draws = {"draws": self.sample_parameters(rng, levels)}
        if self.output != OutputStage() or is_synthetic is not None:
            draws["output_draws"] = self.output.sample_parameters(rng)
        if is_synthetic is not None:
            draws["scene_draws"] = self.scene.sample_parameters(rng, is_synthetic, self.profile is not None)
        return draws

    def attack(
        self,
        images: Tensor,
        shot: float | Tensor | None = None,
        read: float | Tensor | None = None,
        seed: int | None = None,
    ) -> Attack:
        """Sample an attack for each image of a batch, or for one (3, H, W) image, on its device.

        `shot` and `read` replace the sampled values. Without a `seed`, one is drawn from PyTorch's global generator.
        """
        check_tensor(images)
        if images.ndim >= 3 and not images.is_cpu and not images.is_meta:  # `apply_attack` checks only on the CPU
            check_image_range(images)
        rng = create_generator(seed)
        rows = [self.sample_parameters(rng) for _ in range(1 if images.ndim == 3 else len(images))]
        attack = AttackParameters(torch.stack(rows).to(images.device)).negative
        pairs = zip(attack.noise.unbind(1), (shot, read), strict=True)
        noise = [sampled if fixed is None else fixed * torch.ones_like(sampled) for sampled, fixed in pairs]
        attack = attack._replace(noise=torch.stack(noise, 1))
        if not images.is_meta:
            check_noise(attack.noise)
        return attack
