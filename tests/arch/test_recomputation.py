import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from adllie_arch import Defended, RetinexFormerPlus
from adllie_arch.errors import UserError
from tests.arch.fill import fill_weights

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
both_modes = pytest.mark.parametrize("use_reentrant", [True, False])


class CheckpointedNetwork(nn.Module):
    """`use_reentrant` None disables checkpointing. The second segment is nested in another."""

    def __init__(self):
        super().__init__()
        self.use_reentrant = None
        self.head, self.tail = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1)
        self.first, self.second = (nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()) for _ in range(2))

    def run_segment(self, function, features):
        if self.use_reentrant is None:
            return function(features)
        return checkpoint(function, features, use_reentrant=self.use_reentrant)

    def forward(self, image):
        features = self.run_segment(self.first, self.head(image))
        return self.tail(self.run_segment(lambda x: self.run_segment(self.second, x.sin()), features))


def build_network_pair(use_reentrant, **options):
    reference = Defended(CheckpointedNetwork(), sites=["first.0", "second.0"], bottleneck="head", **options).double()
    fill_weights(reference.defence, 1.0)
    network = copy.deepcopy(reference)
    network.network.use_reentrant = use_reentrant
    return reference, network


def compute_gradients(network, compute_loss):
    torch.manual_seed(1)
    compute_loss(network, *torch.rand(2, 2, 3, 8, 8, dtype=torch.float64)).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters() if parameter.grad is not None}


def compute_single_loss(network, image, other):
    return network(image).square().sum()


def compute_retained_loss(network, image, other):
    loss = network(image).square().sum()
    loss.backward(retain_graph=True)
    return loss


LOSSES = {
    "single_call": compute_single_loss,
    "two_calls": lambda network, image, other: (network(image) * network(other / 9)).sum(),
    "chained_calls": lambda network, image, other: network(network(image)).square().sum(),
    "direct_call": lambda network, image, other: (network.network(other) * network(image)).sum(),
    "in_place": lambda network, image, other: network(image).mul_(other).sum(),
    "fixed_estimate": lambda network, image, other: network(image, estimate=other[:, :2, 0, 0]).square().sum(),
    "outer_checkpoint": lambda network, image, other: checkpoint(network, image, use_reentrant=False).square().sum(),
    "retained_graph": compute_retained_loss,
}


@both_modes
@pytest.mark.parametrize("name", LOSSES)
def test_checkpointing_preserves_all_gradients(use_reentrant, name):
    expected, actual = (compute_gradients(network, LOSSES[name]) for network in build_network_pair(use_reentrant))
    assert expected["defence.blocks.2.poisson.conv1.weight"].any()
    assert ("defence.predictor.features.0.weight" in expected) == (name != "fixed_estimate")
    torch.testing.assert_close(actual, expected)


@both_modes
def test_experts_train_in_a_frozen_network(use_reentrant):
    networks = build_network_pair(use_reentrant)
    for network in networks:
        network.network.requires_grad_(False)
        network.defence.blocks[0].requires_grad_(False)
        network.defence.predictor.requires_grad_(False)
    torch.testing.assert_close(*(compute_gradients(network, compute_single_loss) for network in networks))


@both_modes
def test_checkpointed_network_compiles_as_one_graph(use_reentrant):
    reference, network = build_network_pair(use_reentrant)
    torch._dynamo.reset()
    network.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(*(compute_gradients(module, compute_single_loss) for module in (reference, network)))


def test_built_in_network_supports_a_checkpointed_submodule():
    reference = RetinexFormerPlus(n_feat=4, num_blocks=[1, 1, 1]).double()
    fill_weights(reference.defence, 1.0)
    network = copy.deepcopy(reference)
    denoiser = network.body[0].denoiser
    denoiser.forward = lambda *inputs: checkpoint(type(denoiser).forward, denoiser, *inputs, use_reentrant=True)
    torch.testing.assert_close(*(compute_gradients(module, compute_single_loss) for module in (reference, network)))


def test_functional_gradient_equals_autograd():
    network, image = build_network_pair(None)[0], torch.rand(1, 3, 8, 8, dtype=torch.float64)
    gradient = torch.func.grad(lambda tensor: network(tensor).sum())(image)
    torch.testing.assert_close(gradient, torch.autograd.grad(network(image.requires_grad_()).sum(), image)[0])


def test_direct_call_after_autograd_grad_skips_the_experts():
    _, network = build_network_pair(False)
    image = torch.rand(1, 3, 8, 8, dtype=torch.float64)
    expected = network.network(image)
    torch.autograd.grad(network(image).sum(), list(network.defence.blocks.parameters()))
    assert torch.equal(network.network(image), expected)


def test_site_that_is_never_recomputed_raises_user_error():
    class InputCheckpoint(nn.Sequential):
        def forward(self, image):
            return self[1](checkpoint(self[0], image, use_reentrant=True))

    network = Defended(InputCheckpoint(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1)), sites="0")
    with pytest.raises(UserError, match="use_reentrant=False"):
        network(torch.rand(1, 3, 8, 8)).sum().backward()
