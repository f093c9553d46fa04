"""Builds a camera profile from files."""

from typing import NamedTuple, get_args

import numpy as np

from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.calibration.fit import NoiseFit, fit_noise
from adllie_model.calibration.inputs import CalibrationSettings, InputFile, NoticeCallback
from adllie_model.calibration.level_bins import NoisePoints, concatenate_points
from adllie_model.calibration.measurement import Evidence, NoiseMeasurement
from adllie_model.pds.camera_profile import MAX_GAIN, CameraProfile, IsoNoise, NoiseSource
from adllie_model.pds.cameras import SRGB_TO_XYZ, srgb_to_camera
from adllie_model.runtime.progress import track_progress

_GAIN_PERCENTILES = (5, 95)
_SUFFICIENT_READ_ERROR = 0.04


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
    profile = CameraProfile(
        tuple(map(_build_entry, results)),
        files[0].camera_name,
        _compute_xyz_to_camera(measurement.color_matrices, notify),
        _compute_gain_range([red for red, _, _ in measurement.white_balances]),
        _compute_gain_range([blue for _, _, blue in measurement.white_balances]),
    )
    return Calibration(profile, results)
