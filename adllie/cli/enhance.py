"""`adllie enhance`"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from adllie import console
from adllie.cli.argument_types import parse_jpeg_quality, parse_non_negative_float, parse_path, parse_positive_int
from adllie.cli.shared_arguments import (
    add_device_argument,
    add_import_argument,
    add_settings_argument,
    add_weights_argument,
    open_command_network,
)
from adllie.options import EnhanceOptions
from adllie_arch.errors import UserError, format_truncated_list, require_extra

if TYPE_CHECKING:
    from adllie.photos.output_plan import Encoding, InputPhoto
    from adllie_model.image_io.photo import Photo

_FORMAT_NAMES = ("jpg", "jpeg", "png", "tif", "tiff", "webp", "avif", "heic")
# Other settings enter the manifest only when they are used, so that a new one does not outdate existing results.
_ALWAYS_HASHED_OPTIONS = ("exposure", "shadows", "denoise", "lock_exposure", "strength", "strip_metadata")
_DEVELOPMENT_VERSION = 2  # increment it when the results of raw files change


def _find_inputs(paths: list[Path], output: Path, skip_videos: bool) -> tuple[list[InputPhoto], list[Path]]:
    """Without PyAV, videos in directories are skipped with a notice, unless there is nothing else."""
    from adllie.photos.output_plan import find_photos, is_video_path

    inputs, unsupported_paths = find_photos(paths, output, include_videos=not skip_videos)
    video_paths = [entry.path for entry in inputs if is_video_path(entry.path)]
    if video_paths and not importlib.util.find_spec("av"):
        inputs = [entry for entry in inputs if not is_video_path(entry.path)]
        if not inputs or set(paths) & set(video_paths):
            require_extra("av", f"enhancing {format_truncated_list(video_paths)}")
        console.print_notice(f"skipped {format_truncated_list(video_paths)}: videos need `pip install av`")
    return inputs, unsupported_paths


def _find_reference(photos: list[InputPhoto]) -> tuple[Photo | None, str | None]:
    """Return the first readable photo, or a frame if it is a video, and its file's digest."""
    from adllie.photos.manifest import compute_file_digest
    from adllie.photos.output_plan import is_video_path
    from adllie_model.image_io.photo import read_photo

    for path, _ in photos:
        with contextlib.suppress(UserError):  # the photo's own job reports it
            if not is_video_path(path):
                return read_photo(path), compute_file_digest(path)
            from adllie.video.pipeline import read_exposure_reference  # imports PyAV

            return read_exposure_reference(path), compute_file_digest(path)
    return None, None


def _parse_encoding(arguments: argparse.Namespace, inputs: list[InputPhoto], is_file: bool) -> Encoding:
    """Raise UserError for an output that cannot be written, or a flag with no effect, before the network runs."""
    from adllie.photos.output_plan import Encoding, get_output_name, is_video_path
    from adllie_model.image_io.photo import SUFFIXES, is_lossy_path

    output, suffix = arguments.output, arguments.format and f".{arguments.format}"
    names = [entry.path.name for entry in inputs if not is_video_path(entry.path)]
    if not names and (suffix or arguments.quality or arguments.max_size):
        raise UserError("--format, --quality and --max-size apply to photos, and the inputs are videos: omit them")
    if is_file and names:
        if output.suffix.lower() not in SUFFIXES:
            raise UserError(f"cannot write a photo as '{output.suffix}': end -o in .{', .'.join(_FORMAT_NAMES)}")
        if suffix and SUFFIXES[suffix] != SUFFIXES[output.suffix.lower()]:
            raise UserError(f"--format {arguments.format} contradicts -o {output}: omit --format")
        suffix = output.suffix.lower()
    if SUFFIXES.get(suffix) == "heif":
        require_extra("pillow_heif", "a HEIC file")
    if arguments.quality and not any(is_lossy_path(Path(get_output_name(name, suffix))) for name in names):
        raise UserError("--quality applies to JPEG, WebP, AVIF and HEIC, and no result is one: omit it, or choose one")
    return Encoding(suffix, arguments.quality, arguments.max_size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        type=parse_path,
        nargs="+",
        metavar="INPUT",
        help="photos, raw files (A.CR2 gives A.CR2.tif), videos or directories",
    )
    parser.add_argument(
        "-o", "--output", type=parse_path, required=True, metavar="PATH", help="a directory, or a file for one input"
    )
    parser.add_argument(
        "--format", type=str.lower, choices=_FORMAT_NAMES, help="of photos; default: the input's, or tif for raw files"
    )
    parser.add_argument(
        "--quality", type=parse_jpeg_quality, metavar="Q", help="of JPEG, WebP, AVIF and HEIC, from 1 to 100"
    )
    parser.add_argument(
        "--max-size", type=parse_positive_int, metavar="PIXELS", help="reduce photos to this longer side"
    )
    for field in dataclasses.fields(EnhanceOptions):
        flag, description = f"--{field.name.replace('_', '-')}", field.metadata["description"]
        if limits := field.metadata["limits"]:
            description = f"{description}; from {limits[0]} to {limits[1]}, default {field.default:g}"
            parser.add_argument(flag, type=float, default=field.default, metavar="X", help=description)
        else:
            parser.add_argument(flag, action="store_true", help=description)
    parser.add_argument("--compare", action="store_true", help="also write NAME.compare.jpg: before and after")
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs")
    parser.add_argument("--skip-videos", action="store_true", help="ignore the videos in input directories")
    parser.add_argument(
        "--no-temporal", action="store_false", dest="temporal", help="denoise each frame of a video by itself"
    )
    parser.add_argument(
        "--memory",
        type=parse_non_negative_float,
        metavar="GB",
        help="memory budget of the network; default: 2.5, or most free memory on a GPU or if it cannot be tiled",
    )
    add_weights_argument(parser)
    add_import_argument(parser)
    add_settings_argument(parser)
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from adllie.photos.batch import enhance_files
    from adllie.photos.job_report import report_jobs, report_unsupported_files
    from adllie.photos.manifest import compute_digest, compute_file_digest
    from adllie.photos.network_loading import list_weight_files
    from adllie.photos.output_plan import check_output_paths, is_output_file, is_video_path, plan_file_job, plan_jobs
    from adllie.pipeline import Pipeline
    from adllie_arch import tone_mapping
    from adllie_arch.registry import read_user_sources
    from adllie_model.image_io.photo import is_raw_path
    from adllie_model.inference.engine import Engine

    options = EnhanceOptions(
        **{field.name: vars(arguments)[field.name] for field in dataclasses.fields(EnhanceOptions)}
    )
    photos, unsupported_paths = _find_inputs(arguments.inputs, arguments.output, arguments.skip_videos)
    output, overwrite, compare = arguments.output, arguments.overwrite, arguments.compare
    is_file = is_output_file(arguments.inputs, output)
    encoding = _parse_encoding(arguments, photos, is_file)
    if is_file:
        plan = plan_file_job(photos[0].path, output, overwrite, compare)
    else:
        check_output_paths(photos, output, compare, encoding.suffix)
    engine = Engine(open_command_network(arguments.weights, arguments.settings), arguments.device, arguments.memory)
    reference, reference_digest = _find_reference(photos) if options.lock_exposure else (None, None)
    pipeline = Pipeline(options, engine.network.needs_tone_mapping, engine.device, reference)
    del reference  # a whole photo
    tone_sources = [Path(tone_mapping.__file__)] if engine.network.needs_tone_mapping else []
    weight_digests = [compute_file_digest(path) for path in (*list_weight_files(arguments.weights), *tone_sources)]
    values = vars(options) | {"lock_exposure": reference_digest}
    controls = [values.pop(name) for name in _ALWAYS_HASHED_OPTIONS]
    controls += [(name, value) for name, value in values.items() if value != getattr(EnhanceOptions, name)]
    settings_digest = compute_digest(
        "enhance", weight_digests, dict(arguments.settings), controls, *read_user_sources()
    )

    def get_settings(photo: InputPhoto) -> object:
        additions: list[object] = [_DEVELOPMENT_VERSION] if is_raw_path(photo.path) else []
        additions += [encoding] if any(encoding) and not is_video_path(photo.path) else []
        additions += ["temporal"] if arguments.temporal and is_video_path(photo.path) else []
        return [settings_digest, *additions] if additions else settings_digest

    if not is_file:
        plan = plan_jobs(photos, output, get_settings, overwrite, compare, encoding.suffix)
    report_unsupported_files(unsupported_paths)
    photo_jobs = [job for job in plan.jobs if not is_video_path(job.photo.path)]
    video_jobs = [job for job in plan.jobs if is_video_path(job.photo.path)]
    noun = "files" if any(is_video_path(photo.path) for photo in photos) else "photos"
    with report_jobs(plan, output, noun) as report:
        enhance_files(engine, photo_jobs, pipeline, report.update_progress, report.record_job, encoding)
        if video_jobs:  # last, as they take longest
            from adllie.video.pipeline import enhance_videos  # imports PyAV

            enhance_videos(engine, video_jobs, pipeline, report, arguments.temporal)
