"""Finds, verifies and loads the training state to resume from."""

import logging
from pathlib import Path
from typing import Any

from basicsr.utils import check_resume

from adllie_arch.checkpoint_file import read_file
from adllie_arch.errors import UserError
from adllie_model.plugin.builders import build_checkpoint_manager
from adllie_model.training.retention import CheckpointManager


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
