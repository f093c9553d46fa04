"""`accumulation_steps`, `freeze` and `optim_g`, and the attack previews."""

import copy
import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from adllie_arch import defend
from adllie_arch.errors import UserError
from adllie_model.losses import NoiseConsistencyLoss
from adllie_model.plugin.builders import build_training_config
from adllie_model.runtime.acceleration import Tuning
from adllie_model.training import step as step_module
from adllie_model.training.batch import BatchPlanner
from adllie_model.training.config import MixingConfig
from adllie_model.training.objective import LossTerm, Objective
from adllie_model.training.soap import SOAP
from adllie_model.training.state import capture_state, restore_state
from adllie_model.training.step import TrainingStep
from tests.conftest import get_logged_values, load_checkpoint, write_options
from tests.host.processes import run_torchrun

SGD = {"type": "SGD", "lr": 0.1, "momentum": 0.9}  # unlike Adam, it is sensitive to the scale of the gradients
OPTIMIZERS = [
    SGD,
    {"type": "RMSprop", "lr": 0.1, "centered": True, "momentum": 0.5},
    {"type": "AdamW", "lr": 0.1, "betas": [0.8, 0.9], "amsgrad": True},
    {"type": "SOAP", "lr": 0.1, "basis_interval": 2},
    *(
        {"type": name, "lr": 0.1}
        for name in ("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop")
    ),
]
FAST = Tuning(channels_last=True, fused_optimiser=True)


def build_step(tuning=FAST, norm=nn.BatchNorm2d, ddp_options=None, **train):
    torch.manual_seed(0)
    network = defend(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), norm(4), nn.Conv2d(4, 3, 1)), "1")
    objective = Objective(network, {"l_pix": LossTerm(nn.MSELoss())}, NoiseConsistencyLoss())
    config = build_training_config({"train": {"total_iter": 9, "optim_g": SGD, "ema_decay": 0.5, **train}})
    return TrainingStep(objective, config, tuning, torch.device("cpu"), ddp_options)


def make_batch(iteration, size=4):
    low, high = torch.rand(2, size, 3, 8, 8, generator=torch.Generator().manual_seed(iteration))
    return BatchPlanner(MixingConfig(mixup=True))({"lq": low / 4, "gt": high}, iteration)


def make_non_finite_batch():
    """Only the first sample is NaN."""
    batch = {key: value for key, value in make_batch(0).items() if not key.startswith("mixup")}
    batch["lq"][0] = math.nan
    return batch


def copy_state(step):
    return copy.deepcopy([step.objective.state_dict(), step.ema.state_dict(), step.optimizer.state_dict()["state"]])


def assert_same_state(first, second):
    torch.testing.assert_close(copy_state(first), copy_state(second), rtol=0, atol=0)


@pytest.mark.parametrize(("size", "count"), [(4, 2), (5, 3), (2, 4)])
def test_accumulation_matches_the_whole_batch(size, count):
    steps = [build_step(norm=nn.Identity, accumulation_steps=value) for value in (1, count)]
    sample_counts = []
    steps[1].objective.register_forward_pre_hook(lambda module, inputs: sample_counts.append(len(inputs[0]["lq"])))
    for iteration in (1, 2, 3):
        torch.testing.assert_close(*(step(make_batch(iteration, size), 0.1) for step in steps))
    torch.testing.assert_close(*map(copy_state, steps))
    assert (max(sample_counts), sum(sample_counts)) == (math.ceil(size / count), 4 * size)  # with the trial pass


def test_accumulation_reduces_gradients_once_for_each_update(tmp_path, request):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    step, local_step, buckets = build_step(ddp_options={}, accumulation_steps=4), build_step(accumulation_steps=4), []

    def count_all_reduce(state, bucket):
        buckets.append(bucket.index())
        return allreduce_hook(state, bucket)

    step.forward.register_comm_hook(None, count_all_reduce)
    for iteration in (1, 2):
        for current_step in (step, local_step):
            current_step(make_batch(iteration), 0.1)
    assert buckets.count(0) == 2
    assert_same_state(step, local_step)


def test_accumulated_run_matches_larger_batch_and_resumes_exactly(opt, run_pipeline):
    opt["train"].update(optim_g=SGD, ema_decay=0.5, mixing_augs={"mixup": True}, freeze="body.0.estimator")
    opt["datasets"]["train"].update(batch_size_per_gpu=4, iters=[3, 1], gt_sizes=[8, 16], mini_batch_sizes=[4, 2])
    opt["logger"]["save_checkpoint_freq"] = 2
    del opt["datasets"]["val"]
    expected_losses = get_logged_values(run_pipeline(opt | {"name": "large"}), "l_total")
    opt["train"]["accumulation_steps"] = 2
    opt["datasets"]["train"].update(batch_size_per_gpu=2, mini_batch_sizes=[2, 1])
    assert get_logged_values(run_pipeline(opt), "l_total") == pytest.approx(expected_losses, rel=1e-3)
    expected = load_checkpoint()["params_ema"]
    torch.testing.assert_close(expected, load_checkpoint(name="large")["params_ema"])
    Path("experiments/run/training_states/4.state").unlink()
    assert len(get_logged_values(run_pipeline(opt, "--auto_resume"), "l_total")) == 2
    torch.testing.assert_close(load_checkpoint()["params_ema"], expected, rtol=0, atol=0)


@pytest.mark.slow
def test_two_accumulating_ranks_match_one_large_batch(tmp_path, opt, run_pipeline):
    opt["train"].update(optim_g=SGD, ema_decay=0.5, accumulation_steps=2, freeze="body.0.estimator")
    arguments = "-m", "basicsr.train", "-opt", write_options(opt, tmp_path), "--launcher", "pytorch"
    result = run_torchrun(*arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    opt["train"]["accumulation_steps"], opt["datasets"]["train"]["batch_size_per_gpu"] = 1, 8
    run_pipeline(opt | {"name": "large"})
    torch.testing.assert_close(load_checkpoint()["params_ema"], load_checkpoint(name="large")["params_ema"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer["type"])
def test_optimizer_skips_non_finite_micro_batch_and_resumes_exactly(optimizer):
    step, expected, resumed = (build_step(optim_g=optimizer, accumulation_steps=2) for _ in range(3))
    for iteration in (1, 2):
        step(make_non_finite_batch(), 0.01)  # also before the optimizer has any state
        for current_step in (step, expected):
            current_step(make_batch(iteration), 0.01)
    assert_same_state(step, expected)
    assert step.guard.get_counts() == {"skipped": 2, "streak": 0}
    assert not torch.equal(step.clipped[0], resumed.clipped[0])
    keywords = {key: tuple(value) if key == "betas" else value for key, value in list(optimizer.items())[2:]}
    assert type(step.optimizer).__name__ == optimizer["type"] and keywords.items() <= step.optimizer.defaults.items()

    resumed.objective.load_state_dict(step.objective.state_dict())
    resumed.ema.load_state_dict(step.ema.state_dict())
    restore_state(resumed, copy.deepcopy(capture_state(step, 0, 4, 0)))
    for current_step in (step, resumed):
        current_step(make_batch(3), 0.02)
    assert_same_state(step, resumed)


@pytest.mark.parametrize(("name", "is_captured"), [("Adam", True), ("SGD", False), ("NAdam", False)])
def test_cuda_graph_contains_only_an_optimizer_that_skips_on_the_device(monkeypatch, name, is_captured):
    captured_functions = []

    def record_function(function, stream, warm_up):
        captured_functions.append(function)
        return function

    monkeypatch.setattr(step_module, "GraphedStep", record_function)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    graph_tuning = Tuning(channels_last=True, fused_optimiser=True, cuda_graph=True)
    options = {"optim_g": {"type": name, "lr": 0.1}, "accumulation_steps": 2}
    step, expected = build_step(graph_tuning, **options), build_step(**options)
    step.optimizer.param_groups[0]["capturable"] = False  # requires a GPU
    for batch, rate in ((make_batch(1), 0.1), (make_non_finite_batch(), 0.1), (make_batch(2), 0.01)):
        for current_step in (step, expected):
            current_step(batch, rate)
    assert_same_state(step, expected)
    captured_functions[0](make_batch(3))
    assert torch.equal(step.clipped[0], expected.clipped[0]) != is_captured


@pytest.mark.parametrize(
    ("saved", "current", "message"),
    [
        ({}, {"optim_g": {"type": "Adam", "lr": 1}}, "another network, loss or optimizer"),
        ({"optim_g": OPTIMIZERS[2]}, {"optim_g": OPTIMIZERS[2] | {"amsgrad": False}}, "or optimizer"),
        ({"freeze": "0.bias"}, {"freeze": "1.bias"}, "another train.freeze, which differs in 0.bias, 1.bias"),
    ],
)
def test_state_of_another_configuration_is_refused(saved, current, message):
    step = build_step(**saved)
    step(make_batch(1), 0.1)
    with pytest.raises(UserError, match=message):
        restore_state(build_step(**current), capture_state(step, 0, 1, 0))


@pytest.mark.parametrize(
    ("patterns", "frozen_prefixes"),
    [
        (["1"], ("1.",)),
        ("[01].weight", ("0.weight", "1.weight")),
        (["*", "!defence", "!2.bias"], ("0.", "1.", "2.weight")),
    ],
)
def test_frozen_entries_keep_their_values(patterns, frozen_prefixes):
    step = build_step(freeze=patterns, optim_g=SGD | {"weight_decay": 0.1})
    network = step.objective.network
    initial = copy.deepcopy(network.state_dict())
    for iteration in (1, 2, 3):
        network.train()  # as after a validation
        step(make_batch(iteration), 0.1)
    for module in (network, step.ema):
        unchanged = {key for key, value in module.state_dict().items() if torch.equal(value, initial[key])}
        assert unchanged == {key for key in initial if key.startswith(frozen_prefixes)}


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"freeze": ["0", "defense"]}, "'defense', which matches no parameter or buffer: did you mean 'defence'"),
        ({"freeze": ["*", "!x"]}, "'!x', which matches no"),
        ({"freeze": "!defence"}, "selects nothing"),
        ({"freeze": "*"}, "no parameter to train"),
        ({"accumulation_steps": 0}, "train.accumulation_steps cannot be 0"),
        ({"optim_g": SGD | {"type": "sgd"}}, "did you mean 'SGD'"),
        ({"optim_g": SGD | {"type": "LBFGS"}}, "several times"),
        ({"optim_g": SGD | {"type": "Muon"}}, "2D parameters"),
        ({"optim_g": SGD | {"betas": [0.9, 0.99]}}, "train.optim_g.betas is not a known key"),
        ({"optim_g": SGD | {"fused": True}}, "train.optim_g.fused is not a known key"),
        ({"optim_g": SGD | {"momentum": "high"}}, "train.optim_g.momentum cannot be 'high'"),
        ({"optim_g": SGD | {"momentum": -1}}, "Invalid momentum"),
        ({"optim_g": {"type": "Adam", "lr": 1, "betas": [0.9]}}, "train.optim_g.betas cannot be"),
        ({"optim_g": {"type": "Adam", "lr": 1, "eps": 0}}, "eps > 0"),
    ],
)
def test_invalid_key_is_reported(train, message):
    with pytest.raises(UserError, match=message):
        build_step(**train)


def test_soap_fits_correlated_inputs_far_faster_than_adam():
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(16, 16, generator=generator))[0]
    inputs = torch.randn(200, 32, 16, generator=generator) * torch.logspace(0, -2, 16) @ rotation
    expected = torch.randn(4, 16, generator=generator)

    def measure_error(optimizer_class):
        weight = torch.zeros_like(expected, requires_grad=True)
        optimizer = optimizer_class([weight], lr=0.05, betas=(0.9, 0.9), weight_decay=0)
        for batch in inputs:
            optimizer.zero_grad()
            (batch @ (weight - expected).T).square().mean().backward()
            optimizer.step()
        return (weight - expected).norm()

    assert measure_error(SOAP) < 0.3 * measure_error(torch.optim.AdamW)


def test_none_removes_a_keyword_of_another_optimizer():
    assert build_step(optim_g=SGD | {"betas": None}).config.optim_g.keywords == {"momentum": 0.9}


def test_tensorboard_shows_attacked_inputs_and_negatives(opt, run_pipeline):
    opt["datasets"]["train"].update(batch_size_per_gpu=8, input_attack=0.01, pds={"input_shot": [1e-3, 1e-3]})
    opt["train"]["total_iter"], opt["val"]["val_freq"], opt["logger"]["use_tb_logger"] = 2, 1, True
    run_pipeline(opt)
    events = EventAccumulator("tb_logger/run").Reload()

    def measure_noise(tag):
        """Return the mean second difference of the two rows of each sample, which is almost 0 in the toy images."""
        assert [event.step for event in events.Images(tag)] == [1, 2]
        pixels = np.asarray(Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)), float)
        return np.abs(np.diff(pixels.reshape(2, 16, 4, 16, 3), 2, axis=3)).mean((1, 3, 4))

    (inputs, brightened), (references, negatives) = map(measure_noise, ("attacks/input", "attacks/negative"))
    assert (inputs > 2).all() and (brightened > 2 * inputs).all()
    assert (negatives > references).all()
