"""`logger.wandb`, which mirrors the TensorBoard log to Weights & Biases."""

import importlib
import importlib.util
from typing import Any

from basicsr.utils import get_root_logger

from adllie_arch.errors import UserError
from adllie_model.options import parse_block


def validate_wandb_options(opt: dict[str, Any]) -> None:
    if parse_block(opt["logger"].get("wandb"), "logger.wandb").get("project") is None or "debug" in opt["name"]:
        return
    if opt["logger"].get("use_tb_logger") is not True:
        raise UserError("logger.wandb mirrors the TensorBoard log: set logger.use_tb_logger to true")
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # without an origin, it is wandb's output directory
        raise UserError("logger.wandb needs wandb: run `pip install wandb`, or remove the block")


def start_wandb_run(original_function: Any, opt: dict[str, Any]) -> None:
    """Replaces the runner's `init_wandb_logger`. Without `resume_id`, wandb generates the id."""
    if opt["rank"] != 0:
        return
    wandb, options = importlib.import_module("wandb"), opt["logger"]["wandb"]
    resume_arguments = {"id": options["resume_id"], "resume": "allow"} if options.get("resume_id") else {}
    try:
        run = wandb.init(
            name=opt["name"], config=opt, project=options["project"], sync_tensorboard=True, **resume_arguments
        )
    except wandb.Error as error:
        raise UserError(f"wandb cannot start ({error}): run `wandb login`, or set WANDB_MODE=offline") from None
    get_root_logger().info(f"Logging to wandb, with id {run.id} in project {options['project']}.")
