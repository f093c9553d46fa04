"""Builds SOAP or any optimizer of `torch.optim` from its option block, and loads its saved state."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from adllie_arch.errors import UserError, summarize_error
from adllie_model.options import NonNegative, look_up_entry, reject_unknown_keys, validate_value
from adllie_model.runtime.acceleration import Tuning
from adllie_model.training.soap import SOAP

_KEY_PATH = "train.optim_g"
_OPTIMIZERS: dict[str, Any] = {
    name: entry
    for name, entry in vars(torch.optim).items()
    if isinstance(entry, type) and issubclass(entry, Optimizer) and entry is not Optimizer
} | {"SOAP": SOAP}
_UNSUPPORTED_REASONS = {
    "LBFGS": "it evaluates the loss several times in a step",
    "SparseAdam": "it takes only sparse gradients",
}
RESERVED_KEYWORDS = {"params", "fused", "capturable", "foreach", "differentiable"}  # set by `build_optimizer`


def _validate_keywords(optimizer_class: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the values to PyTorch's annotated types. None removes a key, such as a recipe's `betas`."""
    keywords = {key: value for key, value in keywords.items() if value is not None}
    parameters = inspect.signature(optimizer_class).parameters
    reject_unknown_keys(keywords, parameters.keys() - RESERVED_KEYWORDS, _KEY_PATH)
    annotations = {
        key: Any if entry.annotation is entry.empty else entry.annotation for key, entry in parameters.items()
    }
    return {key: validate_value(annotations[key], value, f"{_KEY_PATH}.{key}") for key, value in keywords.items()}


@dataclass(frozen=True, init=False)
class OptimizerConfig:
    """The `train.optim_g` block: SOAP or a class of `torch.optim`, the base learning rate, and its keywords."""

    type: str
    lr: float
    keywords: Mapping[str, Any]

    def __init__(self, type: str, lr: NonNegative, **keywords: Any) -> None:
        if type in _UNSUPPORTED_REASONS:
            raise UserError(f"{_KEY_PATH}.type cannot be '{type}', as {_UNSUPPORTED_REASONS[type]}: choose another")
        supported = {name: entry for name, entry in _OPTIMIZERS.items() if name not in _UNSUPPORTED_REASONS}
        optimizer_class = look_up_entry(type, supported, f"{_KEY_PATH}.type")
        vars(self).update(type=type, lr=lr, keywords=_validate_keywords(optimizer_class, keywords))
        self.probe_state_keys()

    @property
    def supports_device_skip(self) -> bool:
        """True if the optimizer can skip a step without host synchronization, which a CUDA graph requires.

        Fused SGD does not qualify: if its first step is skipped, its momentum buffers stay uninitialized.
        """
        return {"fused", "capturable"} <= inspect.signature(_OPTIMIZERS[self.type]).parameters.keys()

    def create_optimizer(self, parameters: Sequence[Tensor], **overrides: Any) -> Optimizer:
        try:
            return _OPTIMIZERS[self.type](parameters, **{"lr": self.lr, **self.keywords, **overrides})
        except ValueError as error:
            remedy = "correct its keywords, or choose another type"
            raise UserError(f"{_KEY_PATH} is invalid ({summarize_error(error)}): {remedy}") from error

    def probe_state_keys(self) -> list[set[str]]:
        """Step small parameters and return each one's state keys. Raises UserError if a result is not finite."""
        # The zeros stand for the layers before an expert's zero-initialized last layer, which start with no gradient.
        gradients = [torch.eye(2, device="cpu")]
        if self.type == "Adafactor":  # factors the moments of matrices only
            gradients.append(gradients[0][0])
        parameters = [torch.ones_like(gradient, requires_grad=True) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer = self.create_optimizer(parameters, lr=1e-3)
        optimizer.step()
        if not all(parameter.isfinite().all() for parameter in parameters):
            raise UserError(f"{_KEY_PATH} gives non-finite weights with {self.keywords}: use finite values and eps > 0")
        return [set(optimizer.state[parameter]) for parameter in parameters]


def build_optimizer(parameters: Sequence[nn.Parameter], config: OptimizerConfig, tuning: Tuning) -> Optimizer:
    """Return the optimizer. One that `supports_device_skip` is fused on a GPU, on the eager path too."""
    overrides: dict[str, Any] = {}
    if config.supports_device_skip and parameters[0].is_cuda:
        overrides.update(fused=True)
    if config.supports_device_skip and tuning.fused_optimiser:
        rate = torch.tensor(float(config.lr), device=parameters[0].device)  # can change between replays of a graph
        overrides.update(lr=rate, fused=True, capturable=tuning.cuda_graph)
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    return config.create_optimizer(parameters, **overrides)


def _match_layout(value: Any, parameter: Tensor) -> Any:
    """A fused optimizer needs each moment laid out in memory like its parameter."""
    is_moment = isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
    return torch.empty_like(parameter).copy_(value) if is_moment else value


def load_optimizer_state(optimizer: Optimizer, config: OptimizerConfig, saved: Mapping[str, Any]) -> None:
    """Load the saved moments but keep this run's hyperparameters, so that a run can resume on either path."""
    parameters = optimizer.param_groups[0]["params"]
    expected_keys = config.probe_state_keys()
    has_same_keys = all(set(entry) in expected_keys for entry in saved["state"].values())
    if len(saved["param_groups"][0]["params"]) != len(parameters) or not has_same_keys:
        raise UserError("the state was saved with another network, loss or optimizer: restore them, or start a new run")
    state = {
        index: {key: _match_layout(value, parameters[index]) for key, value in entry.items()}
        for index, entry in saved["state"].items()
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
