import functools
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from adllie_arch import Defended, FourLLIEPlus
from adllie_arch.defence.defend import Wrapped
from adllie_model.losses import vgg
from adllie_model.plugin import builders
from adllie_model.runtime import acceleration
from adllie_model.runtime.acceleration import find_unverified_code
from adllie_model.runtime.compilation import CompiledModule
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS

RECIPES = sorted((Path(__file__).parents[2] / "options").glob("train_*_plus.yml"))


class StepCounter(nn.Module):
    step_count = 0

    def forward(self, image):
        self.step_count += 1
        return image * self.step_count


def observe(*arguments):
    """A hook."""


@pytest.fixture
def choose_cuda_tuning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(acceleration, "can_build_kernels", lambda device: True)
    return lambda fast, module: acceleration.choose_tuning(fast, torch.device("cuda"), module=module)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_shipped_recipe_is_captured(path, choose_cuda_tuning, monkeypatch):
    monkeypatch.setattr(vgg.VGGFeatures, "__init__", lambda self, *args, **kwargs: nn.Module.__init__(self))
    opt = yaml.safe_load(path.read_text())
    opt["network_g"].update(SMALL_NETWORK_OPTIONS.get(opt["network_g"]["type"].removesuffix("Plus"), {}))
    assert choose_cuda_tuning("auto", builders.build_objective(opt, builders.build_network(opt))).cuda_graph


def test_unknown_module_is_captured_only_on_request(choose_cuda_tuning):
    network = Defended(nn.Sequential(nn.Conv2d(3, 3, 1), StepCounter()), sites="0")
    tuning = choose_cuda_tuning("auto", network)
    assert tuning.compiled and not tuning.cuda_graph
    assert "no CUDA graph, as StepCounter" in str(tuning)
    assert choose_cuda_tuning(True, network).cuda_graph


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_forward_hook(functools.partial(observe)),
        lambda layer: layer.register_forward_pre_hook(observe),
        lambda layer: layer.register_full_backward_pre_hook(observe),
        lambda layer: layer.weight.register_hook(observe),
        lambda layer: setattr(layer, "forward", observe),
    ],
)
def test_a_users_hook_is_unverified(attach):
    network = FourLLIEPlus(nf=4)
    assert find_unverified_code(network) is None
    attach(network.conv_last)
    assert find_unverified_code(network) == "observe"


def test_compiled_step_counter_keeps_counting_and_stops_recompiling():
    network, graphs = Wrapped(nn.Sequential(nn.Conv2d(3, 3, 1), counter := StepCounter())), []
    counter.step_count = 0
    torch._dynamo.reset()
    compiled = CompiledModule(network, network, backend=lambda graph, inputs: graphs.append(graph) or graph)
    image, graph_counts = torch.rand(1, 3, 4, 4), []
    for step_count in range(1, 91):
        torch.testing.assert_close(compiled(image), network.network[0](image) * step_count)
        graph_counts.append(len(graphs))
    assert graph_counts[-10] == graph_counts[-1]
