"""Decodes each file once, and sorts its measurements by ISO and source. At most three frames are in memory."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from adllie_arch.errors import UserError
from adllie_model.calibration.frame_pair import measure_frame_pair
from adllie_model.calibration.frames import Frame, build_developed_frame, build_linear_frame, build_raw_frame
from adllie_model.calibration.inputs import CalibrationSettings, InputFile, NoticeCallback
from adllie_model.calibration.level_bins import NoisePoints
from adllie_model.calibration.single_frame import measure_single_frame
from adllie_model.image_io.color import to_srgb
from adllie_model.image_io.formats.camera_raw import is_raw_path
from adllie_model.image_io.photo import read_photo
from adllie_model.image_io.raw.sensor import SensorImage, read_sensor_image
from adllie_model.pds.camera_profile import NoiseSource

_COMPARED_FRAME_COUNT = 2  # so that one disturbed frame does not separate its neighbours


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
        self.white_balances: list[np.ndarray] = []
        self.color_matrices: list[np.ndarray] = []  # from white-balanced sensor values to linear sRGB
        self._paths_by_content: dict[tuple[object, ...], Path] = {}
        self._pending: deque[_PendingFrame] = deque()

    def add_file(self, file: InputFile) -> None:
        if self._pending and self._pending[-1].file.burst_key != file.burst_key:
            self.finish()
        if (frame := self._read_frame(file)) is None:
            return
        key = file.iso, file.tagged_noise, frame.compute_digest()
        if (original := self._paths_by_content.setdefault(key, file.path)) != file.path:
            self.notify(f"left out: {file.path} has the same pixels as {original}")
        elif cause := frame.describe_clipping():
            self._reject_pixels(file, cause)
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
                self._record_colors(image)
                if self.settings.source == "tag" and not file.tagged_noise:
                    raise UserError("has no NoiseProfile tag: omit --source")
                return build_raw_frame(image)
            if self.settings.linear_range:
                return build_linear_frame(image, *self.settings.linear_range)
            return build_developed_frame(to_srgb(image))
        except UserError as error:
            self._reject_pixels(file, str(error))
            return None

    def _record_colors(self, sensor: SensorImage) -> None:
        if sensor.white_balance is not None:
            self.white_balances.append(sensor.white_balance)
        if sensor.camera_to_srgb is not None:
            self.color_matrices.append(sensor.camera_to_srgb)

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
