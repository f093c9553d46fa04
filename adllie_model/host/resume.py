"""Finds and loads the training state to resume from, and archives the files that a rollback makes stale."""

import contextlib
import itertools
import logging
import re
from pathlib import Path
from typing import Any

from basicsr.utils import check_resume

from adllie_arch.checkpoint_file import read_file
from adllie_arch.errors import UserError
from adllie_model.plugin.builders import build_checkpoint_manager
from adllie_model.training.retention import CheckpointManager

_FILE_NAME_PATTERN = re.compile(r"(?:net_\w+_)?(\d+|latest|best)\.(?:state|pth)")


def _load_latest_state(manager: CheckpointManager) -> tuple[Path, dict[str, Any]] | None:
    iterations = manager.list_iterations()
    for iteration in iterations:
        try:
            read_file(manager.get_checkpoint_path(iteration))
            state_path = manager.get_state_path(iteration)
            return state_path, read_file(state_path)
        except UserError as error:
            logging.getLogger(__name__).warning(f"Skipping iteration {iteration}: {error}")
    if iterations:
        raise UserError(f"no state in {manager.state_directory} can be read: omit --auto_resume to start a new run")
    return None


def load_resume_state(opt: dict[str, Any]) -> dict[str, Any] | None:
    """Return the state that --auto_resume or `path.resume_state` selects, and update `opt` to continue from it."""
    paths = opt["path"]
    opt.pop("resumed", None)  # present if the option file is an earlier run's resolved_options.yml
    path_and_state = _load_latest_state(build_checkpoint_manager(opt)) if opt["auto_resume"] else None
    is_automatic = path_and_state is not None
    if path_and_state and paths.get("resume_state"):
        logging.getLogger(__name__).warning(
            f"--auto_resume selects {path_and_state[0]}: omit it to use path.resume_state."
        )
    if path_and_state is None and paths.get("resume_state"):
        path_and_state = Path(paths["resume_state"]), read_file(Path(paths["resume_state"]))
    if path_and_state is None:
        return None
    path, state = path_and_state
    if "iter" not in state:
        raise UserError(f"{path} is not a training state: set path.resume_state to a file in training_states/")
    paths["resume_state"] = str(path)
    check_resume(opt, state["iter"])
    checkpoint_path = path.parent.parent / "models" / f"net_g_{state['iter']}.pth"
    # The state may belong to another run, and BasicSR searches only this run's directory.
    if checkpoint_path.is_file() and "network_g" not in (paths.get("ignore_resume_networks") or ()):
        paths["pretrain_network_g"] = str(checkpoint_path)
    # The same seed gives the same samples, also when the original run chose it at random.
    opt["manual_seed"] = state.get("adllie", {}).get("seed", opt["manual_seed"])
    opt["resumed"] = {"epoch": state["epoch"], "iter": state["iter"], "is_automatic": is_automatic}
    return state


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
