import sys

import pytest
import torch
from torch import nn

from adllie_arch import Defended, FourLLIE, build_network, load_network, register_network, registry
from adllie_arch.errors import UserError
from tests.arch.fill import fill_weights, make_dark_batch

DEFENDED = {"type": "Defended", "network": {"type": "TinyNet", "width": 5}, "sites": "0", "without": ["gate"]}


class TinyNet(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(nn.Conv2d(3, width, 1), nn.Conv2d(width, 3, 1))


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_factories", {})
    monkeypatch.setattr(registry, "_sources", [])


def write_checkpoint(directory, config, state=None):
    content = {"params": state or TinyNet().state_dict(), "adllie": {"format": 1, "network": config}}
    torch.save(content, directory / "net.pth")
    return directory / "net.pth"


@pytest.mark.parametrize("config", [DEFENDED["network"], DEFENDED], ids=["plain", "defended"])
def test_checkpoint_loads_only_once_its_type_is_registered(tmp_path, config):
    network, image = build_network(config, {"TinyNet": TinyNet, "Defended": Defended}).eval(), make_dark_batch(1, 9, 7)
    fill_weights(network, 1.0)
    path = write_checkpoint(tmp_path, config, network.state_dict())
    with pytest.raises(UserError, match=r"net\.pth: network type 'TinyNet' is not registered.*register_network"):
        load_network(path)
    assert register_network(TinyNet) is TinyNet
    assert type(load_network(path)) is type(network)
    assert torch.equal(load_network(path)(image), network(image))


def test_module_named_in_checkpoint_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "user_module.py").write_text("from torch.nn import Identity\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("user_module", "user_module.Identity", "user_module:Identity"):
        for config in ({"type": name}, DEFENDED | {"network": {"type": name}}):
            with pytest.raises(UserError, match="is not registered"):
                load_network(write_checkpoint(tmp_path, config))
    assert "user_module" not in sys.modules


@pytest.mark.parametrize(
    ("config", "message"),
    [({"type": "TinyNet", "depth": 2}, "TinyNet does not accept.*depth"), (DEFENDED | {"network": 3}, "a mapping")],
)
def test_invalid_recorded_options_raise_user_error(tmp_path, config, message):
    register_network(TinyNet)
    with pytest.raises(UserError, match=message):
        load_network(write_checkpoint(tmp_path, config))


def test_unregistered_type_with_built_in_keys_is_detected(tmp_path):
    assert type(load_network(write_checkpoint(tmp_path, {"type": "Renamed"}, FourLLIE(4).state_dict()))) is FourLLIE


def test_sources_are_read_at_lookup_and_cannot_replace_built_in_names():
    entries = {"FourLLIE": TinyNet}
    registry.add_network_source(lambda: entries)
    entries["Late"] = TinyNet
    assert build_network({"type": "Late"}).is_third_party
    assert type(build_network({"type": "FourLLIE", "nf": 4})) is FourLLIE
    with pytest.raises(UserError, match="built-in"):
        register_network(TinyNet, "FourLLIE")
