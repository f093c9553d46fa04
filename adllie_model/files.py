"""Atomic file writes, and the removal of the partial files that killed processes leave."""

import contextlib
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PARTIAL_NAME = re.compile(r"\.[0-9a-f]+\.partial")

if sys.platform == "win32":

    @contextlib.contextmanager
    def _lock_new_file(path: Path) -> Iterator[None]:
        """Windows cannot unlink an open file, so it needs no lock."""
        yield

    def _unlink_if_unlocked(path: Path) -> None:
        path.unlink()

else:
    import fcntl

    @contextlib.contextmanager
    def _lock_new_file(path: Path) -> Iterator[None]:
        """Create `path` and hold its lock, which the kernel releases if the process is killed."""
        while True:
            with path.open("wb") as file:
                with contextlib.suppress(OSError):  # without lock support, no process can remove the file either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # else another process removed it before it was locked
                    yield
                    return

    def _unlink_if_unlocked(path: Path) -> None:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _link_exclusively(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # `target` exists, or the file system has no hard links, like a memory card's exFAT
        if os.path.lexists(target):
            raise FileExistsError(f"{target} already exists") from None
        source.replace(target)


@contextlib.contextmanager
def open_atomic(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file in the directory of `path`, and rename it to `path` if the block raises no exception.

    Without `overwrite`, raises FileExistsError if `path` exists by then.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with _lock_new_file(temporary_path):
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            (Path.replace if overwrite else _link_exclusively)(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of `open_atomic` that no live process is writing."""
    for path in directory.glob(".*.partial"):
        if _PARTIAL_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):
                _unlink_if_unlocked(path)
