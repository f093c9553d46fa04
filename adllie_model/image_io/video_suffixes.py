"""Recognizes videos by name, without importing PyAV."""

from pathlib import Path

_SUPPORTED_SUFFIXES = (".3gp", ".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mts", ".ts", ".webm")
_REMUX_SUFFIXES = (".flv", ".mpeg", ".mpg", ".mxf", ".ogv", ".vob", ".wmv")  # the reader names the remedy for these
VIDEO_SUFFIXES = frozenset(_SUPPORTED_SUFFIXES + _REMUX_SUFFIXES)


def is_video_path(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES
