"""The engine's compiled mode, for many images of one size, such as a video's frames."""

import copy
import dataclasses
from typing import Literal

import torch
from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs
from adllie_model.runtime.acceleration import choose_tuning, store_channels_last
from adllie_model.runtime.compilation import CompiledModule
from adllie_model.runtime.cuda_graph import GraphedStep
from adllie_model.runtime.device import get_network_device, use_precision


class Accelerated:
    """Calls a copy of a network, on the network's device, with the optimizations of `train.fast`.

    Each new size is compiled again, which takes as long as thousands of images. `bf16=False` keeps float32.
    A call does not wait for the device, so it does not check that the result is finite.
    """

    def __init__(self, network: Backbone, fast: Literal["auto"] | bool = "auto", *, bf16: bool = True) -> None:
        self.device = get_network_device(network)
        tuning = choose_tuning(fast, self.device, module=network)
        self.tuning = dataclasses.replace(tuning, bf16=tuning.bf16 and bf16)
        network = copy.deepcopy(network).eval().requires_grad_(False)
        if self.tuning.channels_last:
            store_channels_last(network)
        self.forward = CompiledModule(network, network) if self.tuning.compiled else network
        self.graphed = (
            GraphedStep(self._run_batch, torch.cuda.Stream(self.device), 2) if self.tuning.cuda_graph else None
        )

    def _run_batch(self, batch: Outputs) -> Outputs:
        with use_precision(self.device, self.tuning.bf16):
            conditioning = {name: values for name, values in batch.items() if name != "image"}
            return {"image": self.forward(batch["image"], **conditioning).float()}

    @torch.no_grad()
    def __call__(self, image: Tensor, **conditioning: Tensor) -> Tensor:
        batch = {"image": image, **conditioning}
        if self.graphed:  # the next replay overwrites the graph's result
            return self.graphed(batch)["image"].clone()
        return self._run_batch({name: values.to(self.device) for name, values in batch.items()})["image"]
