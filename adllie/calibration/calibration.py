"""Builds a camera profile from files. Each is decoded once, and at most three frames are in memory."""

import hashlib
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from adllie.calibration.fit import NoiseFit, fit_noise
from adllie.calibration.frames import Frame, build_developed_frame, build_linear_frame, build_raw_frame
from adllie.calibration.inputs import CalibrationSettings, InputFile, NoticeCallback
from adllie.calibration.noise_points import NoisePoints, concatenate_points, measure_frame_pair, measure_single_frame
from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.image_io.color import to_srgb
from adllie_model.image_io.photo import is_raw_path, read_photo
from adllie_model.image_io.raw.sensor import SensorImage, read_sensor_image
from adllie_model.pds.cameras import MAX_GAIN, CameraProfile, IsoNoise, NoiseSource, srgb_to_camera
from adllie_model.runtime.progress import track_progress
from adllie_model.srgb import SRGB_TO_XYZ

_COMPARED_FRAME_COUNT = 2  # so that one disturbed frame does not separate its neighbours
_MAX_CLIPPED_FRACTION = 0.2
_GAIN_PERCENTILES = (5, 95)
_SUFFICIENT_READ_ERROR = 0.04


@dataclass
class Evidence:
    """What one source gives at one ISO."""

    files: list[InputFile] = field(default_factory=list)
    points: list[NoisePoints] = field(default_factory=list)
    pixel_points: list[NoisePoints] = field(default_factory=list)


@dataclass
class _PendingFrame:
    """A frame that a later one may still be paired with."""

    file: InputFile
    frame: Frame
    is_paired: bool = False
    moved_from: Path | None = None  # a frame of the same scene that it is not aligned with


class NoiseMeasurement:
    """Call `add_file` in the order of `read_input_files`, then `finish`. Files left out are reported to `notify`."""

    def __init__(self, settings: CalibrationSettings, notify: NoticeCallback) -> None:
        self.settings, self.notify = settings, notify
        self.evidence: dict[int, dict[NoiseSource, Evidence]] = defaultdict(lambda: defaultdict(Evidence))
        self.colors: list[tuple[np.ndarray | None, np.ndarray | None]] = []  # white balance, and camera to linear sRGB
        self._paths_by_content: dict[tuple[object, ...], Path] = {}
        self._pending: deque[_PendingFrame] = deque()

    def add_file(self, file: InputFile) -> None:
        if self._pending and self._pending[-1].file.burst_key != file.burst_key:
            self.finish()
        if (frame := self._read_frame(file)) is None:
            return
        key = file.iso, file.tagged_noise, hashlib.sha256(frame.blocks.data).digest()
        if (original := self._paths_by_content.setdefault(key, file.path)) != file.path:
            self.notify(f"left out: {file.path} has the same pixels as {original}")
        elif frame.clipped_fraction > _MAX_CLIPPED_FRACTION:
            self._reject_pixels(file, f"is clipped in {frame.clipped_fraction:.0%} of its area: change the exposure")
        else:
            self._pair_frame(_PendingFrame(file, frame))

    def finish(self) -> None:
        while self._pending:
            self._finish_frame(self._pending.popleft())

    def _read_frame(self, file: InputFile) -> Frame | None:
        try:
            image = read_sensor_image(file.path) if is_raw_path(file.path) else read_photo(file.path)
        except UserError as error:
            # LibRaw decodes no JPEG XL, which recent phones write, but their tags are readable.
            exception = ", except for its NoiseProfile tag" if self._record_tag(file) else ""
            self.notify(f"left out{exception}: {error}")
            return None
        try:
            if isinstance(image, SensorImage):
                self.colors.append((image.white_balance, image.camera_to_srgb))
                if self.settings.source == "tag" and not file.tagged_noise:
                    raise UserError("has no NoiseProfile tag: omit --source")
                return build_raw_frame(image)
            if self.settings.linear_range:
                return build_linear_frame(image, *self.settings.linear_range)
            return build_developed_frame(to_srgb(image))
        except UserError as error:
            self._reject_pixels(file, str(error))
            return None

    def _record_tag(self, file: InputFile) -> bool:
        """Return False if `file` has no tag that may be used."""
        if is_usable := file.tagged_noise is not None and self.settings.source in (None, "tag"):
            self.evidence[file.iso]["tag"].files.append(file)
        return is_usable

    def _reject_pixels(self, file: InputFile, cause: str) -> None:
        if not self._record_tag(file):
            self.notify(f"left out: {file.path} {cause}")
        elif self.settings.source is None:
            self.notify(f"left out, except for its NoiseProfile tag: {file.path} {cause}")

    def _pair_frame(self, current: _PendingFrame) -> None:
        for previous in reversed(self._pending) if self.settings.source not in ("tag", "single") else ():
            points, pixel_points, has_moved = measure_frame_pair(previous.frame, current.frame)
            if points is not None:
                evidence = self.evidence[current.file.iso]["developed" if current.frame.is_developed else "burst"]
                evidence.points.append(points)
                evidence.pixel_points += [pixel_points] if pixel_points else []
                evidence.files += [pending.file for pending in (previous, current) if not pending.is_paired]
                previous.is_paired = current.is_paired = True
                break
            if has_moved:
                previous.moved_from = previous.moved_from or current.file.path
                current.moved_from = current.moved_from or previous.file.path
        self._pending.append(current)
        if len(self._pending) > _COMPARED_FRAME_COUNT:
            self._finish_frame(self._pending.popleft())

    def _finish_frame(self, pending: _PendingFrame) -> None:
        file, frame = pending.file, pending.frame
        if pending.is_paired:
            self._record_tag(file)
        elif pending.moved_from:
            remedy = "use a tripod" if frame.is_developed else "use a tripod, or pass --source single"
            self._reject_pixels(file, f"moved relative to {pending.moved_from.name}: {remedy}")
        elif frame.is_developed or self.settings.source == "burst":
            self._reject_pixels(file, "is not part of a burst: add a frame of the same scene, ISO and exposure time")
        elif len((points := measure_single_frame(frame)).levels):
            self._record_tag(file)
            evidence = self.evidence[file.iso]["single"]
            evidence.files.append(file)
            evidence.points.append(points)
        else:
            self._reject_pixels(file, "has no unclipped region with noise and no texture: use a burst")


class IsoResult(NamedTuple):
    iso: int
    source: NoiseSource
    fit: NoiseFit
    files: list[InputFile]
    points: NoisePoints  # for a tag: those of the single frames, as a check


class Calibration(NamedTuple):
    profile: CameraProfile
    results: list[IsoResult]


def _round_significant(value: float) -> float:
    return float(f"{value:.4g}")


def _fit_points(evidence: Evidence) -> tuple[NoiseFit, NoisePoints]:
    """Prefer the points of blocks, unless those of pixels determine the fit better."""
    fits, errors = [], []
    for points in map(concatenate_points, (evidence.points, evidence.pixel_points)):
        try:
            fit = fit_noise(points)
        except UserError as error:
            errors.append(error)
            continue
        if fit.read_error is not None and fit.read_error < _SUFFICIENT_READ_ERROR:
            return fit, points
        fits.append((fit, points))
    if not fits:
        raise errors[0]
    return min(fits, key=lambda pair: (pair[0].read_limit or 0, pair[0].read_error or 0))


def _fit_source(iso: int, source: NoiseSource, evidence: dict[NoiseSource, Evidence]) -> IsoResult:
    files = evidence[source].files
    if source != "tag":
        fit, points = _fit_points(evidence[source])
        return IsoResult(iso, source, fit, files, points)
    points = concatenate_points(evidence["single"].points)
    shot, read = np.median([file.tagged_noise for file in files if file.tagged_noise], 0).tolist()
    return IsoResult(iso, source, NoiseFit(shot, read), files, points)


def _fit_iso(
    iso: int, evidence: dict[NoiseSource, Evidence], only_source: NoiseSource | None, notify: NoticeCallback
) -> IsoResult | None:
    """Return the result of the most reliable source that gives one."""
    for source in [only_source] if only_source else get_args(NoiseSource):
        if evidence[source].files:
            try:
                result = _fit_source(iso, source, evidence)
            except UserError as error:
                notify(f"left out: ISO {iso} from the source '{source}', as {error}")
                continue
            if source == "burst" and (paths := [file.path for file in evidence["single"].files]):
                notify(f"left out: {format_truncated_list(paths)} matched no frame of the bursts at ISO {iso}")
            return result
    return None


def _compute_xyz_to_camera(matrices: list[np.ndarray], notify: NoticeCallback) -> tuple[tuple[float, ...], ...] | None:
    """The matrices differ if a DNG's depends on the white balance."""
    if not matrices:
        return None
    matrix = np.linalg.pinv(SRGB_TO_XYZ @ np.nan_to_num(np.median(matrices, 0)))
    rows = tuple(map(tuple, matrix.round(4).tolist()))
    try:
        srgb_to_camera(rows)
    except UserError:
        notify("ignored the files' colour matrix, which is singular: PDS's own cameras are used instead")
        return None
    return rows


def _compute_gain_range(gains: list[float]) -> tuple[float, float] | None:
    """Percentiles exclude a few photos under coloured light. Up to 10 files, they are the extremes."""
    if not (valid_gains := [gain for gain in gains if 1 / MAX_GAIN < gain < MAX_GAIN]):
        return None
    lower, upper = np.percentile(valid_gains, _GAIN_PERCENTILES, method="nearest")
    return _round_significant(lower), _round_significant(upper)


def _build_entry(result: IsoResult) -> IsoNoise:
    shot, read, limit = _round_significant(result.fit.shot), _round_significant(result.fit.read), result.fit.read_limit
    note = None if limit is None else f"read may be anything up to {limit:.1e}; photograph darker regions to measure it"
    return IsoNoise(result.iso, shot, read, result.source, len(result.files), note)


def calibrate_camera(files: list[InputFile], settings: CalibrationSettings, notify: NoticeCallback) -> Calibration:
    """`files` is from `read_input_files`. Each file or ISO that is left out is reported to `notify`."""
    measurement = NoiseMeasurement(settings, notify)
    for file in track_progress(files, "Measuring noise"):
        measurement.add_file(file)
    measurement.finish()
    fits = (_fit_iso(iso, evidence, settings.source, notify) for iso, evidence in sorted(measurement.evidence.items()))
    if not (results := [result for result in fits if result]):
        raise UserError("no noise could be measured, so nothing was written: see the causes above")
    white_balances = [gains for gains, _ in measurement.colors if gains is not None]
    profile = CameraProfile(
        tuple(map(_build_entry, results)),
        files[0].camera_name,
        _compute_xyz_to_camera([matrix for _, matrix in measurement.colors if matrix is not None], notify),
        _compute_gain_range([red for red, _, _ in white_balances]),
        _compute_gain_range([blue for _, _, blue in white_balances]),
    )
    return Calibration(profile, results)
