import random
import shutil

import numpy as np
import pytest
import torch
from basicsr.losses.basic_loss import WeightedTVLoss
from torch import nn

from adllie_arch.errors import UserError
from adllie_model.losses.reconstruction import adapt_loss
from adllie_model.plugin import builders
from adllie_model.training.step import seed_global_generators
from tests.conftest import get_dataroots, load_checkpoint, write_pairs

LATEST = "experiments/run/models/net_g_latest.pth"


def build_objective(opt):
    return builders.build_objective(opt, builders.build_network(opt))


def train_with_hold_out(run_pipeline, opt, pairs, hold_out):
    opt["network_g"]["type"] = "RetinexFormer"
    opt["train"].update(total_iter=1, consist_opt=None)
    opt["datasets"]["train"]["hold_out"] = hold_out
    validation = opt["datasets"].pop("val")
    run_pipeline(opt)
    opt["datasets"]["val"] = validation | get_dataroots(pairs)
    opt["path"]["pretrain_network_g"] = LATEST


def run_hold_out_test(run_pipeline, opt, hold_out):
    shutil.rmtree("results", ignore_errors=True)  # BasicSR's archive names collide within one second
    return run_pipeline(opt, "--force_yml", f"datasets:val:hold_out={hold_out}", runner="test")


def test_hold_out_test_rejects_scenes_seen_in_training(run_pipeline, opt, pairs, tmp_path, capsys):
    train_with_hold_out(run_pipeline, opt, pairs, 2)
    run_hold_out_test(run_pipeline, opt, 2)
    run_hold_out_test(run_pipeline, opt, 1)
    opt["datasets"]["val"].update(get_dataroots(shutil.copytree(pairs, tmp_path / "copy")))
    with pytest.raises(UserError, match=r"was trained on \d.*hold_out"):
        run_hold_out_test(run_pipeline, opt, 3)

    torch.save({"params": load_checkpoint()["params"], "adllie": {"format": 1}}, LATEST)
    run_hold_out_test(run_pipeline, opt, 3)
    assert "hold_out is unchecked" in capsys.readouterr().err


def test_hold_out_test_accepts_other_images_with_the_same_names(run_pipeline, opt, pairs, tmp_path):
    train_with_hold_out(run_pipeline, opt, pairs, 0)
    other = write_pairs(tmp_path / "other", [f"{index}.png" for index in reversed(range(6))])
    opt["datasets"]["val"].update(get_dataroots(other))
    run_hold_out_test(run_pipeline, opt, 2)


def test_fine_tuning_inherits_the_training_data(run_pipeline, opt, pairs):
    train_with_hold_out(run_pipeline, opt, pairs, 0)
    opt["name"] = "tuned"
    for block in opt["datasets"].values():
        block["hold_out"] = 2
    assert any("toy_seen_in_training" in line for line in run_pipeline(opt))
    opt["path"]["pretrain_network_g"] = LATEST.replace("run", "tuned")
    with pytest.raises(UserError, match="was trained on"):
        run_hold_out_test(run_pipeline, opt, 2)


@pytest.mark.parametrize(("predictor", "terms"), [("paper", ["normal", "low", "dark"]), ("cells", ["normal", "dark"])])
def test_cell_predictor_omits_the_low_term(opt, predictor, terms):
    opt["network_g"]["predictor"] = predictor
    opt["train"]["consist_opt"].update(low=True, loss_weight=0.25)
    consistency = build_objective(opt).consistency
    assert (consistency.active_terms, consistency.loss_weight) == (terms, 0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "GANLoss", "gan_type": "vanilla"}, "needs a discriminator"),
        ({"type": "MultiScaleGANLoss", "gan_type": "hinge"}, "needs a discriminator"),
        ({"type": "L1Loss", "reduction": "average"}, "Unsupported reduction"),
    ],
)
def test_unusable_loss_is_rejected_before_training(opt, options, message):
    opt["train"]["extra_opt"] = options
    with pytest.raises(UserError, match=rf"train\.extra_opt.*{message}"):
        build_objective(opt)


def test_loss_is_called_according_to_its_signature():
    class TripletLoss(nn.Module):
        def forward(self, anchor, positive, negative):
            return anchor

    prediction, target = torch.rand(2, 1, 3, 4, 4)
    assert adapt_loss(WeightedTVLoss())(prediction, target) == WeightedTVLoss()(prediction)
    assert adapt_loss(nn.L1Loss())(prediction, target) == (prediction - target).abs().mean()
    assert torch.equal(adapt_loss(nn.Tanh())(prediction, target), prediction.tanh())
    with pytest.raises(UserError, match=r"takes \(anchor, positive, negative\)"):
        adapt_loss(TripletLoss())


def test_grey_network_is_rejected_before_training(run_pipeline, opt):
    size = {"dim": 2, "num_blocks": [1] * 4, "heads": [1] * 4, "num_refinement_blocks": 1}
    opt["network_g"] = {"type": "RestormerPlus", "inp_channels": 1, "out_channels": 1, **size}
    with pytest.raises(UserError, match="use an RGB network"):
        run_pipeline(opt)


def test_every_generator_is_seeded_from_the_iteration(monkeypatch):
    cuda_seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed", cuda_seeds.append)

    def draw_samples(iteration):
        seed_global_generators(1, iteration, 0, torch.device("cuda"))
        return np.array([random.random(), np.random.rand(), torch.rand(()).item(), cuda_seeds[-1]])

    first, second, resumed = map(draw_samples, (1, 2, 1))
    assert (first == resumed).all()
    assert (first != second).all()
