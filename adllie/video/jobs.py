"""Runs the video jobs of `adllie enhance`."""

import itertools
import shutil
from collections import deque
from pathlib import Path

import numpy as np

from adllie.photos.comparison import build_comparison
from adllie.photos.job_report import JobReport
from adllie.photos.manifest import compute_file_digest
from adllie.photos.output_plan import Job, Output, open_output, write_output
from adllie.photos.settings import Settings
from adllie.video.pipeline import enhance_video
from adllie_arch.errors import UserError
from adllie_model.image_io.formats import encode_photo
from adllie_model.image_io.photo import Photo
from adllie_model.image_io.video_decoding import check_frames, open_decoder
from adllie_model.image_io.video_input import VideoInfo, probe_video
from adllie_model.inference.engine import Engine

_MAX_REFERENCE_SAMPLES = 200


def _read_frame_at(info: VideoInfo, index: int) -> Photo:
    with open_decoder(info) as decoder:
        (decoded,) = deque(itertools.islice(decoder, index + 1), maxlen=1)
        return Photo(decoder.frame_format.to_array(decoded.frame))


def read_middle_frame(path: Path) -> Photo:
    """Return the upright frame that `--compare` shows."""
    info = probe_video(path)
    return _read_frame_at(info, info.frame_count // 2)


def read_exposure_reference(path: Path) -> Photo:
    """Return the frame at the 90th percentile of brightness, so that neither a fade nor a flash sets the exposure."""
    info = probe_video(path)
    step = info.frame_count // _MAX_REFERENCE_SAMPLES + 1
    with open_decoder(info) as decoder:
        levels = [decoder.frame_format.to_array(frame).mean() for frame, _ in itertools.islice(decoder, 0, None, step)]
    return _read_frame_at(info, step * int(np.argsort(levels)[round(0.9 * (len(levels) - 1))]))


def _write_result(
    engine: Engine, source: Path, target: Output, digest: str | None, settings: Settings, report: JobReport
) -> None:
    info, is_copy = probe_video(source), not (settings.strength or settings.strip_metadata)
    if is_copy or engine.device.type == "cpu":  # on a CPU, decoding takes seconds and enhancing can take hours
        check_frames(info)
    with open_output(target, source, digest) as file:
        if is_copy:
            with source.open("rb") as source_file:
                shutil.copyfileobj(source_file, file)
        else:
            with report.count_frames(source, info.frame_count) as progress_callback:
                enhance_video(engine, info, Path(file.name), settings, progress_callback)


def _run_job(engine: Engine, job: Job, settings: Settings, report: JobReport) -> None:
    source = job.photo.path
    digest = compute_file_digest(source)  # first, so that a file that changes meanwhile counts as changed
    if job.target:
        _write_result(engine, source, job.target, digest, settings, report)
    if job.comparison:
        result = job.target.path if job.target else job.existing_result
        assert result is not None
        comparison = build_comparison(read_middle_frame(source), read_middle_frame(result))
        write_output(job.comparison, encode_photo(job.comparison.path, comparison), source, digest)


def enhance_videos(engine: Engine, jobs: list[Job], settings: Settings, report: JobReport) -> None:
    for job in jobs:
        try:
            _run_job(engine, job, settings, report)
        except (UserError, OSError) as error:
            report.record_job(job, error)
        else:
            report.record_job(job, None)
