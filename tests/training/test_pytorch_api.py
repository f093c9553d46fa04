"""`defend`, `DefenceLoss` and the example of docs/pytorch.md."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from adllie import DefenceLoss, defend
from adllie_arch.errors import UserError
from adllie_model.losses import AMDLoss, NoiseConsistencyLoss
from adllie_model.pds import PDS
from adllie_model.pds.sampling import create_generator
from adllie_model.training.objective import LossTerm, Objective
from tests.arch.fill import fill_weights
from tests.conftest import ROOT, THIN_VGG_WIDTHS, write_pairs

EXAMPLE_PROLOGUE = f"""
import sys
sys.modules["basicsr"] = None  # any import of it now raises
import torch, adllie_model.losses.vgg
adllie_model.losses.vgg.download_weights = lambda network: sys.argv[1]
adllie_model.losses.vgg.WIDTHS = {THIN_VGG_WIDTHS}
torch.manual_seed(0)
"""
EXAMPLE_EPILOGUE = """
torch.manual_seed(0)
initial = defend(nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.GELU(), nn.ConvTranspose2d(32, 32, 2, 2),
                               nn.Conv2d(32, 3, 3, padding=1)))
assert (network(low) - high).abs().mean() < 0.8 * (initial(low) - high).abs().mean()
assert not any(map(torch.equal, initial.parameters(), network.parameters()))
initial.load_state_dict(torch.load("defended.pth"))
assert torch.equal(initial(low), network(low))
"""


def build_plain_network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))


def test_documented_example_trains_without_basicsr(tmp_path, vgg_files):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)[1]
    assert len(example.splitlines()) <= 25
    write_pairs(tmp_path / "pairs", [f"{index}.png" for index in range(13)], size=(64, 72))
    command = [sys.executable, "-c", EXAMPLE_PROLOGUE + example + EXAMPLE_EPILOGUE, vgg_files["vgg19"]]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_defend_keeps_output_keys_dtype_and_modes():
    plain, image = build_plain_network().double(), torch.rand(2, 3, 9, 12).double()
    plain[1].eval()
    defended = defend(plain, "1")
    assert torch.equal(defended(image), plain(image))
    assert {key for key in defended.state_dict() if not key.startswith("defence.")} == set(plain.state_dict())
    assert defended.training and not defended.network[1].training
    assert not any(module.training for module in defend(plain.eval(), "1").modules())


def test_defend_leaves_its_argument_unchanged():
    plain = build_plain_network()
    defended = defend(plain, "1")
    assert not plain[1]._forward_hooks
    assert set(plain.parameters()).isdisjoint(defended.parameters())


def test_defend_reports_invalid_arguments():
    with pytest.raises(UserError, match=r"choose from 0 \(4 channels\)"):
        defend(build_plain_network(), "3")
    with pytest.raises(UserError, match="already has the defence"):
        defend(defend(build_plain_network(), "1"), "1")
    with pytest.raises(UserError, match="build the network first"):
        defend(nn.Sequential, "1")


@pytest.mark.parametrize("predictor", ["paper", "cells"])
def test_defence_loss_matches_training_objective(vgg_files, predictor):
    network = defend(build_plain_network(), "1", predictor=predictor)
    fill_weights(network.defence.blocks, 0.3)
    amd, reference = AMDLoss(1, "vgg16", vgg_files["vgg16"], ("relu1_1",)), torch.rand(2, 3, 16, 16)
    image = reference / 4
    objective = Objective(network, {"l_pix": LossTerm(nn.L1Loss())}, NoiseConsistencyLoss(), amd, 0)
    torch.manual_seed(1)
    rng = create_generator()
    expected = objective({"lq": image, "gt": reference} | default_collate([PDS().sample_draws(rng) for _ in image]))[0]
    output = network(image, estimate=network.estimate_noise(image).detach())
    torch.manual_seed(1)
    total = nn.functional.l1_loss(output, reference) + DefenceLoss(amd=amd)(
        nn.DataParallel(network), image, output, reference
    )
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(network.parameters())) for loss in (total, expected)))


def test_amd_alone_works_on_a_plain_network(vgg_files):
    loss = DefenceLoss(False, AMDLoss(1, "vgg16", vgg_files["vgg16"], ("relu1_1",)))
    network, reference = build_plain_network(), torch.rand(2, 3, 16, 16)
    assert loss.compute_terms(network, reference / 4, reference, reference) == {"l_metric": 0}
    assert loss(network, reference / 4, reference / 2, reference) > 0.5


def test_defence_loss_reports_invalid_arguments():
    loss, network, image = DefenceLoss(amd=False), defend(build_plain_network(), "1"), torch.rand(2, 3, 8, 8)
    for arguments, message in (
        ((build_plain_network(), image, image, image), "no noise predictor"),
        ((image, image, image, image), "network must be a module"),
        ((network, image.byte(), image, image), "image must be floating-point"),
        ((network, image, image[:1], image), "shape of reference"),
        ((network, image, image, image * 255), "divide it by 255"),
    ):
        with pytest.raises(UserError, match=message):
            loss(*arguments)
    with pytest.raises(UserError, match="both False"):
        DefenceLoss(False, False)
    with pytest.raises(UserError, match=r"amd must be .* AMDLoss, got float"):
        DefenceLoss(amd=0.01)
