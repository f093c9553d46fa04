"""Archives the files that a resume from `path.resume_state` makes stale, so that --auto_resume cannot select them."""

import contextlib
import itertools
import logging
import re
from pathlib import Path
from typing import Any

from adllie_arch.checkpoint_file import read_file
from adllie_arch.errors import UserError

_FILE_NAME_PATTERN = re.compile(r"(?:net_\w+_)?(\d+|latest|best)\.(?:state|pth)")


def _is_after(path: Path, label: str, iteration: int, has_later_files: bool) -> bool:
    if label == "best":
        with contextlib.suppress(UserError):
            return read_file(path).get("adllie", {}).get("best", {}).get("iter", 0) > iteration
    return int(label) > iteration if label.isdecimal() else has_later_files


def _list_stale_files(paths: dict[str, Any], iteration: int) -> list[Path]:
    """Return the files written after `iteration`, or all files if the resumed state belongs to another directory."""
    state_directory, model_directory = Path(paths["training_states"]), Path(paths["models"])
    labels = {
        path: match[1]
        for path in (*state_directory.glob("*.state"), *model_directory.glob("*.pth"))
        if (match := _FILE_NAME_PATTERN.fullmatch(path.name))
    }
    inputs = {
        Path(path).resolve()
        for key, path in paths.items()
        if path and key.startswith(("pretrain_network", "resume_state"))
    }
    is_same_run = any(path.resolve() in inputs for path, label in labels.items() if label == str(iteration))
    has_later_files = any(label.isdecimal() and int(label) > iteration for label in labels.values())
    return [
        path
        for path, label in labels.items()
        if path.resolve() not in inputs and (not is_same_run or _is_after(path, label, iteration, has_later_files))
    ]


def archive_stale_files(paths: dict[str, Any], iteration: int) -> None:
    """Move the stale states and checkpoints to `rollback_<n>/`, from which they can still be resumed."""
    if not (stale_files := _list_stale_files(paths, iteration)):
        return
    candidates = (Path(paths["experiments_root"], f"rollback_{number}") for number in itertools.count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    for path in stale_files:  # states first, so that a kill leaves no state without its checkpoint
        (archive_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(archive_directory / path.parent.name / path.name)
    logging.getLogger(__name__).warning(
        f"Resuming from iteration {iteration}: moved {len(stale_files)} superseded files to {archive_directory}."
    )
