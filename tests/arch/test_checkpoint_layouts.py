import argparse
import dataclasses
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from adllie.photos.network_loading import open_network
from adllie_arch import Defended, FourLLIE, FourLLIEPlus, Restormer, build_network, load_network
from adllie_arch.checkpoint_file import read_file
from adllie_arch.errors import UserError
from adllie_model.training.weights import InitialWeightsConfig, load_initial_weights
from tests.arch.test_loading import assert_state_equal, save_file


@dataclasses.dataclass
class Settings:
    rate: float = 0.1


class AttributeDict(dict):
    pass


def add_prefix(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def make_other_state(state):
    return {name: value + 1 for name, value in state.items()}


LAYOUTS = {
    "state_dict": lambda state: {"state_dict": state, "epoch": 3, "best": torch.tensor(2.0)},
    "model": lambda state: {"model": state, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "nested": lambda state: {"model": {"state_dict": state, "width": 4}, "epoch": 3},
    "only_entry": lambda state: {"G": state, "net_d": {"weight": torch.ones(1)}, "loss": torch.ones(()), 1: 2},
    "empty_ema": lambda state: {"params": state, "params_ema": None},
    "compiled_ddp": lambda state: {"params": add_prefix("_orig_mod.module.", state)},
    "ddp_compiled": lambda state: add_prefix("module._orig_mod.", state),
    "compiled_children": lambda state: {name.replace(".", "._orig_mod.", 1): value for name, value in state.items()},
    "averaged_model": lambda state: {"n_averaged": torch.tensor(3), **add_prefix("module.", state)},
    "flattened": lambda state: add_prefix("params_ema.", state) | add_prefix("params.", make_other_state(state)),
    "lightning": lambda state: {
        "state_dict": add_prefix("restorer._orig_mod.", state) | {"criterion.vgg.0.weight": torch.ones(1)},
        "hyper_parameters": AttributeDict(width=4, root=pathlib.Path("data")),
    },
    "pickled_settings": lambda state: {
        "model_state_dict": state,
        "args": [argparse.Namespace(rate=0.1), Settings()],
        "scores": [np.float64(20), np.arange(3)],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_loads_alone_and_as_initial_weights(tmp_path, layout):
    state = FourLLIE(4).state_dict()
    path, network = save_file(LAYOUTS[layout](state), tmp_path / "net.ckpt"), FourLLIE(4)
    assert_state_equal(load_network(path), state)
    load_initial_weights(network, InitialWeightsConfig((str(path),), is_training=False))
    assert_state_equal(network, state)


def test_prefixed_plus_weights_load_from_safetensors_with_any_suffix(tmp_path):
    state = FourLLIEPlus(4, predictor="cells").state_dict()
    safetensors.torch.save_file(add_prefix("model.", state), tmp_path / "net.bin")
    assert_state_equal(load_network(tmp_path / "net.bin"), state)


@pytest.mark.parametrize("is_nested", [True, False])
def test_two_networks_in_one_file_require_a_key(tmp_path, is_nested):
    state = FourLLIE(4).state_dict()
    other = make_other_state(state)
    flat = {"state_dict": add_prefix("student.", state) | add_prefix("teacher.", other)}
    path = save_file({"student": state, "teacher": other} if is_nested else flat, tmp_path / "net.pth")
    with pytest.raises(UserError, match="--set key=NAME"):
        load_network(path)
    with pytest.raises(UserError, match="param_key_g"):
        load_initial_weights(FourLLIE(4), InitialWeightsConfig((str(path),)))
    assert_state_equal(open_network(path, [("key", "teacher")]), other)


@pytest.mark.parametrize(
    ("entries", "key", "message"),
    [
        (["params", "params_ema"], "parms", "'parms': did you mean 'params'"),
        (["params_ema"], "params", "'params': did you mean 'params_ema'"),
        ([], "parms", "'parms': omit the key"),
    ],
)
def test_missing_key_raises_user_error(tmp_path, entries, key, message):
    state = FourLLIE(4).state_dict()
    with pytest.raises(UserError, match=message):
        load_network(save_file(dict.fromkeys(entries, state) or state, tmp_path / "net.pth"), key=key)


@pytest.mark.parametrize(
    "overrides",
    [
        {"params": None},
        {"params": [1]},
        {"params": nn.Conv2d(3, 3, 1)},
        {"adllie": None},
        {"adllie": {"format": "1"}},
        {"adllie": {"network": "FourLLIE"}},
        {"adllie": {"network": {"type": "FourLLIE", "depth": 2}}},
        {"adllie": {"network": {"type": "FourLLIE", "nf": "wide"}}},
        {"adllie": {"network": {"type": "FourLLIE", "nf": -4}}},
    ],
)
def test_malformed_checkpoint_gives_one_line_with_its_name(tmp_path, overrides):
    with pytest.raises(UserError, match=r"^.*net\.pth.*$"):
        load_network(save_file({"params": FourLLIE(4).state_dict()} | overrides, tmp_path / "net.pth"))


def test_unknown_keyword_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="omit depth"):
        load_network(save_file(FourLLIE(4).state_dict(), tmp_path / "net.pth"), depth=2)


def test_wrong_crc_is_rejected_and_absent_crc_is_accepted(tmp_path):
    content = {"weight": torch.rand(64)}
    path = save_file(content, tmp_path / "net.pth")
    path.write_bytes(path.read_bytes().replace(content["weight"].numpy().tobytes(), bytes(256)))
    with pytest.raises(UserError, match="checksum mismatch"):
        read_file(path)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.testing.assert_close(read_file(save_file(content, path)), content)
    torch.save(content, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_file(path), content)


def test_pickled_function_is_not_called(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    assert read_file(save_file({"extra": FileCreator()}, tmp_path / "net.pth")) == {"extra": {}}
    assert not (tmp_path / "created").exists()


def test_defended_weights_are_rejected_at_other_sites(tmp_path):
    def build_config(site):
        return {"type": "Defended", "network": {"type": "Chain"}, "sites": site}

    factories = {"Defended": Defended, "Chain": lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1))}
    network = build_network(build_config("0"), factories)
    path = save_file({"params": network.state_dict(), "adllie": {"network": build_config("0")}}, tmp_path / "net.pth")
    load_initial_weights(network, InitialWeightsConfig((str(path),), network_options=build_config(["0"])))
    with pytest.raises(UserError, match=r"trained with sites \['0'\]"):
        load_initial_weights(network, InitialWeightsConfig((str(path),), network_options=build_config("1")))


def test_non_rgb_network_is_rejected(tmp_path):
    grey = Restormer(1, 1, dim=2, num_blocks=[1] * 4, num_refinement_blocks=1, heads=[1] * 4)
    with pytest.raises(UserError, match="maps 1 channels to 1"):
        open_network(save_file(grey.state_dict(), tmp_path / "net.pth"))
    for channels in ((1, 1), (3, 1), (4, 3)):
        with pytest.raises(UserError, match="RGB"):
            Defended(nn.Sequential(nn.Conv2d(*channels, 1)), sites="0")
