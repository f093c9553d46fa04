import pytest
import torch
from basicsr.models import lr_scheduler

from adllie_model.plugin.builders import build_training_config


def build_config(scheduler, **train):
    optimizer = {"type": "Adam", "lr": "2e-4"}
    return build_training_config(
        {"train": {"total_iter": "2e1", "optim_g": optimizer, "scheduler": scheduler, **train}}
    )


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("MultiStepLR", lr_scheduler.MultiStepRestartLR, {"milestones": [3, 7, 7], "gamma": 0.5}),
        (
            "MultiStepRestartLR",
            lr_scheduler.MultiStepRestartLR,
            {"milestones": [3, 12], "restarts": [9], "restart_weights": [0.5]},
        ),
        (
            "CosineAnnealingRestartLR",
            lr_scheduler.CosineAnnealingRestartLR,
            {"periods": [8, 12], "restart_weights": [1, 0.5], "eta_min": 1e-6},
        ),
        ("TrueCosineAnnealingLR", torch.optim.lr_scheduler.CosineAnnealingLR, {"T_max": 20, "eta_min": 1e-6}),
    ],
)
def test_schedules_match_basicsr_and_pytorch(name, reference, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2e-4)
    scheduler, config = reference(optimizer, **options), build_config({"type": name, **options})
    for iteration in range(1, 21):
        assert config.compute_learning_rate(iteration) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


def test_cyclic_cosine_rises_restarts_decays_and_stays_constant():
    options = {"periods": [46000, 104000], "restart_weights": [1, 1], "eta_mins": [3e-4, 1e-6]}
    compute_rate = build_config({"type": "CosineAnnealingRestartCyclicLR", **options}).compute_learning_rate
    rates = [compute_rate(iteration) for iteration in (1, 23001, 46001, 46002, 150001, 10**6)]
    assert rates == pytest.approx([2e-4, 2.5e-4, 3e-4, 2e-4, 1e-6, 1e-6])


def test_warm_up_precedes_linear_decay():
    compute_rate = build_config({"type": "LinearLR"}, warmup_iter=4).compute_learning_rate
    assert [compute_rate(1), compute_rate(3), compute_rate(11)] == pytest.approx([5e-5, 1.5e-4, 1e-4])
