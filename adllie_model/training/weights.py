"""Loads a run's initial weights and writes its checkpoints. docs/formats.md describes the files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from adllie_arch.backbone import Backbone
from adllie_arch.checkpoint import has_defence_weights, load_weights, read_checkpoint
from adllie_arch.checkpoint_file import FORMAT
from adllie_arch.errors import UserError
from adllie_arch.loading import get_traceless_defaults, infer_traceless_options
from adllie_arch.user_modules import list_imported_modules
from adllie_model.files import open_atomic


@dataclass(frozen=True)
class InitialWeightsConfig:
    """The checkpoint files that a run starts from."""

    paths: tuple[str, ...]  # merged into one state dict
    key: str | None = None  # None selects "params" in training, and otherwise the EMA that training validates
    is_training: bool = True
    network_options: Mapping[str, Any] = field(default_factory=dict)  # the keywords that the network was built with


def _check_traceless_options(
    network: Backbone, options: Mapping[str, Any], saved_options: Mapping[str, Any], source: str
) -> None:
    """Raise UserError if a keyword that leaves the state dict unchanged differs from the one used in training."""
    defaults = get_traceless_defaults(type(network))
    trained = defaults | dict(saved_options) if saved_options else infer_traceless_options(network, options, source)
    for name, default in defaults.items():
        if name in trained and trained[name] != options.get(name, default):
            raise UserError(f"{source} was trained with {name} {trained[name]}: set network_g.{name} to that value")


def _check_sites(options: Mapping[str, Any], saved_options: Mapping[str, Any], source: str) -> None:
    """The experts' keys are numbered, so they would also load at other sites of the same widths."""

    def list_sites(names: Any) -> list[str]:
        return [names] if isinstance(names, str) else list(names or ())

    for name in ("bottleneck", "sites") if options.get("type") == saved_options.get("type") == "Defended" else ():
        if (sites := list_sites(saved_options.get(name))) != list_sites(options.get(name)):
            raise UserError(f"{source} was trained with {name} {sites}: set network_g.{name} to that value")


def load_initial_weights(network: Backbone, config: InitialWeightsConfig) -> str:
    """Load the weights into `network`, and return a message for the log."""
    source = " with ".join(config.paths)
    state, saved_options = read_checkpoint(*config.paths, key=config.key, prefer_ema=not config.is_training)
    if has_defence_weights(state):
        _check_sites({**config.network_options, **network.get_inferred_options()}, saved_options, source)
    is_plain = load_weights(network, state, source)
    _check_traceless_options(network, config.network_options, saved_options, source)
    if not is_plain:
        return f"Loaded {source}."
    if not network.meters_exposure:
        return f"Loaded {source}. They are plain weights, so the defence starts as the identity."
    if not config.is_training:
        raise UserError(f"{source} has no meter, and an untrained one would change its results: remove meter")
    return f"Loaded {source}. They are plain weights, so they must adapt to inputs that the meter has brightened."


def save_atomically(content: dict[str, Any], path: Path) -> None:
    """Call `torch.save`, leaving any earlier file at `path` intact if the write fails."""
    try:
        with open_atomic(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", error)
        raise UserError(f"cannot write {path} ({cause}): free some space, then resume") from error


def check_state_is_tensors(network: nn.Module) -> None:
    """Raise UserError before training if a checkpoint could not hold the network's state."""
    for name, value in network.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise UserError(
                f"the network's state '{name}' is a {type(value).__name__}, but checkpoints hold only tensors: "
                "store it in a buffer"
            )


def save_checkpoint(networks: Mapping[str, nn.Module], path: Path, **metadata: Any) -> None:
    """Save each network's state dict under its key. `metadata` goes into the `adllie` block, as built-in types."""
    if modules := list_imported_modules():  # only for an error message: loading never imports them
        metadata["imports"] = [Path(name).name for name in modules]
    content: dict[str, Any] = {
        key: {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
        for key, network in networks.items()
    }
    has_nan = any(value.isnan().any() for state in content.values() for value in state.values())
    # A buffer may be infinite, as an attention mask is.
    if has_nan or any(value.isinf().any() for network in networks.values() for value in network.parameters()):
        raise UserError(f"the weights are not finite, so {path.name} is not saved: resume with a lower learning rate")
    save_atomically({**content, "adllie": {"format": FORMAT, **json.loads(json.dumps(metadata))}}, path)
