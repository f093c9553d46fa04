"""The graph rewrite on a CPU, where each operator runs its definition in place of its kernel."""

import contextlib
import copy
import math
from collections import Counter

import pytest
import torch
from torch import nn
from torch._inductor import decomposition
from torch._inductor.compile_fx import compile_fx

from adllie_arch.layers.attention import compute_inner_products
from adllie_arch.layers.basic import build_depthwise_conv, conv
from adllie_arch.layers.fourier import FourierBlock
from adllie_arch.triton_support import compute_relative_error
from adllie_model.runtime.acceleration import store_channels_last

pytest.importorskip("triton")
from adllie_model.runtime import kernel_rewrite, kernel_selection
from adllie_model.runtime.kernels import definitions, dense, partial_sums

OPERATORS = [
    "convolve_dense",
    "convolve_depthwise",
    "convolve_relu",
    "differentiate_dense_weight",
    "differentiate_depthwise",
    "invert_spectrum",
    "multiply_split_k",
]


class Network(nn.Module):
    """Has every pattern, and an activation that must not be fused as its input has another user."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 8, 3, stride=2), nn.LeakyReLU(0.1), conv(8, 8, 3), nn.LeakyReLU(0.2, True))
        self.wide = nn.Sequential(conv(8, 72, 1), conv(72, 72, 1), nn.ReLU(), conv(72, 8, 1, bias=False), nn.ReLU())
        self.shared, self.fourier, self.spatial = conv(8, 8, 3), FourierBlock(8), build_depthwise_conv(8)

    def forward(self, image):
        features = self.shared(self.wide(self.stem(image)))
        features = self.spatial(self.fourier(nn.functional.leaky_relu(features, 0.1) + features))
        return compute_inner_products(features, features.flip(1))


@pytest.fixture
def compile_with_rewrite(monkeypatch, tmp_path):
    """Return a function that compiles a network up to code generation, and gives it with its operator counts."""
    monkeypatch.setattr(kernel_rewrite, "_has_kernels", lambda device: True)
    monkeypatch.setattr(decomposition, "is_gpu", lambda device: True)  # separates the gradients of biases
    library = torch.library.Library("adllie", "FRAGMENT")
    for name in OPERATORS:
        library.impl(name, getattr(definitions, name), "CPU")

    def compile_network(network, select_calls=None, choices=None):
        rewrite, counts = kernel_rewrite.KernelRewrite(), Counter()
        rewrite.selector.path = tmp_path / "kernels.json"
        rewrite.selector.repeat_choices(choices or {})
        if select_calls:
            rewrite.selector.select_calls = select_calls

        def interpret_graph(graph, inputs, **options):
            for node in graph.graph.nodes:
                counts[name := getattr(node.target, "_opname", None)] += 1
                if name in ("sum", "mean"):
                    strides = [node.args[0].meta["val"].stride(axis) for axis in sorted(node.args[1])]
                    counts["ordered_reduction" if strides == sorted(strides)[::-1] else "strided_reduction"] += 1
                if name == "convolve_dense" and node.args[6] != 1:
                    counts["fused_activation" if node.args[7] is None else "fused_activation_gradient"] += 1
            return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

        options = {"joint_custom_pre_pass": rewrite, "fx_graph_cache": False}
        torch._dynamo.reset()
        return counts, torch.compile(
            network, backend=lambda *graph: compile_fx(*graph, interpret_graph, config_patches=options)
        )

    with torch._functorch.config.patch(enable_autograd_cache=False, backward_pass_autocast="off"):
        yield compile_network
    library._destroy()


def assert_matches_eager(network, compiled, bf16=False, device="cpu"):
    store_channels_last(network)
    eager, results = copy.deepcopy(network), []
    image = torch.rand(2, 3, 128, 128, device=device).contiguous(memory_format=torch.channels_last)
    for module, forward in ((eager, eager), (network, compiled)):
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            output = forward(image)
        results.append([output, *torch.autograd.grad(output.square().sum(), list(module.parameters()))])
    assert compute_relative_error(*results) < (0.05 if bf16 else 1e-3)


@pytest.mark.parametrize("bf16", [pytest.param(False, marks=pytest.mark.slow), True])
def test_rewriting_every_pattern_keeps_the_output_and_the_gradients(compile_with_rewrite, bf16):
    counts, compiled = compile_with_rewrite(network := Network(), set)
    assert_matches_eager(network, compiled, bf16)
    assert all(counts[name] for name in OPERATORS), counts
    assert (counts["convolution"], counts["convolution_backward"]) == (0, 1)  # the wide layer's
    assert counts["fused_activation"] == 5  # two in the stem, the last ReLU, and two in the spectrum
    assert counts["fused_activation_gradient"] == 6  # those, and the wide layer's ReLU


def test_reductions_over_a_channels_last_map_read_it_in_memory_order(compile_with_rewrite):
    class Gated(nn.Sequential):
        def forward(self, image):
            features = self[0](image)
            return (features * features.abs().mean((1, 2, 3), keepdim=True)).sum((1, 3))

    counts, compiled = compile_with_rewrite(network := Gated(conv(3, 8, 3)), set)
    assert_matches_eager(network, compiled)
    assert (counts["ordered_reduction"], counts["strided_reduction"]) == (3, 0)


@pytest.mark.slow
def test_a_rejected_call_leaves_its_gradient_to_pytorch(compile_with_rewrite):
    def select_weight_gradients(calls):
        return {call for call in calls if call.operator is dense.differentiate_dense_weight}

    counts, compiled = compile_with_rewrite(network := Network(), select_weight_gradients)
    assert_matches_eager(network, compiled)
    assert {name for name in OPERATORS if counts[name]} == {"differentiate_dense_weight"}


class Branches(nn.Module):
    """Its convolutions share one output gradient."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([conv(3, 8, 1), conv(3, 8, 3), conv(3, 8, 5, bias=False)])

    def forward(self, image):
        first, second, third = (branch(image) for branch in self.branches)
        return first + second + third


@pytest.mark.parametrize("sizes", [{3}, {1, 3, 5}])
def test_convolutions_that_share_a_gradient_are_replaced_independently(compile_with_rewrite, sizes):
    def select_by_size(calls):
        return {
            call for call in calls if call.operator is dense.differentiate_dense_weight and call.arguments[2] in sizes
        }

    counts, compiled = compile_with_rewrite(network := Branches(), select_by_size)
    assert_matches_eager(network, compiled, bf16=True)
    assert (counts["differentiate_dense_weight"], counts["convolution_backward"]) == (len(sizes), 3 - len(sizes))
    assert counts["sum"] == len({1, 3} - sizes)  # the biases that no kernel computes


def test_a_kernel_that_drops_nan_is_detected():
    assert kernel_selection._propagates_nan(kernel_selection.Call(torch.relu, ()), [torch.ones(2, 2)])
    assert not kernel_selection._propagates_nan(kernel_selection.Call(torch.nan_to_num, ()), [torch.ones(2, 2)])


def test_the_relative_error_is_that_of_the_worst_tensor_and_infinite_for_nan():
    expected = [torch.full((4,), 2.0), torch.ones(3), torch.empty(0)]
    actual = [expected[0] + 0.1, expected[1] + 0.2, torch.empty(0)]
    assert compute_relative_error(actual, expected) == pytest.approx(0.2)
    assert compute_relative_error(torch.tensor([math.nan]), torch.ones(1)) == math.inf


@pytest.fixture
def select_product(compile_with_rewrite, monkeypatch):
    """Return a function that tells if the product kernel is used, given its time and its definition's scale."""
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for module in (dense, partial_sums):  # compiling for a card needs its driver
        monkeypatch.setattr(module, "launch_kernel", lambda *arguments, **options: None)

    def select(kernel_ms, scale=1, choices=None):
        def measure_milliseconds(function, arguments):
            return kernel_ms if function is dense.multiply_split_k else 1

        monkeypatch.setattr(kernel_selection, "measure_milliseconds", measure_milliseconds)
        monkeypatch.setattr(definitions, "multiply_split_k", lambda left, right: scale * left @ right)
        counts, compiled = compile_with_rewrite(lambda x: x.T @ x, choices=choices)
        x, random_state = torch.ones(4096, 8), torch.get_rng_state()
        assert compiled(x).eq(4096).all()
        assert torch.equal(torch.get_rng_state(), random_state)
        return bool(counts["multiply_split_k"])

    return select


@pytest.mark.parametrize(("scale", "kernel_ms", "is_selected"), [(1, 0.5, True), (1.01, 0.5, False), (1, 2, False)])
def test_a_call_is_selected_only_if_equal_and_faster(select_product, scale, kernel_ms, is_selected):
    assert select_product(kernel_ms, scale) == is_selected


def test_recorded_choices_outlast_other_timings_but_not_a_wrong_result(select_product, tmp_path):
    assert select_product(kernel_ms=0.5)
    assert select_product(kernel_ms=2)  # the stored comparison
    choices = kernel_selection.KernelSelector(tmp_path / "kernels.json").get_choices()
    for scale, is_selected in ((1, True), (1.01, False)):
        (tmp_path / "kernels.json").unlink()  # as on another machine
        assert select_product(2, scale, choices) == is_selected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("bf16", [False, True])
def test_on_a_gpu_the_selected_kernels_keep_the_output_and_the_gradients(monkeypatch, tmp_path, bf16):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network, rewrite = Network().cuda(), kernel_rewrite.KernelRewrite()
    rewrite.selector.path = tmp_path / "kernels.json"
    with torch.compiler.config.patch(force_disable_caches=True):
        compiled = torch.compile(network, options={"joint_custom_pre_pass": rewrite})
        assert_matches_eager(network, compiled, bf16, "cuda")
    assert any(rewrite.selector.get_choices().values())
