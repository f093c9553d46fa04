"""`adllie enhance`"""

import contextlib
import importlib.util
from pathlib import Path
from typing import Any

from adllie.cli.commands._network import open_command_network
from adllie.console import exit_on_signals
from adllie.photos import console
from adllie.photos.batch import enhance_files
from adllie.photos.job_report import report_jobs
from adllie.photos.manifest import compute_digest, compute_file_digest
from adllie.photos.network_loading import list_weight_files
from adllie.photos.output_plan import InputPhoto, check_output_paths, find_photos, is_video_path, plan_jobs
from adllie.photos.settings import Settings
from adllie_arch.errors import UserError, format_truncated_list
from adllie_arch.registry import read_user_sources
from adllie_arch.tone_mapping import ToneControls
from adllie_model.image_io.photo import Photo, read_photo
from adllie_model.inference.engine import Engine
from adllie_model.inference.tone import ToneOptions


def _find_inputs(paths: list[Path], output: Path, skip_videos: bool) -> tuple[list[InputPhoto], list[Path]]:
    """Without PyAV, videos in directories are skipped with a notice, unless there is nothing else."""
    inputs, unsupported_paths = find_photos(paths, output, include_videos=not skip_videos)
    video_paths = [entry.path for entry in inputs if is_video_path(entry.path)]
    if video_paths and not importlib.util.find_spec("av"):
        message = f"{format_truncated_list(video_paths)}: videos need `pip install av`"
        inputs = [entry for entry in inputs if not is_video_path(entry.path)]
        if not inputs or set(paths) & set(video_paths):
            raise UserError(f"cannot enhance {message}")
        console.print_notice(f"skipped {message}")
    return inputs, unsupported_paths


def _read_reference(path: Path) -> Photo:
    if not is_video_path(path):
        return read_photo(path)
    from adllie.video.pipeline import read_exposure_reference  # imports PyAV

    return read_exposure_reference(path)


def _lock_to_first_photo(settings: Settings, photos: list[InputPhoto]) -> tuple[Settings, str | None]:
    """Return the settings with the first readable photo's exposure, and that photo's digest."""
    for photo in photos:
        with contextlib.suppress(UserError):  # the photo's own job reports it
            return settings.lock_exposure(_read_reference(photo.path)), compute_file_digest(photo.path)
    return settings, None


@exit_on_signals()
@console.format_warnings()
def run(
    inputs: list[Path],
    output: Path,
    weights: list[Path] | None,
    settings: list[tuple[str, Any]],
    exposure: float,
    shadows: float,
    denoise: float,
    lock_exposure: bool,
    strength: float,
    strip_metadata: bool,
    compare: bool,
    skip_videos: bool,
    overwrite: bool,
    device: str | None,
    memory: float | None,
) -> None:
    photo_settings = Settings(strength, strip_metadata, ToneOptions(ToneControls(exposure, shadows), denoise))
    photos, unsupported_paths = _find_inputs(inputs, output, skip_videos)
    check_output_paths(photos, output, compare)
    engine = Engine(open_command_network(weights, settings), device, memory)
    reference_digest = None
    if lock_exposure:
        photo_settings, reference_digest = _lock_to_first_photo(photo_settings, photos)
    photo_settings.check_tone_options(engine.network.needs_tone_mapping)
    weight_digests = [compute_file_digest(path) for path in list_weight_files(weights)]
    controls = exposure, shadows, denoise, reference_digest, strength, strip_metadata
    settings_digest = compute_digest("enhance", weight_digests, dict(settings), controls, *read_user_sources())
    plan = plan_jobs(photos, output, lambda photo: settings_digest, overwrite, compare)
    console.report_unsupported_files(unsupported_paths)
    photo_jobs = [job for job in plan.jobs if not is_video_path(job.photo.path)]
    video_jobs = [job for job in plan.jobs if is_video_path(job.photo.path)]
    noun = "files" if any(is_video_path(photo.path) for photo in photos) else "photos"
    with report_jobs(plan, output, noun) as report:
        enhance_files(engine, photo_jobs, photo_settings, report.update_progress, report.record_job)
        if video_jobs:  # last, as they take longest
            from adllie.video.pipeline import enhance_videos  # imports PyAV

            enhance_videos(engine, video_jobs, photo_settings, report)
