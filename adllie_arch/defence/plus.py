"""Turns a backbone into its Plus form, without touching its layers or its state-dict keys."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from adllie_arch.backbone import Backbone, Outputs, Site
from adllie_arch.defence.experts import DAMoE
from adllie_arch.defence.metering import attach_meter
from adllie_arch.defence.predictor import (
    CellPredictor,
    ConstantEstimate,
    NoisePredictor,
    estimate_in_tiles,
    unit_to_noise,
)
from adllie_arch.defence.routing import apply_block_hook, run_with_blocks
from adllie_arch.errors import UserError, suggest_alternative

PARTS = ("predictor", "gaussian", "poisson", "gate", "sft")  # the ablations of Table V
Without = Sequence[str] | str | None
Predictor = Literal["paper", "cells"]
_PREDICTORS = {"paper": NoisePredictor, "cells": CellPredictor}


class Defence(nn.Module):
    """The noise predictor, and one block for each site."""

    def __init__(self, sites: Sequence[Site], without: Without = None, predictor: Predictor = "paper") -> None:
        super().__init__()
        self.without = {part.casefold() for part in ([without] if isinstance(without, str) else without or ())}
        if unknown := self.without.difference(PARTS):
            raise UserError(f"without cannot contain '{min(unknown)}': {suggest_alternative(min(unknown), PARTS)}")
        if self.without >= {"gaussian", "poisson"}:
            raise UserError("without cannot contain both gaussian and poisson: use the plain network instead")
        if predictor not in _PREDICTORS:
            raise UserError(f"predictor cannot be '{predictor}': {suggest_alternative(predictor, _PREDICTORS)}")
        self.predictor = ConstantEstimate() if "predictor" in self.without else _PREDICTORS[predictor]()
        # At the bottleneck, downsampling has averaged shot noise into Gaussian noise.
        self.blocks = nn.ModuleList(
            DAMoE(site.channels, self.without | {"poisson"} if site.bottleneck else self.without) for site in sites
        )

    def compute_gate_weights(self, estimate: Tensor) -> list[Tensor]:
        """Return the (B, 2) Gaussian and Poisson weights of each gated site."""
        return [
            block.compute_gate_weights(estimate) for block in self.blocks if isinstance(block, DAMoE) and block.gate
        ]


class Plus(Backbone):
    """A mixin that precedes a backbone: `class FourLLIEPlus(Plus, FourLLIE)`. All new weights are under `defence.`.

    A call takes an optional `estimate`. Without one the network predicts its own and keeps it attached, so that the
    predictor learns under a trainer that has no loss for it. `without` names the `PARTS` that an ablation omits.

    `predictor="cells"` and `meter=True` are not in the paper. With a meter, a call also takes an optional `reading`.
    """

    has_defence = True

    def __init_subclass__(cls) -> None:
        if Plus in cls.__bases__:  # expose the plain network's keywords to help() and to option validation
            plain = inspect.signature(cls.__bases__[-1])
            plus_parameters = inspect.signature(Plus.__init__).parameters.values()
            keywords = [*plain.parameters.values(), *(p for p in plus_parameters if p.kind is p.KEYWORD_ONLY)]
            cls.__signature__ = plain.replace(parameters=sorted(keywords, key=lambda p: p.kind))  # type: ignore[attr-defined]

    def __init__(
        self, *args: Any, without: Without = None, predictor: Predictor = "paper", meter: bool = False, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        sites = self.sites()
        self.defence = Defence(sites, without, predictor)
        for index, site in enumerate(sites):
            self.get_submodule(site.module).register_forward_hook(functools.partial(apply_block_hook, index))
        if meter:
            attach_meter(self)

    @property
    def predicts_noise(self) -> bool:
        return "predictor" not in self.defence.without

    @property
    def uses_noise_estimate(self) -> bool:
        without = self.defence.without
        has_sft = without.isdisjoint({"poisson", "sft"})
        has_gate = without.isdisjoint({"poisson", "gaussian", "gate"})
        return has_sft or has_gate

    @property
    def supports_low_consistency(self) -> bool:
        return not isinstance(self.defence.predictor, CellPredictor)

    def estimate_noise(self, image: Tensor) -> Tensor:
        return self.defence.predictor(image)

    def describe_noise(self, estimates: Tensor) -> Outputs:
        weights = self.defence.compute_gate_weights(estimates)
        gate_weights = torch.stack(weights, 1) if weights else estimates[:, None][:, :0]
        return {"noise_parameters": unit_to_noise(estimates), "gate_weights": gate_weights}

    @torch.no_grad()
    def summarize_noise(self, estimates: Tensor) -> Outputs:
        """Return the geometric mean of (B, 2) estimates as k and sigma, and the mean weights of each gate."""
        summary = dict(zip(("noise/shot", "noise/read"), unit_to_noise(estimates.mean(0)), strict=True))
        for number, weights in enumerate(self.defence.compute_gate_weights(estimates), 1):
            summary[f"gate/{number}_gaussian"], summary[f"gate/{number}_poisson"] = weights.mean(0)
        return summary

    def get_unclipped_parameters(self) -> list[nn.Parameter]:
        return [*super().get_unclipped_parameters(), *self.defence.predictor.parameters()]

    def compute_array_conditioning(self, pixels: np.ndarray, to_batch: Callable[[np.ndarray], Tensor]) -> Outputs:
        return {"estimate": estimate_in_tiles(self.defence.predictor, pixels, to_batch)} if self.predicts_noise else {}

    def compute_conditioning(self, image: Tensor) -> Outputs:
        return {"estimate": self.defence.predictor(image)}

    def outputs(self, image: Tensor, **conditioning: Tensor) -> Outputs:
        estimate = conditioning.pop("estimate") if "estimate" in conditioning else self.defence.predictor(image)
        compute_outputs = super().outputs
        outputs = run_with_blocks(lambda: compute_outputs(image, **conditioning), self.defence.blocks, estimate)
        return {**outputs, "estimate": estimate, **self.describe_noise(estimate)} if self.predicts_noise else outputs
