"""The checks that every backbone must pass. A network is tested if it has a directory under cases/."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from adllie_arch import load_network
from adllie_arch.cpu import patches
from adllie_arch.defence.plus import Plus
from tests.arch.fill import fill_weights, make_dark_batch
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS

CASES = Path(__file__).parent / "cases"


@pytest.fixture(scope="module", params=sorted(path.name for path in CASES.iterdir() if path.is_dir()))
def case(request):
    module = importlib.import_module(f"adllie_arch.networks.{request.param}")
    name = next(name for name in vars(module) if name.lower() == request.param)
    case = SimpleNamespace(**json.loads((CASES / request.param / "case.json").read_text()))
    case.expected = np.load(CASES / request.param / "expected.npz")
    case.plain_class, case.plus_class = getattr(module, name), getattr(module, name + "Plus")
    case.small_options = case.options | SMALL_NETWORK_OPTIONS.get(name, {})
    case.plain = build_filled_network(case, case.small_options)
    return case


def build_filled_network(case, options):
    network = case.plain_class(**options).eval()
    fill_weights(network, case.gain, case.keep)
    return network


@pytest.fixture
def plus(case):
    network = case.plus_class(**case.small_options).eval()
    result = network.load_state_dict(case.plain.state_dict(), strict=False)
    assert not result.unexpected_keys
    assert all(key.startswith("defence.") for key in result.missing_keys)
    return network


def test_default_state_dict_matches_upstream_keys_and_shapes(case):
    with torch.device("meta"):
        state = case.plain_class().state_dict()
    assert {key: list(value.shape) for key, value in state.items()} == case.state_dict


@torch.no_grad()
def test_output_matches_upstream(case):
    network, image = build_filled_network(case, case.options), make_dark_batch(*case.input)
    if "output_float64" in case.expected:  # float32 is unstable at the branch cut and hides weak branches
        np.testing.assert_allclose(network.double()(image.double()), case.expected["output_float64"], rtol=0, atol=1e-9)
    else:
        np.testing.assert_allclose(network(image), case.expected["output"], rtol=0, atol=case.tolerance)


def test_inference_in_patches_matches_full_computation(case, plus, monkeypatch):
    monkeypatch.setattr(patches, "PATCH_ELEMENTS", 1)
    monkeypatch.setattr(patches, "_SIDE_PER_HALO", 5)
    monkeypatch.setattr(patches, "_MIN_PATCH_SIDE", 10)
    fill_weights(plus.defence, 0.5)
    image = make_dark_batch(1, 40, 48).double()
    expected = plus.double().requires_grad_(False)(image)
    with torch.no_grad():
        torch.testing.assert_close(plus(image), expected, rtol=0, atol=1e-8)


@torch.no_grad()
def test_plus_starts_equal_to_plain_at_any_size(case, plus):
    assert isinstance(plus, Plus)
    for size in ((1, 1), (2, 19), (33, 7)):
        image = make_dark_batch(2, *size)
        output = plus(image)
        assert output.shape == image.shape
        assert output.isfinite().all()
        assert torch.equal(output, case.plain(image))


def test_side_outputs_have_targets_and_the_image_loss_reaches_every_trainable_parameter(plus):
    """DDP needs this under a trainer that ignores side outputs. The black sample has an all-zero spectrum."""
    image, reference = make_dark_batch(2, 30, 32), 3 * make_dark_batch(2, 30, 32)
    image[1] = 0
    outputs = plus.train().outputs(image)
    assert all(outputs[name].shape == target.shape for name, target in plus.targets(image, reference).items())
    outputs["image"].mean().backward()
    trainable = {name: parameter.grad for name, parameter in plus.named_parameters() if parameter.requires_grad}
    assert [name for name, grad in trainable.items() if grad is None or not grad.isfinite().all()] == []


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*does not record all of its network")
def test_plus_network_is_rebuilt_from_state_dict(case, plus, tmp_path):
    fill_weights(plus.defence, 0.5)
    torch.save(plus.state_dict(), tmp_path / "net.pth")
    options = {"value_range": "unit"} if "value_range" in plus.traceless else {}  # untrained weights do not reveal it
    rebuilt = load_network(tmp_path / "net.pth", **options)
    assert type(rebuilt) is case.plus_class
    image = make_dark_batch(1, 16, 24)
    assert torch.equal(rebuilt(image), output := plus(image))
    assert not torch.equal(output, case.plain(image))
