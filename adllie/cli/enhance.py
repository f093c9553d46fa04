"""`adllie enhance`"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from adllie import console
from adllie.cli.argument_types import parse_fraction, parse_non_negative_float, parse_path
from adllie.cli.shared_arguments import (
    add_device_argument,
    add_import_argument,
    add_settings_argument,
    add_weights_argument,
    open_command_network,
)
from adllie_arch.errors import UserError, format_truncated_list, require_extra

if TYPE_CHECKING:
    from adllie.photos.output_plan import InputPhoto
    from adllie.photos.settings import Settings
    from adllie_model.image_io.photo import Photo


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


def _read_reference(path: Path) -> Photo:
    from adllie.photos.output_plan import is_video_path
    from adllie_model.image_io.photo import read_photo

    if not is_video_path(path):
        return read_photo(path)
    from adllie.video.pipeline import read_exposure_reference  # imports PyAV

    return read_exposure_reference(path)


def _lock_to_first_photo(settings: Settings, photos: list[InputPhoto]) -> tuple[Settings, str | None]:
    """Return the settings with the first readable photo's exposure, and that photo's digest."""
    from adllie.photos.manifest import compute_file_digest

    for photo in photos:
        with contextlib.suppress(UserError):  # the photo's own job reports it
            return settings.lock_exposure(_read_reference(photo.path)), compute_file_digest(photo.path)
    return settings, None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        type=parse_path,
        nargs="+",
        metavar="INPUT",
        help="photos, raw files (A.CR2 gives A.CR2.tif), videos or directories",
    )
    parser.add_argument("-o", "--output", type=parse_path, required=True, metavar="DIR")
    parser.add_argument(
        "--exposure", type=float, default=0.0, metavar="EV", help="from -5 to 5, relative to the automatic exposure"
    )
    parser.add_argument(
        "--shadows", type=float, default=1.0, metavar="S", help="lift of dark regions: 0 (none), 1 (default), up to 2"
    )
    parser.add_argument(
        "--denoise", type=parse_fraction, default=1.0, metavar="D", help="from 0 (the input's noise) to 1 (default)"
    )
    parser.add_argument(
        "--lock-exposure", action="store_true", help="give every photo and frame the automatic exposure of the first"
    )
    parser.add_argument(
        "--strength", type=parse_fraction, default=1.0, metavar="S", help="from 0 (unchanged) to 1 (default)"
    )
    parser.add_argument("--compare", action="store_true", help="also write NAME.compare.jpg: before and after")
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs")
    parser.add_argument("--skip-videos", action="store_true", help="ignore the videos in input directories")
    parser.add_argument("--strip-metadata", action="store_true", help="omit EXIF, GPS, XMP, IPTC and comments")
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
    from adllie.photos.output_plan import check_output_paths, is_video_path, plan_jobs
    from adllie.photos.settings import Settings
    from adllie_arch.registry import read_user_sources
    from adllie_arch.tone_mapping import ToneControls
    from adllie_model.inference.engine import Engine
    from adllie_model.inference.tone import ToneOptions

    photo_settings = Settings(
        arguments.strength,
        arguments.strip_metadata,
        ToneOptions(ToneControls(arguments.exposure, arguments.shadows), arguments.denoise),
    )
    photos, unsupported_paths = _find_inputs(arguments.inputs, arguments.output, arguments.skip_videos)
    check_output_paths(photos, arguments.output, arguments.compare)
    engine = Engine(open_command_network(arguments.weights, arguments.settings), arguments.device, arguments.memory)
    reference_digest = None
    if arguments.lock_exposure:
        photo_settings, reference_digest = _lock_to_first_photo(photo_settings, photos)
    photo_settings.check_tone_options(engine.network.needs_tone_mapping)
    weight_digests = [compute_file_digest(path) for path in list_weight_files(arguments.weights)]
    controls = (
        arguments.exposure,
        arguments.shadows,
        arguments.denoise,
        reference_digest,
        arguments.strength,
        arguments.strip_metadata,
    )
    settings_digest = compute_digest(
        "enhance", weight_digests, dict(arguments.settings), controls, *read_user_sources()
    )
    plan = plan_jobs(photos, arguments.output, lambda photo: settings_digest, arguments.overwrite, arguments.compare)
    report_unsupported_files(unsupported_paths)
    photo_jobs = [job for job in plan.jobs if not is_video_path(job.photo.path)]
    video_jobs = [job for job in plan.jobs if is_video_path(job.photo.path)]
    noun = "files" if any(is_video_path(photo.path) for photo in photos) else "photos"
    with report_jobs(plan, arguments.output, noun) as report:
        enhance_files(engine, photo_jobs, photo_settings, report.update_progress, report.record_job)
        if video_jobs:  # last, as they take longest
            from adllie.video.pipeline import enhance_videos  # imports PyAV

            enhance_videos(engine, video_jobs, photo_settings, report)
