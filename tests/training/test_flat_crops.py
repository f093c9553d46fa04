"""Constant crops, on which a square root, a phase or a ratio has no finite derivative."""

import pytest
import torch

from adllie_model.plugin.builders import build_batch_planner, build_network, build_objective, build_training_config
from adllie_model.runtime.acceleration import Tuning
from adllie_model.training.step import TrainingStep
from tests.host.recipes import RECIPES, load_recipe

BLACK, WHITE = torch.zeros(2, 3, 32, 32), torch.ones(2, 3, 32, 32)
RED = WHITE * torch.tensor([1.0, 0, 0]).view(3, 1, 1)
CLIPPED = torch.cat([BLACK[..., :16], WHITE[..., :16]], -1)
CROPS = {"black": (BLACK, BLACK), "white": (WHITE, WHITE), "red": (RED, RED), "clipped": (BLACK, CLIPPED)}


@pytest.mark.parametrize(
    ("name", "full_size"),
    [(name, False) for name in RECIPES if name.endswith("_plus")]
    + [pytest.param(name, True, marks=pytest.mark.slow) for name in RECIPES],
)
def test_no_step_is_skipped(pairs, request, name, full_size):
    opt = load_recipe(name, pairs, request.getfixturevalue("vgg_files") if full_size else None)
    config = build_training_config(opt)
    step = TrainingStep(build_objective(opt, build_network(opt)), config, Tuning(), torch.device("cpu"))
    for iteration, (crop_name, (low, high)) in enumerate(CROPS.items(), 1):
        batch = {"lq": low, "gt": high, "others": torch.stack([high, high], 1)}
        step(build_batch_planner(opt)(batch, iteration), 1e-4)
        assert not step.guard.skipped, crop_name
