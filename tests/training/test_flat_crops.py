"""Constant crops, on which a square root, a phase or a ratio has no finite derivative."""

import pytest
import torch

from adllie_model.plugin.builders import build_batch_planner, build_network, build_objective, build_training_config
from adllie_model.runtime.acceleration import Tuning
from adllie_model.training.step import TrainingStep
from tests.host.recipes import RECIPES, load_recipe

BLACK, WHITE = torch.zeros(1, 3, 32, 32), torch.ones(1, 3, 32, 32)
RED = WHITE * torch.tensor([1.0, 0, 0]).view(3, 1, 1)
CLIPPED = torch.cat([BLACK[..., :16], WHITE[..., :16]], -1)
INPUTS, REFERENCES = torch.cat([BLACK, WHITE, RED, BLACK]), torch.cat([BLACK, WHITE, RED, CLIPPED])


def assert_no_step_is_skipped(opt, batches):
    """Each of `batches` lists indices of the crops. Mixing is off, as it would blend them."""
    opt["train"]["mixing_augs"] = None
    step = TrainingStep(
        build_objective(opt, build_network(opt)), build_training_config(opt), Tuning(), torch.device("cpu")
    )
    for iteration, indices in enumerate(batches, 1):
        data = {"lq": INPUTS[indices], "gt": REFERENCES[indices], "others": torch.stack([REFERENCES[indices]] * 2, 1)}
        batch = build_batch_planner(opt)(data, iteration)
        step(batch, 1e-4)
        assert (len(batch["lq"]), step.guard.skipped) == (len(indices), 0), indices


@pytest.mark.parametrize("name", [name for name in RECIPES if name.endswith("_plus")])
def test_small_network_skips_no_step(pairs, name):
    assert_no_step_is_skipped(load_recipe(name, pairs), [[0, 1, 2, 3]])


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_published_network_with_all_losses_skips_no_step(pairs, vgg_files, name):
    assert_no_step_is_skipped(load_recipe(name, pairs, vgg_files), [[index] * 2 for index in range(4)])
