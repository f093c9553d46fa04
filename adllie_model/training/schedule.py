"""Learning-rate schedules. Each is a pure function of the step, so there is no state to save or restore.

A schedule maps the base rate, the number of steps already taken and the length of the run to a rate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import NonNegativeInt

from adllie_arch.errors import UserError
from adllie_model.options import Count, NonNegative

Schedule = Callable[[float, int, int], float]


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class MultiStepSchedule:
    """Multiplies the rate by `gamma` at each milestone since the last restart."""

    milestones: tuple[NonNegativeInt, ...]
    gamma: NonNegative = 0.1
    restarts: tuple[NonNegativeInt, ...] = (0,)
    restart_weights: tuple[NonNegative, ...] = (1.0,)

    def __post_init__(self) -> None:
        if len(self.restarts) != len(self.restart_weights):
            raise UserError("restarts and restart_weights differ in length: give one weight for each")

    def __call__(self, base_rate: float, step: int, step_count: int) -> float:
        past_restarts = [
            restart for restart in zip(self.restarts, self.restart_weights, strict=True) if restart[0] <= step
        ]
        last_restart, weight = max(past_restarts, default=(-1, 1.0))
        return base_rate * weight * self.gamma ** sum(last_restart < milestone <= step for milestone in self.milestones)


@dataclass(frozen=True)
class CyclicCosineSchedule:
    """Half a cosine for each period. It rises if `eta_mins` exceeds the base rate. The last value persists."""

    periods: tuple[Count, ...]
    restart_weights: tuple[NonNegative, ...] = (1.0,)
    eta_mins: tuple[NonNegative, ...] = (0.0,)

    def __post_init__(self) -> None:
        if not 0 < len(self.periods) == len(self.restart_weights) == len(self.eta_mins):
            raise UserError("periods, restart_weights and eta_mins differ in length: give one entry for each period")

    def __call__(self, base_rate: float, step: int, step_count: int) -> float:
        for period, weight, end in zip(self.periods, self.restart_weights, self.eta_mins, strict=True):
            if step <= period:
                return _interpolate_cosine(end + weight * (base_rate - end), end, step / period)
            step -= period
        return self.eta_mins[-1]


def build_restart_cosine_schedule(
    periods: tuple[Count, ...], restart_weights: tuple[NonNegative, ...] = (1.0,), eta_min: NonNegative = 0.0
) -> Schedule:
    """Half a cosine for each period, each down to `eta_min`."""
    return CyclicCosineSchedule(periods, restart_weights, (eta_min,) * len(periods))


@dataclass(frozen=True)
class CosineSchedule:
    """PyTorch's CosineAnnealingLR, by default over the whole run."""

    T_max: Count | None = None
    eta_min: NonNegative = 0.0

    def __call__(self, base_rate: float, step: int, step_count: int) -> float:
        return _interpolate_cosine(base_rate, self.eta_min, step / (self.T_max or step_count))


@dataclass(frozen=True)
class LinearSchedule:
    """Decays to zero at the end of the run."""

    def __call__(self, base_rate: float, step: int, step_count: int) -> float:
        return base_rate * (1 - step / step_count)


SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "MultiStepLR": MultiStepSchedule,
    "MultiStepRestartLR": MultiStepSchedule,
    "CosineAnnealingRestartLR": build_restart_cosine_schedule,
    "CosineAnnealingRestartCyclicLR": CyclicCosineSchedule,
    "TrueCosineAnnealingLR": CosineSchedule,
    "LinearLR": LinearSchedule,
}
