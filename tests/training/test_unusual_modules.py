"""Third-party modules whose sizes, state or structure differ from those of the built-in networks."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from adllie_arch import defend, load_network, register_network
from adllie_arch.checkpoint import load_weights, read_state
from adllie_arch.defence.defend import as_backbone
from adllie_arch.errors import UserError
from adllie_arch.foreign_module import copy_module
from adllie_model.inference.onnx_export import export_network
from adllie_model.training.step import _update_ema
from adllie_model.training.weights import check_state_is_tensors, save_checkpoint

pytestmark = pytest.mark.usefixtures("isolated_imports")


class WindowNet(nn.Conv2d):
    """Requires at least two whole windows on each side. Its result is twice its input."""

    def __init__(self, window_size):
        super().__init__(3, 3, 1)
        self.window_size = window_size

    def forward(self, image):
        F.pad(F.pixel_unshuffle(image, self.window_size), (1, 1, 1, 1), "reflect")
        return 2 * image


class StatefulNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.arange(3), requires_grad=False)
        self.conv = nn.Conv2d(3, 3, 1)
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("grid", torch.zeros(1), persistent=False)

    def forward(self, image):
        self.grid, self.features = torch.zeros(image.shape[-1]), self.conv(image[:, self.order])
        return self.features + self.grid


class ParallelNet(nn.Module):
    """Has the keys of `nn.DataParallel`."""

    def __init__(self):
        super().__init__()
        self.module = nn.Conv2d(3, 3, 1)

    def forward(self, image):
        return self.module(image)


class PyramidNet(nn.Module):
    def forward(self, image):
        return [F.avg_pool2d(image, 2), image] if self.training else image


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([1, 2, 3, 6, 7, 8, 10, 12]), st.integers(1, 40), st.integers(1, 40))
def test_size_constraints_are_detected(window_size, height, width):
    network, image = as_backbone(WindowNet(window_size)), torch.rand(1, 3, height, width)
    assert (network.size_multiple, network.min_size) == (window_size, 2 * window_size)
    torch.testing.assert_close(network(image), 2 * image)


def test_unsupported_size_multiple_names_the_attribute():
    with pytest.raises(UserError, match="attribute size_multiple"):
        as_backbone(WindowNet(11))


def test_instance_and_spectral_normalization_export_for_any_size():
    module = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 1)), nn.InstanceNorm2d(3))
    assert export_network(as_backbone(module))[1] < 1e-3


def test_training_outputs_of_a_nested_module_have_targets():
    inner = nn.Sequential(nn.BatchNorm2d(3), PyramidNet())
    network, image = as_backbone(inner), torch.rand(1, 3, 8, 8)
    assert network.targets(image, image)["output_0"].shape == (1, 3, 4, 4)
    assert inner[0].num_batches_tracked == 0


def test_defend_copies_a_module_with_stored_features():
    module, image = StatefulNet(), torch.rand(1, 3, 8, 8)
    expected = module(image)
    torch.testing.assert_close(defend(module, "conv")(image), expected)
    assert module.features.grad_fn is not None


def test_lazy_module_is_initialized():
    assert as_backbone(nn.Sequential(nn.LazyConv2d(3, 1))).state_dict()["0.weight"].shape == (3, 3, 1, 1)


def test_ema_copies_integer_parameters_and_skips_caches():
    network = StatefulNet()
    ema = copy_module(network)
    network(torch.rand(1, 3, 4, 4))
    ema(torch.rand(1, 3, 6, 6))
    expected_bias = network.conv.bias.detach() + 0.25
    network.order.data, network.conv.bias.data = network.order.flip(0), network.conv.bias + 1
    _update_ema(ema, network, torch.tensor(0.25))
    assert ema.order.tolist() == [2, 1, 0] and len(ema.grid) == 6
    torch.testing.assert_close(ema.conv.bias, expected_bias)


def test_checkpoint_accepts_an_infinite_buffer_but_not_an_infinite_parameter(tmp_path):
    save_checkpoint({"params": (network := StatefulNet())}, tmp_path / "net.pth")
    assert read_state(tmp_path / "net.pth")["mask"][1] == -math.inf
    network.conv.bias.data[0] = math.inf
    with pytest.raises(UserError, match="not finite"):
        save_checkpoint({"params": network}, tmp_path / "net.pth")


def test_network_with_a_wrapper_prefix_loads_its_own_checkpoint(tmp_path):
    register_network(ParallelNet)
    trained, image, path = as_backbone(ParallelNet()), torch.rand(1, 3, 8, 8), tmp_path / "net.pth"
    save_checkpoint({"params": trained}, path, network={"type": "ParallelNet"})
    torch.testing.assert_close(load_network(path)(image), trained(image))
    plus = load_network(path, plus=True, sites="module")
    torch.testing.assert_close(plus(image), trained(image))
    save_checkpoint({"params": plus}, path)
    load_weights(restored := defend(ParallelNet(), "module"), read_state(path))
    torch.testing.assert_close(restored.state_dict(), plus.state_dict())


def test_state_that_a_checkpoint_cannot_restore_is_rejected():
    class ExtraStateNet(ParallelNet):
        def get_extra_state(self):
            return {"version": 1}

    with pytest.raises(UserError, match="'_extra_state' is a dict"):
        check_state_is_tensors(ExtraStateNet())
    module = ParallelNet()
    module.defence = copy.deepcopy(module.module)
    with pytest.raises(UserError, match="submodule named 'defence'"):
        as_backbone(module)


def test_site_list_is_truncated_with_outer_modules_first():
    module = nn.Sequential(nn.Sequential(*(nn.Identity() for _ in range(100))), nn.Conv2d(3, 3, 1))
    with pytest.raises(UserError, match=r"from 0 \(3 channels\), 1 \(3 channels\), 0\.0 .* and 62 more$"):
        defend(module, sites="missing")
