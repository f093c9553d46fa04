"""Enhances photo files, while background threads decode the inputs and encode the results."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from adllie.photos.manifest import compute_file_digest
from adllie.photos.output_plan import Encoding, Job, can_copy_source, write_output
from adllie.pipeline import Pipeline
from adllie_arch.errors import UserError
from adllie_model.image_io.color import to_srgb
from adllie_model.image_io.photo import SUFFIXES, Photo, encode_photo, read_photo
from adllie_model.image_io.pixels import from_unit_range, iterate_row_slices, to_unit_range
from adllie_model.inference.batch_runner import count_pixels
from adllie_model.inference.engine import Engine
from adllie_model.inference.threads import WriteQueue, choose_reader_pool, choose_writer_pool, prefetch_items

_MAX_COMPARISON_SIDE = 2000
_SEPARATOR_WIDTH = 4
_DEFAULT_ENCODING = Encoding()


def _build_preview(photo: Photo) -> np.ndarray:
    srgb = to_srgb(photo)
    preview = np.empty(srgb.shape, np.uint8)
    for rows in iterate_row_slices(srgb):
        values = to_unit_range(srgb[rows])
        if photo.alpha.size:
            values = 0.5 + (values - 0.5) * to_unit_range(photo.alpha[rows, :, :1])
        preview[rows] = from_unit_range(values, preview.dtype)
    return np.asarray(Image.fromarray(preview).reduce(math.ceil(max(preview.shape[:2]) / _MAX_COMPARISON_SIDE)))


def build_comparison(before: Photo, after: Photo) -> Photo:
    """Return both side by side in upright sRGB, composited over grey. It is for sharing, so it has no metadata."""
    left, right = _build_preview(before), _build_preview(after)
    left = np.asarray(Image.fromarray(left).resize(right.shape[1::-1]))  # an existing result may have been reduced
    return Photo(np.hstack([left, np.full((len(left), _SEPARATOR_WIDTH, 3), 255, np.uint8), right]))


class _Input(NamedTuple):
    digest: str | None
    photo: Photo
    srgb: np.ndarray
    noisy: np.ndarray


def _read_input(pipeline: Pipeline, job: Job) -> _Input | Exception:
    """An exception is returned, so that it fails only its own job."""
    try:
        digest = compute_file_digest(job.photo.path)  # first, so that a file that changes meanwhile counts as changed
        photo = read_photo(job.photo.path)
        return _Input(digest, photo, *pipeline.prepare_input(photo))
    except Exception as error:
        return error


def _count_input_pixels(loaded: _Input | Exception) -> int:
    return count_pixels(loaded.srgb) if isinstance(loaded, _Input) else 0


def _write_comparison(job: Job, loaded: _Input, result: Photo) -> None:
    if job.comparison:
        content = encode_photo(job.comparison.path, build_comparison(loaded.photo, result))
        write_output(job.comparison, content, job.photo.path, loaded.digest)


def _write_outputs(
    job: Job, loaded: _Input, pipeline: Pipeline, encoding: Encoding, enhanced: np.ndarray | UserError
) -> None:
    source, target = job.photo.path, job.target
    if isinstance(enhanced, UserError):
        raise UserError(f"cannot enhance {source}: {enhanced}")
    assert target is not None
    result = pipeline.blend_result(loaded.photo, loaded.srgb, enhanced)
    suffix, quality, max_size = encoding
    if suffix:  # a requested format overrides that of a file whose suffix does not match its content
        result = result.replace_fields(suffix=None)
    is_converted = quality or max_size or (suffix and SUFFIXES[suffix] != result.format)
    is_copy = not is_converted and can_copy_source(source, target.path, loaded.photo, pipeline.options)
    content = source.read_bytes() if is_copy else encode_photo(target.path, result, quality, max_size)
    write_output(target, content, source, loaded.digest)
    _write_comparison(job, loaded, result)


def _finish_without_network(job: Job, loaded: _Input | Exception) -> None:
    """Raise the error of an unreadable input, or else compare the input with its existing result."""
    if isinstance(loaded, Exception):
        raise loaded
    assert job.existing_result is not None
    _write_comparison(job, loaded, read_photo(job.existing_result))


def enhance_files(
    engine: Engine,
    jobs: list[Job],
    pipeline: Pipeline,
    progress_callback: Callable[[float], object],
    completion_callback: Callable[[Job, BaseException | None], object],
    encoding: Encoding = _DEFAULT_ENCODING,
) -> None:
    """`progress_callback` gets each finished fraction of a photo; `completion_callback` each job and its error."""

    def submit_job(function: Callable[..., None], job: Job, loaded: _Input | Exception, *arguments: object) -> None:
        task, pixel_count = functools.partial(function, job, loaded, *arguments), _count_input_pixels(loaded)
        write_queue.submit_task(task, pixel_count, lambda future: completion_callback(job, future.exception()))

    def iterate_network_inputs() -> Iterator[tuple[tuple[Job, _Input], np.ndarray]]:
        for job, loaded in zip(jobs, loaded_inputs, strict=True):
            if isinstance(loaded, _Input) and job.target:
                yield (job, loaded), loaded.noisy
            else:
                submit_job(_finish_without_network, job, loaded)

    read_input = functools.partial(_read_input, pipeline)
    with (
        prefetch_items(read_input, jobs, choose_reader_pool(engine.device), _count_input_pixels) as loaded_inputs,
        WriteQueue(choose_writer_pool(engine.device)) as write_queue,
    ):
        for item, enhanced in pipeline.enhance_arrays(
            engine, iterate_network_inputs(), len(jobs), progress_callback, is_raw=lambda item: item[1].photo.is_raw
        ):
            submit_job(_write_outputs, *item, pipeline, encoding, enhanced)
            del item, enhanced  # or they would stay in memory while the next photo is enhanced
