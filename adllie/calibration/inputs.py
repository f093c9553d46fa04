"""Finds the files of one camera, and orders them so that the frames of a burst are adjacent."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags

from adllie_arch.errors import UserError, format_truncated_list, require_extra, suggest_alternative
from adllie_model.image_io.discovery import list_files
from adllie_model.image_io.metadata import EXIF_PREFIX
from adllie_model.image_io.photo import SUFFIXES, is_raw_path, read_photo
from adllie_model.image_io.raw.tags import RawTags, parse_raw_tags, read_raw_tags
from adllie_model.pds.cameras import MAX_ISO, NoiseSource
from adllie_model.runtime.progress import track_progress

PLOT_SUFFIX = ".noise.png"
_ISO_IN_PATH = re.compile(r"(?<![a-z])iso[ _-]?0*([1-9]\d{0,6})(?!\d)", re.IGNORECASE)
_MAX_NAME_LENGTH = 100
_UNKNOWN_CAMERA = "unknown"
_MAX_PHONE_FOCAL_LENGTH = 10  # in mm; longer lenses of one camera may be a zoom on one sensor
_Tag = ExifTags.Base

NoticeCallback = Callable[[str], object]


@dataclass(frozen=True)
class CalibrationSettings:
    """The options of `adllie calibrate`."""

    source: NoiseSource | None = None
    model: str | None = None
    iso: int | None = None  # of the files without an ISO tag
    linear_range: tuple[int, int] | None = None  # the black and white levels of images that are not developed

    def __post_init__(self) -> None:
        if self.iso and self.iso > MAX_ISO:
            raise UserError(f"--iso must be at most {MAX_ISO}, got {self.iso}")
        if self.linear_range and self.source in ("tag", "developed"):
            raise UserError(f"--source {self.source} does not apply to --linear images: omit one of the options")


class InputFile(NamedTuple):
    path: Path
    camera_name: str | None
    iso: int
    exposure_time: float | None
    tagged_noise: tuple[float, float] | None  # (k, sigma) from a DNG's NoiseProfile
    sensor: str  # tells apart the sensors of a phone, which share `camera_name`

    @property
    def burst_key(self) -> tuple[int, Path, float]:
        """The frames of a burst have the same key."""
        return self.iso, self.path.parent, self.exposure_time or 0


def list_input_paths(inputs: Sequence[Path]) -> list[Path]:
    """Return each named file, and the images and raw files under each directory."""
    paths = []
    for path in inputs:
        if path.is_dir():
            children = (path / name for name in list_files(path) if not name.endswith(PLOT_SUFFIX))
            paths += [child for child in children if is_raw_path(child) or child.suffix.lower() in SUFFIXES]
        elif path.is_file():
            paths.append(path)
        else:
            raise UserError(f"there is no file or directory {path}: correct the path")
    if not paths:
        raise UserError(f"there is no raw file or image in {format_truncated_list(inputs)}: check the path")
    return list({os.path.abspath(path): path for path in paths}.values())


def _select_file_type(paths: list[Path], settings: CalibrationSettings, notify: NoticeCallback) -> list[Path]:
    """One profile never mixes sensor values with developed images, whose k and sigma include the processing."""
    if settings.linear_range:
        return paths
    raw_paths, developed_paths = list(filter(is_raw_path, paths)), [path for path in paths if not is_raw_path(path)]
    if settings.source == "developed" or not (settings.source or raw_paths):
        if not developed_paths:
            raise UserError("--source developed needs JPEG, PNG or TIFF files, and every input is raw: omit it")
        return developed_paths
    if not raw_paths:
        raise UserError(f"--source {settings.source} needs raw files, and every input is developed: omit it")
    if developed_paths:
        notify(f"ignored {format_truncated_list(developed_paths)}: developed images are not combined with raw files")
    return raw_paths


def _get_camera_name(tags: RawTags) -> str | None:
    make, model = tags.make or "", tags.model or ""
    has_make = model.casefold().startswith(make.partition(" ")[0].casefold())  # NIKON CORPORATION's NIKON D4
    return " ".join((model if has_make else f"{make} {model}").split())[:_MAX_NAME_LENGTH] or None


def _describe_sensor(tags: RawTags, path: Path) -> str:
    """Return a DNG's size, and a short focal length. A camera with its own raw format has one sensor."""
    is_dng, parts = tags.is_dng, []
    if is_dng:
        parts.append(f"{tags.main.get(_Tag.ImageWidth)} x {tags.main.get(_Tag.ImageLength)}")
    if is_dng or not is_raw_path(path):
        lengths = tags.get_numbers(_Tag.FocalLength)
        parts += [f"{length:.2g} mm" for length in lengths if 0 < length < _MAX_PHONE_FOCAL_LENGTH]
    return ", ".join(parts) or "long lens"


def convert_noise_profile(pairs: np.ndarray) -> tuple[float, float] | None:
    """Return (k, sigma) for the (S, O) of each colour, where O is a variance, or None if they are invalid.

    Green has twice the weight, as it has in a measurement of the mosaic.
    """
    shot, variance = np.average(pairs, 0, weights=(1, 2, 1) if len(pairs) == 3 else None)
    return (float(shot), float(max(variance, 0) ** 0.5)) if 0 < shot < 0.9 and abs(variance) < 0.9 else None


def _read_input_file(path: Path, default_iso: int | None, notify: NoticeCallback) -> InputFile:
    if is_raw_path(path):
        tags = read_raw_tags(path)
    else:
        tags = parse_raw_tags((read_photo(path).exif or b"").removeprefix(EXIF_PREFIX))
    iso = tags.iso or default_iso or next(map(int, reversed(_ISO_IN_PATH.findall(path.as_posix()))), None)
    if not iso or iso > MAX_ISO:
        raise UserError(f"{path} has no ISO tag: pass --iso, or put it in a directory such as iso800")
    pairs = tags.noise_profile if is_raw_path(path) else None
    tagged_noise = None if pairs is None else convert_noise_profile(pairs)
    if pairs is not None and tagged_noise is None:
        notify(f"ignored the NoiseProfile tag of {path}: its values are out of range")
    return InputFile(path, _get_camera_name(tags), iso, tags.exposure_time, tagged_noise, _describe_sensor(tags, path))


def _select_camera(files: list[InputFile], model: str | None, notify: NoticeCallback) -> list[InputFile]:
    sensor_counts = Counter(name for name, _ in {(file.camera_name, file.sensor) for file in files} if name)
    files = [
        file._replace(camera_name=f"{file.camera_name}, {file.sensor}")
        if sensor_counts[file.camera_name or ""] > 1
        else file
        for file in files
    ]
    counts = Counter(file.camera_name or _UNKNOWN_CAMERA for file in files)
    names = list(counts)
    if model:
        partial_matches = [name for name in names if model.casefold() in name.casefold()]
        if not (matches := [name for name in names if model.casefold() == name.casefold()] or partial_matches):
            raise UserError(f"no file is from the camera '{model}': {suggest_alternative(model, names)}")
        names = matches
    elif len(names) == 2 and _UNKNOWN_CAMERA in names:  # such as a damaged file, which should not stop the command
        names.remove(_UNKNOWN_CAMERA)
        for path in (file.path for file in files if not file.camera_name):
            notify(f"left out: {path} has no camera tag, unlike the other files: check it, or calibrate it separately")
    if len(names) > 1:
        cameras = format_truncated_list((f"'{name}' (files: {counts[name]})" for name in names), 10)
        raise UserError(f"a profile is for one sensor, and the files are from {cameras}: select one with --model")
    return [file for file in files if (file.camera_name or _UNKNOWN_CAMERA) in names]


def read_input_files(paths: list[Path], settings: CalibrationSettings, notify: NoticeCallback) -> list[InputFile]:
    """Return one camera's files, ordered by `burst_key`. An unusable file is reported to `notify`."""
    paths, files, errors = _select_file_type(paths, settings, notify), [], []
    if any(map(is_raw_path, paths)):
        require_extra("rawpy", "a raw file")
    for path in track_progress(paths, "Reading tags"):
        try:
            files.append(_read_input_file(path, settings.iso, notify))
        except UserError as error:
            errors.append(str(error))
    if not files:
        raise UserError(errors[0])
    files = _select_camera(files, settings.model, notify)
    for message in errors:
        notify(f"left out: {message}")
    return sorted(files, key=lambda file: (file.burst_key, len(file.path.name), file.path.name))
