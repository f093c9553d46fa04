"""Recognizes videos, without importing PyAV."""

import contextlib
from pathlib import Path

_SUPPORTED_SUFFIXES = (".3gp", ".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mts", ".ts", ".webm")
_REMUX_SUFFIXES = (".flv", ".mpeg", ".mpg", ".mxf", ".ogv", ".vob", ".wmv")  # the reader names the remedy for these
VIDEO_SUFFIXES = frozenset(_SUPPORTED_SUFFIXES + _REMUX_SUFFIXES)


def is_video_path(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_video_file(path: Path) -> bool:
    """Like `is_video_path`, but False for text: TypeScript shares the suffixes of MPEG-TS."""
    with contextlib.suppress(OSError):  # the file's job reports it
        if path.suffix.lower() in (".ts", ".mts") and path.is_file():
            with path.open("rb") as file:
                return b"\0" in file.read(2**16)
    return is_video_path(path)
