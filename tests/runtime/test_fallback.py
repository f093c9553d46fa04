"""Failures of the fast path, injected into the compiler and into capture, against an eager run."""

import contextlib
import copy
import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from adllie_arch import Defended
from adllie_arch.errors import UserError
from adllie_model.plugin.builders import build_objective, build_training_config
from adllie_model.runtime.acceleration import MIN_COMPILED_STEPS, Tuning, choose_tuning
from adllie_model.runtime.cuda_graph import GraphedStep
from adllie_model.training.step import TrainingStep, seed_global_generators
from tests.runtime.simulated_cuda import simulate_streams
from tests.training.test_step import make_batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TUNED = Tuning(channels_last=True, fused_optimiser=True)


class Stateful(nn.Module):
    """Has every kind of state that a repeated forward pass would advance."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.Dropout(0.2))
        self.call_count, self.rejects_autocast = 0, False

    def forward(self, image):
        self.call_count += 1
        output = self.layers(image) * (1 + self.call_count + random.random())
        if self.rejects_autocast and torch.is_autocast_enabled(image.device.type):
            raise TypeError("no bf16 kernel")
        return output


def train(opt, network, tuning, fast="auto", prepare_step=id):
    """Return the weights, the EMA and the log lines after six steps."""
    lines, config = [], replace(build_training_config(opt), fast=fast, ema_decay=0.5)
    step = TrainingStep(build_objective(opt, copy.deepcopy(network)), config, tuning, DEVICE, log=lines.append)
    prepare_step(step)
    for iteration in range(6):
        seed_global_generators(0, iteration, 0, DEVICE)
        step(make_batch(opt, iteration), 1e-3)
    return [step.objective.state_dict(), step.ema.state_dict()], [line for line in lines if "cannot" in line]


def assert_falls_back(opt, network, tuning, expected_line, **options):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        weights, lines = train(opt, network, tuning, **options)
        torch.testing.assert_close(weights, train(opt, network, Tuning())[0], rtol=0, atol=1e-4)
    assert lines == [expected_line]
    with pytest.raises(UserError, match="the step cannot be"):
        train(opt, network, tuning, fast=True, **options)


@pytest.fixture
def network():
    return Defended(Stateful(), sites="layers.0")


def test_a_compiler_failure_ends_in_the_weights_of_an_eager_run(opt, network, monkeypatch):
    def fail_compiling(*arguments, **options):
        raise RuntimeError("ptxas has crashed\nwith a long log")

    torch._dynamo.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail_compiling)
    line = "The step cannot be compiled (ptxas has crashed). Continuing with: channels_last, fused_optimiser."
    assert_falls_back(opt, network, replace(TUNED, compiled=True), line)


def test_a_network_that_fails_in_bf16_trains_in_float32(opt, network):
    network.network.rejects_autocast = True
    line = "The step cannot be tuned (no bf16 kernel). Continuing with: fused_optimiser."
    assert_falls_back(opt, network, replace(TUNED, bf16=True), line)


def test_a_capture_failure_ends_in_the_weights_of_an_eager_run(opt, network, monkeypatch):
    is_capturing = []

    @contextlib.contextmanager
    def capture(graph):
        is_capturing.append(True)
        try:
            yield
        finally:
            is_capturing.clear()

    def fail_in_backward_pass(gradient):
        if is_capturing or (DEVICE.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            raise RuntimeError("operation not permitted")

    if DEVICE.type == "cpu":
        simulate_streams(monkeypatch.setattr, capture)
    line = "The step cannot be captured (operation not permitted). Continuing with: channels_last, fused_optimiser."
    assert_falls_back(
        opt,
        network,
        replace(TUNED, cuda_graph=True),
        line,
        prepare_step=lambda step: next(step.objective.parameters()).register_hook(fail_in_backward_pass),
    )


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("synchronize", [lambda output: output.sum().item(), lambda output: torch.cuda.synchronize()])
def test_a_network_that_synchronizes_trains_without_a_graph(opt, network, synchronize):
    network.network.register_forward_hook(lambda module, inputs, output: [synchronize(output), output][1])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        weights, (line,) = train(opt, network, replace(TUNED, cuda_graph=True))
        torch.testing.assert_close(weights, train(opt, network, Tuning())[0], rtol=0, atol=1e-4)
    assert line.startswith("The step cannot be captured")


def test_auto_compiles_only_a_run_that_repays_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr("adllie_model.runtime.acceleration.can_build_kernels", lambda device: True)
    cases = [("auto", MIN_COMPILED_STEPS - 1), ("auto", MIN_COMPILED_STEPS), (True, 1)]
    tunings = [choose_tuning(fast, torch.device("cuda"), step_count=count) for fast, count in cases]
    assert [(tuning.compiled, tuning.cuda_graph) for tuning in tunings] == [(False, True), (True, True), (True, True)]
    assert "not compiled" in str(tunings[0])


def test_graphed_step_runs_each_batch_and_captures_each_shape_once(monkeypatch):
    stepped, graphs, recording = [], [], []

    def step(batch):
        def run_step():
            stepped.append(batch["lq"].flatten()[0].item())

        if recording:
            recording[0].replay = run_step
        else:
            run_step()
        return {}

    @contextlib.contextmanager
    def record(graph):
        graphs.append(graph)
        recording.append(graph)
        yield
        recording.clear()

    graphed = GraphedStep(step, simulate_streams(monkeypatch.setattr, record), warm_up=2)
    for number in range(10):
        graphed({"lq": torch.full((2 if number < 5 else 3,), number)})
    assert stepped == list(range(10))
    assert len(graphs) == 2
