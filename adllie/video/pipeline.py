"""Runs the video jobs of `adllie enhance`. Decoding, conversion and encoding run in threads around the engine."""

import contextlib
import functools
import itertools
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import av
import cv2
import numpy as np

from adllie.photos.batch import build_comparison
from adllie.photos.job_report import JobReport
from adllie.photos.manifest import compute_file_digest
from adllie.photos.output_plan import Job, open_output, write_output
from adllie.pipeline import Pipeline
from adllie.video.merging import merge_frames
from adllie.video.reading import VideoDecoder, VideoInfo, check_frames, open_decoder, probe_video
from adllie.video.smoothing import Frame, FrameWeights, PulseMeter, add_offset, compute_cells
from adllie.video.verification import verify_result
from adllie.video.writing import open_encoder
from adllie_arch.errors import UserError
from adllie_model.image_io.photo import Photo, encode_photo
from adllie_model.inference.engine import Engine
from adllie_model.inference.threads import PoolSize, WriteQueue, count_cores, prefetch_items, prefetch_iterator

_MAX_REFERENCE_SAMPLES = 200
_FrameCounter = Callable[[Path, int], contextlib.AbstractContextManager[Callable[[], object]]]  # as in `JobReport`


@contextlib.contextmanager
def read_frames(decoder: VideoDecoder, pool: PoolSize) -> Iterator[Iterator[Frame]]:
    weights, pulse_meter = FrameWeights(), PulseMeter()

    def convert_frame(decoded: av.VideoFrame) -> tuple[Frame, np.ndarray]:
        pixels = decoder.frame_format.to_array(decoded)
        return Frame(pixels, decoded.pts or 0, decoded.duration), compute_cells(pixels)

    def measure_frame(frame: Frame, cells: np.ndarray) -> tuple[Frame, np.ndarray]:
        weight = weights.compute_weight(cells, float(frame.pts * decoder.time_base))
        return frame._replace(weight=weight), pulse_meter.compute_offset(cells, weight)

    def cancel_pulsing(measured: tuple[Frame, np.ndarray]) -> Frame:
        frame, offset = measured
        add_offset(frame.pixels, offset)
        return frame

    with (
        prefetch_iterator(iter(decoder), pool.queue_length) as decoded_frames,
        prefetch_items(convert_frame, decoded_frames, pool) as converted,
        prefetch_items(cancel_pulsing, itertools.starmap(measure_frame, converted), pool) as frames,
    ):
        yield frames


def enhance_frames(
    engine: Engine, decoder: VideoDecoder, frames: Iterator[Frame], pipeline: Pipeline
) -> Generator[tuple[Frame, np.ndarray], None, None]:
    inputs = ((frame, pipeline.prepare_input(Photo(frame.pixels))[1]) for frame in frames)
    results = pipeline.enhance_arrays(
        engine, inputs, decoder.info.video.packet_count, get_frame_weight=lambda frame: frame.weight
    )
    for number, (frame, result) in enumerate(results, 1):
        if isinstance(result, UserError):
            raise UserError(f"cannot enhance frame {number} of {decoder.path}: {result}")
        yield frame, result


def write_video(
    engine: Engine,
    info: VideoInfo,
    path: Path,
    pipeline: Pipeline,
    progress_callback: Callable[[], object],
    temporal: bool = True,
) -> None:
    """Write the result to `path`, which the caller must remove after an exception. Reports each enhanced frame."""
    # Converting a 1080p frame takes 10 to 25 ms in each direction. On a CPU the network takes far longer.
    pool = PoolSize(1, 1) if engine.device.type == "cpu" else PoolSize(min(max(count_cores() // 4, 1), 4), 8)
    options = pipeline.options
    should_merge = temporal and options.strength and options.denoise

    def convert_result(result: tuple[Frame, np.ndarray]) -> av.VideoFrame:
        frame, pixels = result
        pixels = cv2.addWeighted(pixels, options.strength, frame.pixels, 1 - options.strength, 0, dtype=cv2.CV_16U)
        converted = decoder.frame_format.to_frame(pixels, encoder.pixel_format)
        converted.pts, converted.duration = frame.pts, frame.duration
        return converted

    with (
        open_decoder(info) as decoder,
        open_encoder(path, decoder, options.strip_metadata) as encoder,
        read_frames(decoder, pool) as frames,
        contextlib.closing(enhance_frames(engine, decoder, frames, pipeline)) as enhanced,
        merge_frames(enhanced, pool) if should_merge else contextlib.nullcontext(enhanced) as results,
        prefetch_items(convert_result, results, pool) as converted_frames,
        WriteQueue(pool._replace(thread_count=1)) as write_queue,
    ):
        for frame in converted_frames:
            write_queue.submit_task(functools.partial(encoder.encode_frame, frame), frame.width * frame.height)
            progress_callback()
    verify_result(decoder, path, options.strip_metadata)


def _read_frame_at(info: VideoInfo, index: int) -> Photo:
    with open_decoder(info) as decoder:
        (frame,) = deque(itertools.islice(decoder, index + 1), maxlen=1)
        return Photo(decoder.frame_format.to_array(frame))


def read_middle_frame(path: Path) -> Photo:
    """Return the upright frame that `--compare` shows."""
    info = probe_video(path)
    return _read_frame_at(info, info.video.packet_count // 2)


def read_exposure_reference(path: Path) -> Photo:
    """Return the frame at the 90th percentile of brightness, so that neither a fade nor a flash sets the exposure."""
    info = probe_video(path)
    step = info.video.packet_count // _MAX_REFERENCE_SAMPLES + 1
    with open_decoder(info) as decoder:
        levels = [decoder.frame_format.to_array(frame).mean() for frame in itertools.islice(decoder, 0, None, step)]
    return _read_frame_at(info, step * int(np.argsort(levels)[round(0.9 * (len(levels) - 1))]))


def run_job(engine: Engine, job: Job, pipeline: Pipeline, count_frames: _FrameCounter, temporal: bool) -> None:
    source = job.photo.path
    digest = compute_file_digest(source)  # first, so that a file that changes meanwhile counts as changed
    if job.target:
        info, is_copy = probe_video(source), not (pipeline.options.strength or pipeline.options.strip_metadata)
        if is_copy or engine.device.type == "cpu":  # on a CPU, decoding takes seconds and enhancing can take hours
            check_frames(info)
        with open_output(job.target, source, digest) as file:
            if is_copy:
                shutil.copyfile(source, file.name)
            else:
                with count_frames(source, info.video.packet_count) as progress_callback:
                    write_video(engine, info, Path(file.name), pipeline, progress_callback, temporal)
    if job.comparison:
        result = job.target.path if job.target else job.existing_result
        assert result is not None
        comparison = build_comparison(read_middle_frame(source), read_middle_frame(result))
        write_output(job.comparison, encode_photo(job.comparison.path, comparison), source, digest)


def enhance_videos(engine: Engine, jobs: list[Job], pipeline: Pipeline, report: JobReport, temporal: bool) -> None:
    for job in jobs:
        try:
            run_job(engine, job, pipeline, report.count_frames, temporal)
        except (UserError, OSError) as error:
            report.record_job(job, error)
        else:
            report.record_job(job, None)
