import pytest
import torch

from adllie_model.inference import engine
from adllie_model.inference.engine import choose_network_device, matches_cpu_result
from adllie_model.runtime.device import choose_device
from tests.photos.conftest import build_gain_network


@pytest.mark.parametrize(("is_supported", "expected"), [(True, "mps"), (False, "cpu")])
def test_mps_is_chosen_only_for_a_network_that_runs_there(monkeypatch, is_supported, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device(None, torch.float64).type == "cpu"
    monkeypatch.setattr(engine, "choose_device", lambda name="cpu": torch.device(name))
    monkeypatch.setattr(engine, "matches_cpu_result", lambda *_: is_supported)
    assert choose_network_device(build_gain_network(2)).type == expected


def test_probe_rejects_a_device_that_raises_and_leaves_the_network_unchanged():
    network = build_gain_network(2).train()
    assert matches_cpu_result(network, "cpu")
    assert not matches_cpu_result(network, "meta")
    assert all(parameter.is_cpu for parameter in network.parameters())
    assert network.training
