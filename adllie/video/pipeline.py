"""Runs the video jobs of `adllie enhance`. Decoding, conversion and encoding run in threads around the engine."""

import contextlib
import functools
import itertools
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch

from adllie.photos.comparison import build_comparison
from adllie.photos.input_gain import apply_input_gain
from adllie.photos.job_report import JobReport
from adllie.photos.manifest import compute_file_digest
from adllie.photos.output_plan import Job, Output, open_output, write_output
from adllie.photos.settings import Settings
from adllie.video.reading import DecodedFrame, Timing, VideoDecoder, VideoInfo, check_frames, open_decoder, probe_video
from adllie.video.smoothing import FrameWeights, PulseMeter, add_offset, compute_cells
from adllie.video.verification import verify_result
from adllie.video.writing import VideoEncoder, open_encoder
from adllie_arch.errors import UserError
from adllie_model.image_io.formats import encode_photo
from adllie_model.image_io.photo import Photo
from adllie_model.inference.engine import Engine
from adllie_model.inference.threads import PoolSize, WriteQueue, count_cores, prefetch_items, prefetch_iterator

_MAX_REFERENCE_SAMPLES = 200


class _Frame(NamedTuple):
    pixels: np.ndarray
    timing: Timing
    weight: float  # in the moving averages
    offset: np.ndarray


def _choose_conversion_pool(device: torch.device) -> PoolSize:
    """A 1080p frame takes 10 to 25 ms in each direction. On a CPU the network takes far longer."""
    return PoolSize(1, 1) if device.type == "cpu" else PoolSize(min(max(count_cores() // 4, 1), 4), 8)


def _measure_frames(
    converted: Iterator[tuple[np.ndarray, Timing, np.ndarray]], time_base: Fraction
) -> Iterator[_Frame]:
    weights, pulse_meter = FrameWeights(), PulseMeter()
    for pixels, timing, cells in converted:
        weight = weights.compute_weight(cells, float(timing.pts * time_base))
        yield _Frame(pixels, timing, weight, pulse_meter.compute_offset(cells, weight))


def _cancel_pulsing(frame: _Frame) -> _Frame:
    add_offset(frame.pixels, frame.offset)
    return frame


@contextlib.contextmanager
def _read_frames(decoder: VideoDecoder, pool: PoolSize) -> Iterator[Iterator[_Frame]]:
    def convert_frame(decoded: DecodedFrame) -> tuple[np.ndarray, Timing, np.ndarray]:
        pixels = decoder.frame_format.to_array(decoded.frame)
        return pixels, decoded.timing, compute_cells(pixels)

    with (
        prefetch_iterator(iter(decoder), pool.queue_length) as decoded_frames,
        prefetch_items(convert_frame, decoded_frames, pool) as converted,
        prefetch_items(_cancel_pulsing, _measure_frames(converted, decoder.time_base), pool) as frames,
    ):
        yield frames


def _convert_result(encoder: VideoEncoder, strength: float, result: tuple[_Frame, np.ndarray]) -> av.VideoFrame:
    frame, pixels = result
    if strength != 1:
        pixels = np.rint(np.float32(strength) * pixels + np.float32(1 - strength) * frame.pixels)
    return encoder.convert_frame(pixels, frame.timing)


def _enhance_frames(
    engine: Engine,
    frames: Iterator[_Frame],
    info: VideoInfo,
    settings: Settings,
    progress_callback: Callable[[], object],
) -> Iterator[tuple[_Frame, np.ndarray]]:
    gain = settings.locked_input_gain or 1  # above 1 if the exposure is locked to a very dark raw photo
    inputs = ((frame, apply_input_gain(frame.pixels, gain) if settings.strength else None) for frame in frames)
    results = engine.enhance_arrays(
        inputs, info.frame_count, tone=settings.tone, get_frame_weight=lambda frame: frame.weight
    )
    for index, (frame, result) in enumerate(results):
        if isinstance(result, UserError):
            raise UserError(f"cannot enhance frame {index + 1} of {info.path}: {result}")
        progress_callback()
        yield frame, frame.pixels if result is None else result


def enhance_video(
    engine: Engine, info: VideoInfo, path: Path, settings: Settings, progress_callback: Callable[[], object]
) -> None:
    """Write the result to `path`, which the caller must remove after an exception. Reports each enhanced frame."""
    pool = _choose_conversion_pool(engine.device)
    with (
        open_decoder(info) as decoder,
        open_encoder(path, info, decoder, settings.strip_metadata) as encoder,
        _read_frames(decoder, pool) as frames,
        prefetch_items(
            functools.partial(_convert_result, encoder, settings.strength),
            _enhance_frames(engine, frames, info, settings, progress_callback),
            pool,
        ) as converted_frames,
        WriteQueue(pool._replace(thread_count=1)) as write_queue,
    ):
        for frame in converted_frames:
            write_queue.submit_task(functools.partial(encoder.encode_frame, frame), frame.width * frame.height)
    verify_result(decoder, path, settings.strip_metadata)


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
