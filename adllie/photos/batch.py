"""Enhances photo files, while background threads decode the inputs and encode the results."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from adllie.photos.comparison import build_comparison
from adllie.photos.input_gain import apply_input_gain
from adllie.photos.manifest import compute_file_digest
from adllie.photos.output_plan import Job, can_copy_source, write_output
from adllie.photos.settings import Settings
from adllie.photos.transparency import apply_visible_edit, to_visible_srgb
from adllie_arch.errors import UserError
from adllie_model.image_io.metadata import strip_metadata
from adllie_model.image_io.photo import Photo, encode_photo, read_photo
from adllie_model.image_io.pixels import RAW_FORMAT
from adllie_model.inference.batching import count_pixels
from adllie_model.inference.engine import Engine
from adllie_model.inference.threads import WriteQueue, choose_reader_pool, choose_writer_pool, prefetch_items


class _Input(NamedTuple):
    digest: str | None
    photo: Photo
    srgb: np.ndarray
    network_input: np.ndarray | None  # None if the network does not run


def _read_input(settings: Settings, job: Job) -> _Input | Exception:
    """An exception is returned, so that it fails only its own job."""
    try:
        digest = compute_file_digest(job.photo.path)  # first, so that a file that changes meanwhile counts as changed
        photo = read_photo(job.photo.path)
        srgb, needs_network = to_visible_srgb(photo), settings.strength and job.target
        return _Input(
            digest, photo, srgb, apply_input_gain(srgb, settings.get_input_gain(photo)) if needs_network else None
        )
    except Exception as error:
        return error


def _count_input_pixels(loaded: _Input | Exception) -> int:
    return count_pixels(loaded.srgb) if isinstance(loaded, _Input) else 0


def _write_outputs(job: Job, loaded: _Input, after: np.ndarray | None, settings: Settings) -> None:
    source, result = job.photo.path, read_photo(job.existing_result) if job.existing_result else loaded.photo
    if after is not None:
        result = apply_visible_edit(loaded.photo, loaded.srgb, after, settings.strength)
    if job.target:
        is_raw = result.format == RAW_FORMAT
        if can_copy_source(source, job.target.path, is_raw, settings.strength, settings.strip_metadata):
            content = source.read_bytes()
        else:
            content = encode_photo(job.target.path, strip_metadata(result) if settings.strip_metadata else result)
        write_output(job.target, content, source, loaded.digest)
    if job.comparison:
        content = encode_photo(job.comparison.path, build_comparison(loaded.photo, result))
        write_output(job.comparison, content, source, loaded.digest)


def _finish_job(job: Job, loaded: _Input | Exception, after: np.ndarray | UserError | None, settings: Settings) -> None:
    """Failed jobs pass through the write queue too, so that all are reported in order."""
    if isinstance(loaded, Exception):
        raise loaded
    if isinstance(after, UserError):
        raise UserError(f"cannot enhance {job.photo.path}: {after}")
    _write_outputs(job, loaded, after, settings)


def enhance_files(
    engine: Engine,
    jobs: list[Job],
    settings: Settings,
    progress_callback: Callable[[float], object],
    completion_callback: Callable[[Job, BaseException | None], object],
) -> None:
    """`progress_callback` gets each finished fraction of a photo; `completion_callback` each job and its error."""

    def report_future(job: Job, future: Future[None]) -> None:
        completion_callback(job, future.exception())

    read_input = functools.partial(_read_input, settings)
    with (
        prefetch_items(read_input, jobs, choose_reader_pool(engine.device), _count_input_pixels) as loaded_inputs,
        WriteQueue(choose_writer_pool(engine.device)) as write_queue,
    ):
        inputs = (
            ((job, loaded), loaded.network_input if isinstance(loaded, _Input) else None)
            for job, loaded in zip(jobs, loaded_inputs, strict=True)
        )
        results = engine.enhance_arrays(inputs, len(jobs), progress_callback, settings.tone, settings.get_output_dtype)
        for (job, loaded), after in results:
            write_queue.submit_task(
                functools.partial(_finish_job, job, loaded, after, settings),
                _count_input_pixels(loaded),
                functools.partial(report_future, job),
            )
            del loaded, after  # or they would stay in memory while the next photo is enhanced
