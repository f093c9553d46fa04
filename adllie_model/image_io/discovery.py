"""Lists a directory tree. `adllie enhance` uses it, so it must not import OpenCV, which may require libGL."""

import os
from collections.abc import Iterator
from pathlib import Path

from adllie_arch.errors import UserError

COMPARISON_SUFFIX = ".compare.jpg"  # the suffix of the files that `enhance --compare` writes


def is_ignored_file(name: str) -> bool:
    return name.startswith(".") or name.endswith(COMPARISON_SUFFIX) or name in ("__MACOSX", "@eaDir")


def _walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    try:
        children = [child for child in os.scandir(directory) if not is_ignored_file(child.name)]
    except OSError as error:
        if directory.name == "lost+found":
            return
        raise UserError(f"cannot list {directory} ({error.strerror}): make it readable, or remove it") from None
    for child in children:
        if not child.is_dir():
            yield prefix + child.name
        elif (resolved_path := Path(child.path).resolve()) not in ancestors:  # a link to an ancestor is a cycle
            yield from _walk_directory(Path(child.path), f"{prefix}{child.name}/", ancestors | {resolved_path})


def list_files(root: Path) -> list[str]:
    """Return the sorted relative paths of all files under `root` that are not ignored. Links are followed."""
    return sorted(_walk_directory(root, "", frozenset([root.resolve(), *root.resolve().parents])))
