"""The training state, which a resume needs in addition to the weights. docs/formats.md describes it."""

from collections.abc import Mapping
from typing import Any

from adllie_arch.backbone import Outputs
from adllie_arch.checkpoint_file import FORMAT
from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.training.step import TrainingStep


def _get_loss_parameters(step: TrainingStep) -> Outputs:
    """Return the trainable parameters of the losses, such as AMD's eta."""
    parameters = step.objective.named_parameters()
    return {
        name: value.detach() for name, value in parameters if value.requires_grad and not name.startswith("network.")
    }


def capture_state(step: TrainingStep, epoch: int, iteration: int, seed: int | None) -> dict[str, Any]:
    metadata: dict[str, Any] = {"format": FORMAT, "seed": seed}
    metadata |= {"losses": _get_loss_parameters(step), "skips": step.guard.get_counts()}
    if step.frozen.names:
        metadata["frozen"] = step.frozen.names
    if selector := step.get_kernel_selector():
        metadata["kernels"] = selector.get_choices()
    optimizer_states = [step.optimizer.state_dict()]
    return {"epoch": epoch, "iter": iteration, "optimizers": optimizer_states, "schedulers": [], "adllie": metadata}


def restore_state(step: TrainingStep, state: Mapping[str, Any]) -> None:
    metadata = state.get("adllie", {})
    if changed := set(metadata.get("frozen", ())).symmetric_difference(step.frozen.names):
        names = format_truncated_list(sorted(changed), 2)
        raise UserError(
            f"the state was saved with another train.freeze, which differs in {names}: "
            "restore it, or start a new run with the checkpoint as path.pretrain_network_g"
        )
    step.load_optimizer_state(state["optimizers"][0])
    if selector := step.get_kernel_selector():
        selector.repeat_choices(metadata.get("kernels", {}))
    step.guard.set_counts(**metadata.get("skips", {}))
    for name, value in _get_loss_parameters(step).items():
        if name not in metadata.get("losses", {}):
            raise UserError(f"the state was saved without {name}: restore its losses, or start a new run")
        value.copy_(metadata["losses"][name])
