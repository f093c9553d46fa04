"""Compares inner activations with upstream's, for networks whose output is insensitive to some branches."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from adllie_arch.networks.cwnet import CWNet
from adllie_arch.networks.dmfourllie import DMFourLLIE
from adllie_arch.networks.wavemamba import WaveMamba
from tests.arch.fill import fill_weights, make_dark_batch


@torch.no_grad()
@pytest.mark.parametrize("network_class", [DMFourLLIE, WaveMamba, CWNet])
def test_inner_activations_match_upstream(network_class):
    case_directory = Path(__file__).parent / "cases" / network_class.__name__.lower()
    case, expected = json.loads((case_directory / "case.json").read_text()), np.load(case_directory / "expected.npz")
    network = network_class(**case["options"]).eval()
    fill_weights(network, case["gain"], case["keep"])
    names = {network.get_submodule(name): name for name in expected if name != "output"}
    activations = {}
    for module in names:
        module.register_forward_hook(lambda module, _, output: activations.update({names[module]: output}))
    network(make_dark_batch(*case["input"]))
    for name in names.values():
        tolerance_match = re.search(r"allow (\S+)", case["outputs"][name])
        stride = activations[name].shape[1] // expected[name].shape[1]
        tolerance = float(tolerance_match[1]) if tolerance_match else 5e-5
        np.testing.assert_allclose(activations[name][:, ::stride], expected[name], rtol=0, atol=tolerance, err_msg=name)
