"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each axis's gradient covariance. It suits short runs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def _multiply_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Contract each axis of `values` with the rows of its matrix. Each contraction moves the first axis to the end."""
    for matrix in matrices:
        values = torch.tensordot(values, matrix, ([0], [0]))
    return values


def _project_back(values: Tensor, bases: Sequence[Tensor]) -> Tensor:
    return _multiply_axes(values, [basis.T for basis in bases])


class SOAP(Optimizer):
    """Takes AdamW's keywords. Each basis advances by one power iteration every `basis_interval` steps."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        basis_interval: int = 10,
    ) -> None:
        if basis_interval < 1 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"basis_interval must be positive and betas in [0, 1), got {basis_interval} and {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"basis_interval": basis_interval})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = self._compute_direction(parameter.grad, self.state[parameter], group)
                    parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * direction)

    @staticmethod
    def _compute_direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        shape, (beta1, beta2) = gradient.shape, group["betas"]
        gradient = gradient.flatten(2) if gradient.ndim > 2 else gradient  # a kernel's positions share one axis
        rows = [gradient.movedim(axis, 0).reshape(side, -1) for axis, side in enumerate(gradient.shape)]
        covariances = [row @ row.T for row in rows]
        if not state:  # a basis fitted to this gradient would bias its update, so the first step only initializes
            bases = [torch.linalg.eigh(covariance.double())[1].flip(1).to(gradient) for covariance in covariances]
            mean, variance = gradient.new_zeros(2, *gradient.shape)
            state.update(step=0, mean=mean, variance=variance, covariances=covariances, bases=bases)
            return gradient.new_zeros(shape)
        state["step"] += 1
        step, bases, projected = state["step"], state["bases"], _multiply_axes(gradient, state["bases"])
        mean = state["mean"].lerp_(projected, 1 - beta1) / (1 - beta1**step)
        variance = state["variance"].lerp_(projected.square(), 1 - beta2) / (1 - beta2**step)
        for average, covariance in zip(state["covariances"], covariances, strict=True):
            average.lerp_(covariance, 1 - beta2)
        if step % group["basis_interval"] == 0:
            pairs = zip(state["covariances"], bases, strict=True)
            state["bases"] = [torch.linalg.qr(covariance @ basis)[0] for covariance, basis in pairs]
            state["mean"] = _multiply_axes(_project_back(state["mean"], bases), state["bases"])
        return _project_back(mean / (variance.sqrt() + group["eps"]), bases).reshape(shape)
