"""Color matrices of real cameras, and the profile that `adllie calibrate` writes, described in docs/formats.md."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import yaml
from pydantic import Field

from adllie_arch.errors import UserError, suggest_alternative
from adllie_model.options import Count, Range, build_from_options, parse_block, validate_value
from adllie_model.srgb import SRGB_TO_XYZ
from adllie_model.yaml_loading import load_yaml_file

# XYZ to camera RGB, row by row, from dcraw's table. The scale does not matter.
CAMERAS = {
    "Canon EOS 5D": (6347, -479, -972, -8297, 15954, 2480, -1968, 2131, 7649),
    "Nikon D700": (8139, -2171, -663, -8747, 16541, 2295, -1925, 2008, 8093),
    "Sony A7": (5271, -712, -347, -6153, 13653, 2763, -1601, 2366, 7242),
}

Camera = str | Sequence[float] | Sequence[Sequence[float]]
FORMAT_VERSION = 1
PROFILE_SUFFIXES = (".yml", ".yaml")
_HEADER = """\
# A camera profile from `adllie calibrate`. At a sensor level x, from 0 (black) to 1 (white), the noise has the variance
# shot * x + read^2.
"""
MAX_ISO = 10**8
MAX_GAIN = 100

Iso = Annotated[int, Field(ge=1, le=MAX_ISO)]
NoiseSource = Literal["burst", "tag", "single", "developed"]  # from the most reliable
_UnitValue = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False)]  # a larger value is in digital numbers


def srgb_to_camera(camera: Camera) -> np.ndarray:
    """Return the 3 x 3 matrix from linear sRGB to a camera, given by name or by its XYZ-to-camera matrix."""
    if isinstance(camera, str):
        matrix_by_name = {name.casefold(): matrix for name, matrix in CAMERAS.items()}
        if camera.casefold() not in matrix_by_name:
            raise UserError(
                f"there is no camera '{camera}': give its nine numbers, or {suggest_alternative(camera, CAMERAS)}"
            )
        camera = matrix_by_name[camera.casefold()]
    numbers = np.array([number for row in camera for number in np.ravel(row)])
    if numbers.size != 9 or not np.isfinite(numbers).all():
        raise UserError(f"the camera {camera} is not nine numbers: give its XYZ-to-camera matrix row by row")
    matrix = numbers.reshape(3, 3) @ SRGB_TO_XYZ
    row_sums = matrix.sum(1, keepdims=True)
    if (row_sums <= 0).any() or np.linalg.cond(matrix / row_sums) > 1e3:
        raise UserError(
            f"the camera {camera} is singular or maps white to a non-positive value: check its XYZ-to-camera matrix"
        )
    return matrix / row_sums  # maps white to white


@dataclass(frozen=True)
class IsoNoise:
    """Eq. 2's k and sigma at one ISO. The other fields only record how they were measured."""

    iso: Iso
    shot: _UnitValue
    read: _UnitValue
    source: NoiseSource | None = None
    file_count: Count | None = None
    note: str | None = None


@dataclass(frozen=True)
class CameraProfile:
    """One camera's noise by ISO. PDS keeps its own colour matrices or white-balance ranges where these are None."""

    noise: tuple[IsoNoise, ...]
    name: str | None = None
    xyz_to_camera: tuple[float, ...] | tuple[tuple[float, ...], ...] | None = None
    red_gain: Range | None = None
    blue_gain: Range | None = None

    def __post_init__(self) -> None:
        if not self.noise:
            raise UserError("noise is empty: add an entry with iso, shot and read")
        if repeated := [iso for iso, following in itertools.pairwise(self.iso_values) if iso == following]:
            raise UserError(f"noise has ISO {repeated[0]} twice: remove one entry")
        if self.xyz_to_camera is not None:
            srgb_to_camera(self.xyz_to_camera)  # validates it
        for name, bounds in (("red_gain", self.red_gain), ("blue_gain", self.blue_gain)):
            if bounds and not 1 / MAX_GAIN <= bounds[0] <= bounds[1] <= MAX_GAIN:
                raise UserError(f"{name} cannot be {list(bounds)}: write gains relative to green, such as [1.9, 2.4]")

    @property
    def iso_values(self) -> list[int]:
        return sorted(entry.iso for entry in self.noise)

    def interpolate_noise(self, iso: int) -> tuple[float, float]:
        """Return (k, sigma). Between two calibrated values of `iso`, each is a power of it."""
        entries = sorted(self.noise, key=lambda entry: entry.iso)
        if not entries[0].iso <= iso <= entries[-1].iso:
            calibrated = " to ".join(dict.fromkeys(str(entry.iso) for entry in (entries[0], entries[-1])))
            raise UserError(f"ISO {iso} is outside the profile, which has ISO {calibrated}: change it, or calibrate it")
        index = next(index for index, entry in enumerate(entries) if entry.iso >= iso)
        lower, upper = entries[index - 1], entries[index]
        if upper.iso == iso:
            return upper.shot, upper.read
        weight = math.log(iso / lower.iso) / math.log(upper.iso / lower.iso)
        return lower.shot ** (1 - weight) * upper.shot**weight, lower.read ** (1 - weight) * upper.read**weight


def is_profile_path(text: str) -> bool:
    """Return True if a value of --camera names a file, and not a built-in camera or a matrix."""
    return text.lower().endswith(PROFILE_SUFFIXES) or os.path.isfile(os.path.expanduser(text))


def _parse_profile(document: Any) -> CameraProfile:
    if not isinstance(document, Mapping) or "format" not in document:
        raise UserError("it is not a camera profile, as it has no key `format`: write one with `adllie calibrate`")
    keys = parse_block(document, "camera")
    if (version := validate_value(Count, keys.pop("format"), "format")) > FORMAT_VERSION:
        raise UserError(f"it has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade adllie")
    entries = keys.pop("noise", None)
    if not isinstance(entries, Sequence) or isinstance(entries, str):
        raise UserError("noise must be a list: write each entry as `- {iso: 800, shot: 2e-4, read: 3e-4}`")
    noise = tuple(build_from_options(IsoNoise, entry, f"noise[{index}]") for index, entry in enumerate(entries))
    return build_from_options(CameraProfile, keys, "camera", noise=noise)


def load_camera_profile(path: str | os.PathLike[str]) -> CameraProfile:
    """Read and validate a profile. A UserError names the file and the key."""
    path = Path(os.path.expanduser(path))
    try:
        document = load_yaml_file(path)
    except OSError as error:
        remedy = "correct the path, or write one with `adllie calibrate`"
        raise UserError(f"cannot read the camera profile {path} ({error.strerror}): {remedy}") from None
    try:
        return _parse_profile(document)
    except UserError as error:
        raise UserError(f"{path}: {str(error).removeprefix('camera.').removeprefix('camera: ')}") from None


def _omit_none(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def format_camera_profile(profile: CameraProfile) -> str:
    """Return the content of a file that `load_camera_profile` reads as `profile`."""
    keys = _omit_none(asdict(profile))
    noise = [_omit_none(entry) for entry in keys.pop("noise")]
    keys |= {key: np.asarray(value).tolist() for key, value in keys.items() if isinstance(value, tuple)}
    document = {"format": FORMAT_VERSION, **keys, "noise": noise}
    return _HEADER + yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=math.inf)
