import os

import pytest
import safetensors.torch
import torch

from adllie_arch import FDN, CWNet, FourLLIE, FourLLIEPlus, LEDNet, RetinexMamba, load_network
from adllie_arch.checkpoint import load_weights
from adllie_arch.errors import UserError


def save_file(content, path):
    torch.save(content, path)
    return path


def assert_state_equal(network, state):
    torch.testing.assert_close(dict(network.state_dict()), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"params": state, "iter": 5},
        lambda state: {"params": FourLLIE(8).state_dict(), "params_ema": state},
        lambda state: {f"module.{name}": value for name, value in state.items()},
    ],
)
def test_every_checkpoint_layout_loads(tmp_path, wrap):
    state = FourLLIE(8).state_dict()
    assert_state_equal(load_network(save_file(wrap(state), tmp_path / "net.pth")), state)


def test_safetensors_with_alternative_retinexmamba_keys_loads(tmp_path):
    state = RetinexMamba(n_feat=8, stage=2, num_blocks=[1, 2, 1], d_state=4).state_dict()
    renamed = {name.replace(".denoiser.", ".Restorer."): value for name, value in state.items()}
    safetensors.torch.save_file(renamed, tmp_path / "net.SAFETENSORS")
    assert_state_equal(load_network(tmp_path / "net.SAFETENSORS"), state)


def test_fdn_merges_lpnet_file_and_reports_it_if_missing(tmp_path):
    network = FDN(dim=4, num_blocks=[1, 1, 1], num_refinement_blocks=1)
    state_without_lpnet = {name: value for name, value in network.state_dict().items() if not name.startswith("lpnet.")}
    files = (
        save_file({"params": state_without_lpnet}, tmp_path / "a.pth"),
        save_file({"params": network.lpnet.state_dict()}, tmp_path / "b.pth"),
    )
    assert_state_equal(load_network(*files), network.state_dict())
    with pytest.raises(UserError, match="lacks lpnet"):
        load_network(files[0])


def test_traceless_options_must_be_inferred_passed_or_recorded(tmp_path):
    options = {"channels": [4, 8, 8, 8], "value_range": "signed", "connection": False}
    state = LEDNet(**options).state_dict()
    with pytest.raises(UserError, match=r"bare\.pth.*--set value_range"):  # random weights fit neither range
        load_network(save_file(state, tmp_path / "bare.pth"))
    with pytest.warns(UserWarning, match="assuming connection=False"):
        assumed = load_network(tmp_path / "bare.pth", value_range="unit")
    recorded_path = save_file(
        {"params": state, "adllie": {"format": 1, "network": {"type": "LEDNet", **options}}}, tmp_path / "a.pth"
    )
    image = torch.rand(1, 3, 8, 8)
    assert torch.equal(load_network(recorded_path)(image), load_network(tmp_path / "bare.pth", **options)(image))
    assert not torch.equal(load_network(recorded_path)(image), assumed(image))


def test_plain_weights_load_into_plus_and_other_mismatches_raise():
    assert load_weights(FourLLIEPlus(4), FourLLIE(4).state_dict()) is True
    incomplete = dict(list(FourLLIEPlus(4).state_dict().items())[:-1])
    for network, state, message in [
        (FourLLIE(4), FourLLIEPlus(4).state_dict(), "also has defence"),
        (FourLLIEPlus(4), incomplete, "lacks defence"),
        (FourLLIEPlus(4), FourLLIE(8).state_dict(), "shapes differ"),
        (CWNet(), FourLLIE(4).state_dict(), "does not fit CWNet"),
    ]:
        with pytest.raises(UserError, match=message):
            load_weights(network, state)


def test_invalid_file_raises_user_error_without_running_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, message in [
        ({"params": DirectoryCreator()}, "more than tensors"),
        ({"optimizers": []}, "no weights"),
        ({"weight": torch.zeros(1)}, "no built-in or registered network"),
        ({"adllie": {"format": 99}}, "newer adllie"),
    ]:
        with pytest.raises(UserError, match=message):
            load_network(save_file(content, tmp_path / "net.pth"))
    assert not (tmp_path / "ran").exists()
