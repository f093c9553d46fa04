"""Finds the input photos of a command, assigns their output paths, and writes the outputs."""

import contextlib
import importlib.util
import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from adllie.options import EnhanceOptions
from adllie.photos.manifest import ManifestReader, compute_digest, compute_file_digest, record_output
from adllie_arch.errors import UserError
from adllie_model.files import open_atomic, remove_partial_files
from adllie_model.image_io.discovery import COMPARISON_SUFFIX, list_files
from adllie_model.image_io.photo import RAW_SUFFIXES, SUFFIXES, is_raw_path
from adllie_model.image_io.pixels import DecodedImage

# Image formats that are reported when skipped. Other files are ignored silently.
_UNSUPPORTED_SUFFIXES = {*RAW_SUFFIXES, ".exr", ".gif", ".jp2", ".jxl", ".psd"}
_REMUX_SUFFIXES = {".flv", ".mpeg", ".mpg", ".mxf", ".ogv", ".vob", ".wmv"}  # the video reader names the remedy
VIDEO_SUFFIXES = {".3gp", ".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mts", ".ts", ".webm", *_REMUX_SUFFIXES}


class InputPhoto(NamedTuple):
    path: Path
    relative_path: Path  # relative to the input directory


class Encoding(NamedTuple):
    """How photos are written. None keeps the input's format or size, or uses the format's default quality."""

    suffix: str | None = None
    quality: int | None = None
    max_size: int | None = None


class Output(NamedTuple):
    path: Path
    settings_digest: str | None = None  # None: not recorded in a manifest
    overwrite: bool = False


class Job(NamedTuple):
    photo: InputPhoto
    target: Output | None  # None if the file is up to date
    comparison: Output | None = None
    existing_result: Path | None = None


class Plan(NamedTuple):
    jobs: list[Job]
    skipped_count: int = 0  # photos whose outputs are up to date
    conflicts: tuple[UserError, ...] = ()  # one for each photo whose output exists, with another provenance


def is_video_path(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _is_video_file(path: Path) -> bool:
    """Like `is_video_path`, but False for text: TypeScript shares the suffixes of MPEG-TS."""
    with contextlib.suppress(OSError):  # the file's job reports it
        if path.suffix.lower() in (".ts", ".mts") and path.is_file():
            with path.open("rb") as file:
                return b"\0" in file.read(2**16)
    return is_video_path(path)


def find_photos(
    inputs: list[Path], output: Path | None = None, include_videos: bool = False
) -> tuple[list[InputPhoto], list[Path]]:
    """Return the photos, and the images of unsupported formats. An output directory inside an input is skipped."""
    photos, unsupported_paths = [], []
    supported_suffixes = {*SUFFIXES, *(RAW_SUFFIXES if importlib.util.find_spec("rawpy") else ())}
    for input_path in inputs:
        if not input_path.is_dir():
            photos.append(InputPhoto(input_path, Path(input_path.name)))
            continue
        contains_output = output is not None and input_path.resolve() in output.resolve().parents
        for relative_path in list_files(input_path):
            path = input_path / relative_path
            if contains_output and output and path.parent.resolve().is_relative_to(output.resolve()):
                continue
            if path.suffix.lower() in supported_suffixes or (include_videos and _is_video_file(path)):
                photos.append(InputPhoto(path, Path(relative_path)))
            elif path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
                unsupported_paths.append(path)
    if not photos:
        if any(map(is_raw_path, unsupported_paths)):
            raise UserError(f"the photos in {inputs[0]} are raw files, which need `pip install rawpy`")
        kinds = "JPEG, PNG, TIFF, WebP, AVIF, BMP, HEIC or raw photo" + " or video" * include_videos
        raise UserError(f"there is no {kinds} in {inputs[0]}: check the path")
    unique_photos = {(os.path.abspath(photo.path), photo.relative_path): photo for photo in photos}
    return list(unique_photos.values()), unsupported_paths


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which are the same through links and on case-insensitive file systems."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def get_output_name(name: str, suffix: str | None = None) -> str:
    """Append `suffix` to the name of a photo in another format, so that it differs from the result of any neighbour.

    The default is .tif for a raw file, and the photo's own format otherwise.
    """
    path = Path(name)
    suffix = suffix or (".tif" if is_raw_path(path) else None)
    if suffix is None or is_video_path(path) or SUFFIXES.get(path.suffix.lower()) == SUFFIXES[suffix]:
        return name
    return name + suffix


def can_copy_source(source: Path, output: Path, photo: DecodedImage, options: EnhanceOptions) -> bool:
    """Return True if the result is the source's own content, which encoding again would change in a JPEG."""
    is_changed = options.strength or options.strip_metadata or photo.is_raw
    return not is_changed and output.suffix == source.suffix


def _list_output_paths(photo: InputPhoto, output_directory: Path, compare: bool, suffix: str | None) -> list[Path]:
    name = str(photo.relative_path)
    names = get_output_name(name, suffix), name + COMPARISON_SUFFIX
    return [output_directory / path for path in names[: 1 + compare]]


def is_output_file(inputs: list[Path], output: Path) -> bool:
    """Return True if `output` names the result of one input file, rather than a directory."""
    has_file_suffix = output.suffix.lower() in {*SUFFIXES, *VIDEO_SUFFIXES, *_UNSUPPORTED_SUFFIXES}
    return has_file_suffix and len(inputs) == 1 and not (inputs[0].is_dir() or output.is_dir())


def check_output_paths(
    photos: list[InputPhoto], output_directory: Path, compare: bool = False, suffix: str | None = None
) -> None:
    """Raise UserError if an output would replace an input or another output."""
    has_file_suffix = output_directory.suffix.lower() in {*SUFFIXES, *VIDEO_SUFFIXES}
    if not output_directory.is_dir() and (output_directory.exists() or has_file_suffix):
        raise UserError(f"-o must be a directory, or an image's name for one input file, got {output_directory}")
    source_ids = {_get_file_id(photo.path) for photo in photos} - {None}
    reserved: dict[str, tuple[InputPhoto, Path]] = {}
    for photo in photos:
        for path in _list_output_paths(photo, output_directory, compare, suffix):
            if _get_file_id(path) in source_ids:
                raise UserError(f"{path} is an input, which is never overwritten: pass another directory to -o")
            # Many file systems are case-insensitive. Only names from the same input directory are known to differ.
            first, first_path = reserved.setdefault(unicodedata.normalize("NFC", str(path)).casefold(), (photo, path))
            if first is not photo and (first_path == path or first.path.parent != photo.path.parent):
                conflict = f"{first.path} and {photo.path} would both be written to {path}"
                raise UserError(f"{conflict}: give each input a separate -o directory")


def _build_conflict_error(path: Path, source: Path) -> UserError:
    return UserError(
        f"{path} exists, and was not made from this {source} with these settings: add --overwrite, or change -o"
    )


def plan_jobs(
    photos: list[InputPhoto],
    output_directory: Path,
    get_settings: Callable[[InputPhoto], object],
    overwrite: bool,
    compare: bool = False,
    suffix: str | None = None,
) -> Plan:
    """Plan the missing outputs, and remove stale partial files. `check_output_paths` must have passed.

    `get_settings` returns everything but the input's content that determines a photo's result.
    """
    manifests, jobs, conflicts = ManifestReader(), [], []
    for photo in photos:
        paths = _list_output_paths(photo, output_directory, compare, suffix)
        digests = {path: compute_digest(get_settings(photo), index) for index, path in enumerate(paths)}
        existing_paths = [] if overwrite else [path for path in paths if os.path.lexists(path)]
        input_digest = compute_file_digest(photo.path) if existing_paths else None
        if input_digest is None:  # if the input is unreadable, its job reports why
            existing_paths = []
        if stale := [path for path in existing_paths if not manifests.is_recorded(path, input_digest, digests[path])]:
            conflicts.append(_build_conflict_error(stale[0], photo.path))
        elif existing_paths != paths:
            outputs = [None if path in existing_paths else Output(path, digests[path], overwrite) for path in paths]
            jobs.append(Job(photo, outputs[0], outputs[1] if compare else None, None if outputs[0] else paths[0]))
    for directory in {output_directory / photo.relative_path.parent for photo in photos} | {output_directory}:
        remove_partial_files(directory)
    return Plan(jobs, len(photos) - len(jobs) - len(conflicts), tuple(conflicts))


def plan_file_job(source: Path, path: Path, overwrite: bool, compare: bool = False) -> Plan:
    """Plan one output that the user has named. It has no manifest entry, so it is never skipped."""
    if is_video_path(source) and path.suffix.lower() != source.suffix.lower():
        raise UserError(f"a video keeps its container: end the output's name in {source.suffix}, got {path}")
    target = Output(path, None, overwrite)
    comparison = Output(path.with_name(path.name + COMPARISON_SUFFIX), None, overwrite) if compare else None
    for output in filter(None, (target, comparison)):
        if output.path.exists() and _get_file_id(output.path) == _get_file_id(source):
            raise UserError(f"{output.path} is the input itself: choose another name for the output")
        if os.path.lexists(output.path) and not overwrite:
            raise UserError(f"{output.path} already exists: add --overwrite, or choose another name")
    remove_partial_files(path.parent)
    return Plan([Job(InputPhoto(source, Path(source.name)), target, comparison)])


@contextlib.contextmanager
def open_output(output: Output, source: Path, input_digest: str | None) -> Iterator[BinaryIO]:
    """Write atomically. A file that another process has created since planning is kept, unless `output.overwrite`."""
    path, settings_digest = output.path, output.settings_digest
    try:
        with open_atomic(path, output.overwrite) as file:
            yield file
            file.flush()
            if settings_digest:
                record_output(path, Path(file.name), input_digest, settings_digest)
    except OSError as error:
        if not (isinstance(error, FileExistsError) and os.path.lexists(path)):
            raise UserError(f"cannot write {path}: {error.strerror or error}") from error
        if not (settings_digest and ManifestReader().is_recorded(path, input_digest, settings_digest)):
            raise _build_conflict_error(path, source) from None


def write_output(output: Output, content: bytes, source: Path, input_digest: str | None) -> None:
    with open_output(output, source, input_digest) as file:
        file.write(content)
