import copy
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from adllie_arch import NETWORKS
from adllie_arch.backbone import Backbone
from adllie_arch.layers.basic import ResidualBlock
from adllie_arch.layers.fft import make_hermitian
from adllie_arch.regions import apply_compiled, use_region_compiler
from adllie_model.runtime.compilation import CompiledModule
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS
from tests.training.test_step import build_seeded_objective, flatten_gradients, make_batch

SMALL = {"dim": 4, "num_blocks": [3, 0, 0, 0], "num_refinement_blocks": 2, "heads": [1, 1, 1, 1]}


class Chain(Backbone):
    compiles_by_region = True

    def __init__(self, blocks):
        super().__init__()
        self.blocks = torch.nn.Sequential(*blocks)

    def restore(self, image):
        for block in self.blocks:
            image = apply_compiled(block, image)
        return {"image": image}


@pytest.mark.parametrize("name", ["DMFourLLIEPlus", "FDNPlus", "RestormerPlus", "WaveMambaPlus", "CWNetPlus"])
def test_regions_cover_most_convolutions_of_a_deep_network(name):
    widths = {
        key: value for key, value in SMALL_NETWORK_OPTIONS[name.removesuffix("Plus")].items() if "blocks" not in key
    }
    network, depth, counts = NETWORKS[name](**widths).eval().requires_grad_(False), [], Counter()

    class ConvolutionCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts[bool(depth)] += function is torch.conv2d
            return function(*args, **kwargs or {})

    def track_depth(function):
        def call(*args, **kwargs):
            depth.append(function)
            result = function(*args, **kwargs)
            depth.pop()
            return result

        return call

    with use_region_compiler(track_depth), ConvolutionCounter():
        network(torch.rand(1, 3, 32, 32))
    assert network.compiles_by_region
    assert counts[True] > 5 * counts[False]


@pytest.mark.slow
def test_regional_compilation_matches_eager_traces_each_width_once_and_leaves_the_network_eager(opt):
    opt["network_g"] = {"type": "RestormerPlus", **SMALL}
    eager, compiled, graphs = build_seeded_objective(opt), build_seeded_objective(opt), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch._dynamo.reset()
    traced = CompiledModule(compiled, compiled.network, backend=backend)
    counts = []
    for iteration in (1, 2):
        results = [objective(make_batch(opt, iteration)) for objective in (eager, traced)]
        torch.testing.assert_close(*results)
        for total, _ in results:
            total.backward()
        counts.append(len(graphs))
    torch.testing.assert_close(flatten_gradients(compiled), flatten_gradients(eager))
    assert sum("layer_norm" in code for code in graphs) == 2  # five blocks, of two widths
    assert set(traced.parameters()) == set(compiled.parameters())  # for DDP
    for network in (compiled.network, copy.deepcopy(compiled.network)):
        network(torch.rand(1, 3, 24, 40))
    assert counts == [len(graphs)] * 2


def test_equal_blocks_share_one_graph():
    network, image, graphs = Chain([ResidualBlock(3) for _ in range(3)]), torch.rand(1, 3, 4, 4, requires_grad=True), []
    torch._dynamo.reset()
    compiled = CompiledModule(network, network, backend=lambda graph, inputs: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(image), network(image))
    assert len(graphs) == 1


def test_block_with_a_hook_does_not_reuse_another_blocks_graph():
    blocks = [ResidualBlock(3), ResidualBlock(3)]
    blocks[1].conv1.register_forward_hook(lambda module, inputs, output: output + 1)
    network, image = Chain(blocks), torch.rand(1, 3, 4, 4, requires_grad=True)  # as the second block's input does
    torch.testing.assert_close(CompiledModule(network, network, backend="eager")(image), network(image))


def test_private_compiler_settings_do_not_outlive_a_call():
    network, before = Chain([ResidualBlock(3)]), torch._dynamo.config.get_config_copy()
    CompiledModule(network, network, backend="eager")(torch.rand(1, 3, 4, 4))
    for name in ("optimize_ddp", "recompile_limit", "skip_nnmodule_hook_guards"):
        assert getattr(torch._dynamo.config, name) == before[name]
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"


@pytest.mark.parametrize("width", [1, 6, 7])
def test_compiled_make_hermitian_matches_eager(width):
    real, imag = torch.randn(2, 1, 2, 5, width // 2 + 1)
    traced = torch.compile(make_hermitian, backend="eager", fullgraph=True, dynamic=False)(real, imag, width)
    torch.testing.assert_close(traced, make_hermitian(real.clone(), imag.clone(), width))
