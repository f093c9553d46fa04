import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from adllie_arch import Defended, FourLLIEPlus
from adllie_arch.cpu.dispatch import mark_internal_hook
from adllie_arch.defence.experts import SFT, DAMoE
from adllie_arch.errors import UserError
from tests.arch.fill import fill_weights, make_dark_batch


def build_tiny_network():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(4, 3, 1)
    return nn.Sequential(*layers)


def test_block_matches_eq_9_and_gate_depends_on_estimate():
    block, features, estimate = DAMoE(4), torch.randn(2, 4, 5, 5), torch.tensor([[0.1, 0.2], [0.9, 0.7]])
    fill_weights(block, 1.0)
    gaussian, poisson = block.compute_gate_weights(estimate).T[..., None, None, None]
    expected = gaussian * (features + block.gaussian(features)) + poisson * (
        features + block.poisson(features, estimate)
    )
    torch.testing.assert_close(block(features, estimate), expected)
    assert (gaussian[0] - gaussian[1]).abs() > 0.05


def test_sft_starts_as_identity_and_matches_eq_10():
    sft, features, estimate = SFT(4), torch.randn(2, 4, 5, 5), torch.rand(2, 2)
    assert torch.equal(sft(features, estimate), features)
    nn.init.constant_(sft.gamma.bias, 0.5)
    nn.init.constant_(sft.beta.bias, 2.0)
    torch.testing.assert_close(sft(features, estimate), 1.5 * features + 2)


@torch.no_grad()
def test_copies_and_threads_use_their_own_experts_and_estimate():
    network, images = (
        FourLLIEPlus(nf=4).eval(),
        make_dark_batch(8, 16, 16)[:, None] * torch.arange(1, 9).view(8, 1, 1, 1, 1),
    )
    fill_weights(network.defence, 1.0)
    expected = [network(image) for image in images]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(network, images)), expected)
    copies = copy.deepcopy(network), pickle.loads(pickle.dumps(network))
    fill_weights(network.defence, 0.1)
    assert not torch.equal(network(images[0]), expected[0])
    assert all(torch.equal(other(images[0]), expected[0]) for other in copies)


def test_defended_preserves_keys_weights_and_output():
    plain, image = build_tiny_network(), make_dark_batch(2, 6, 8)
    state = copy.deepcopy(plain.state_dict())
    defended = Defended(build_tiny_network(), sites=["2"], bottleneck="1", size_multiple=2)
    result = defended.load_state_dict(state, strict=False)
    assert not result.unexpected_keys
    assert set(defended.state_dict()) == {*state, *result.missing_keys}
    assert all(key.startswith("defence.") for key in result.missing_keys)
    torch.testing.assert_close(defended(image), plain(image))
    assert defended(make_dark_batch(2, 5, 7)).shape == (2, 3, 5, 7)


def test_probing_preserves_module_state_and_experts_change_output():
    inner, image = build_tiny_network(), make_dark_batch(2, 6, 8)
    defended = Defended(inner, sites="2")
    assert inner.training
    assert inner[1].num_batches_tracked == 0
    fill_weights(defended.defence, 1.0)
    assert not torch.allclose(defended(image), inner(image))


def test_invalid_site_error_lists_valid_sites():
    with pytest.raises(UserError, match=r"0 \(8 channels\), 1 \(8 channels\), 2 \(4 channels\), 3 \(3 channels\)"):
        Defended(build_tiny_network(), sites=["up"])


@pytest.mark.parametrize(
    ("without", "expected"),
    [
        ("gaussian", lambda block, x, u: x + block.poisson(x, u)),
        ("poisson", lambda block, x, u: x + block.gaussian(x)),
        ("gate", lambda block, x, u: x + (block.gaussian(x) + block.poisson(x, u)) / 2),
    ],
)
def test_expert_and_gate_ablations_use_constant_weights(without, expected):
    full, ablated, features, estimate = DAMoE(4), DAMoE(4, [without]), torch.randn(2, 4, 5, 5), torch.rand(2, 2)
    fill_weights(full, 1.0)
    assert not ablated.load_state_dict(full.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(ablated(features, estimate), expected(full, features, estimate))


def test_sft_ablation_equals_identity_sft():
    full, ablated, features, estimate = DAMoE(4), DAMoE(4, ["sft"]), torch.randn(2, 4, 5, 5), torch.rand(2, 2)
    fill_weights(ablated, 1.0)
    full.load_state_dict(ablated.state_dict(), strict=False)  # its SFT is still the identity
    torch.testing.assert_close(ablated(features, estimate), full(features, estimate))


@pytest.mark.parametrize(
    ("without", "removed_parts"),
    [
        ("predictor", ["predictor"]),
        ("gaussian", ["gaussian", "gate"]),
        ("poisson", ["poisson", "gate"]),
        ("Gate", ["gate"]),
        (["sft", "gate"], ["sft", "gate"]),
    ],
)
def test_ablation_removes_only_its_weights_and_changes_output(without, removed_parts):
    full, ablated, image = FourLLIEPlus(nf=4), FourLLIEPlus(nf=4, without=without), make_dark_batch(2, 16, 16)
    fill_weights(full.defence, 1.0)
    result = ablated.load_state_dict(full.state_dict(), strict=False)
    assert not result.missing_keys
    assert set(result.unexpected_keys) == {key for key in full.state_dict() if set(removed_parts) & set(key.split("."))}
    assert not torch.allclose(ablated(image), full(image))


def test_predictor_ablation_uses_constant_estimate_and_omits_it():
    network, image = FourLLIEPlus(nf=4, without="predictor"), make_dark_batch(2, 16, 16)
    fill_weights(network.defence, 1.0)
    assert torch.equal(network(image), network(image, estimate=torch.full((2, 2), 0.5)))
    assert "estimate" not in network.outputs(image)


@pytest.mark.parametrize("without", [[], "poisson", "gaussian", "sft", "gate", ["sft", "gate"], ["sft", "gaussian"]])
def test_uses_noise_estimate_matches_gradient_flow(without):
    network = Defended(build_tiny_network(), sites="2", without=without)
    network(make_dark_batch(2, 6, 8)).sum().backward()
    assert network.uses_noise_estimate == all(
        parameter.grad is not None for parameter in network.get_unclipped_parameters()
    )


@pytest.mark.parametrize(("without", "message"), [("gates", "mean 'gate'"), (["gaussian", "poisson"], "plain network")])
def test_invalid_ablation_raises_user_error(without, message):
    with pytest.raises(UserError, match=message):
        FourLLIEPlus(nf=4, without=without)


@torch.no_grad()
def test_defended_keeps_contiguous_layout_under_patching():
    network = Defended(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Identity(), nn.Conv2d(4, 3, 1)), sites="0")
    layouts = []
    network.network[1].register_forward_hook(
        mark_internal_hook(lambda module, inputs, output: layouts.append(output.is_contiguous()))
    )
    network(torch.rand(1, 3, 400, 600))
    assert layouts == [True]
