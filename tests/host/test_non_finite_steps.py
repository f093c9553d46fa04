"""Steps whose loss or gradient is not finite."""

import copy
import math
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adllie_arch.errors import UserError
from adllie_model.plugin.builders import build_batch_planner, build_network, build_objective, build_training_config
from adllie_model.runtime.acceleration import Tuning
from adllie_model.training.batch import BatchPlanner
from adllie_model.training.guard import Guard
from adllie_model.training.step import TrainingStep
from tests.conftest import get_logged_values, load_checkpoint
from tests.training.test_step import build_batch_norm_network

CPU = torch.device("cpu")
BATCH_NORM_NETWORK = {"type": "DMFourLLIEPlus", "latt_nf": 4, "first_stage_nf": 4, "second_stage_nf": 8}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def build_step(opt, tuning, device=CPU, ddp=None, create_network=build_network):
    opt["network_g"], opt["train"]["ema_decay"], opt["train"]["grad_clip"] = BATCH_NORM_NETWORK, 0.9, 0.1
    torch.manual_seed(0)
    return TrainingStep(build_objective(opt, create_network(opt)), build_training_config(opt), tuning, device, ddp)


def make_batch(opt, seed):
    low, high = torch.rand(2, 2, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    return build_batch_planner(opt)({"lq": low / 4, "gt": high}, seed)


def copy_training_state(step):
    return copy.deepcopy([step.objective.state_dict(), step.ema.state_dict(), step.optimizer.state_dict()["state"]])


@pytest.fixture
def nan_iterations(monkeypatch):
    """A set to which a test adds the iterations whose input must be NaN."""
    iterations, original_call = set(), BatchPlanner.__call__

    def plan_with_nan(self, data, iteration):
        batch = original_call(self, data, iteration)
        return batch | {"lq": batch["lq"] * (math.nan if iteration in iterations else 1)}

    monkeypatch.setattr(BatchPlanner, "__call__", plan_with_nan)
    return iterations


@pytest.mark.parametrize("fused", [False, True])
def test_non_finite_input_loss_or_gradient_leaves_state_unchanged(opt, fused):
    tuning = Tuning(fused_optimiser=fused)
    step, reference_step = (
        build_step(opt, tuning, create_network=lambda _: build_batch_norm_network()) for _ in range(2)
    )
    batch = make_batch(opt, 1)
    for current_step in (step, reference_step):
        current_step(batch, 1e-2)
    initial_state = copy_training_state(step)
    step(batch | {"lq": batch["lq"] * math.nan}, 1e-2)
    step(batch | {"gt": batch["gt"] * math.inf}, 1e-2)
    for parameter in (step.clipped[0], step.unclipped[0]):
        with parameter.register_hook(lambda gradient: gradient + math.inf):
            assert step(batch, 1e-2)["l_total"].isfinite()
    torch.testing.assert_close(copy_training_state(step), initial_state, rtol=0, atol=0)
    assert step.guard.get_counts() == {"skipped": 4, "streak": 4}
    for current_step in (step, reference_step):
        current_step(make_batch(opt, 2), 1e-2)
    torch.testing.assert_close(copy_training_state(step), copy_training_state(reference_step), rtol=0, atol=0)
    assert step.guard.get_counts() == {"skipped": 4, "streak": 0}


def test_overflowing_batch_norm_statistic_is_restored():
    norm = torch.nn.BatchNorm1d(1)
    guard = Guard(norm, CPU, distributed=False)
    initial_state = guard.copy_statistics()
    loss = norm(torch.tensor([[1e30], [-1e30]])).sum()
    assert loss.isfinite()
    assert guard.check_finite([loss], initial_state) == 1
    assert [buffer.item() for buffer in norm.buffers()] == [0, 1, 0]


def test_fused_update_reads_no_value_on_the_host(opt):
    class HostReadCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
            return operation(*args, **kwargs or {})

    counts, batch = [], make_batch(opt, 1)
    unfused_step = build_step(opt, Tuning(), create_network=lambda _: build_batch_norm_network())
    for step in (build_step(opt, Tuning(fused_optimiser=True)), unfused_step):
        with HostReadCounter() as counter:
            step.update(batch)
        counts.append(counter.count)
    assert counts[0] == 0 < counts[1]


def test_skip_count_is_logged_and_restored_on_resume(run_pipeline, opt, nan_iterations):
    nan_iterations.update({2, 3, 5})
    opt["train"].update(total_iter=6, ema_decay=0.9)
    opt["logger"]["save_checkpoint_freq"] = 2
    assert get_logged_values(run_pipeline(opt), "skipped") == [1, 2, 2, 3, 3]
    expected = load_checkpoint()["params_ema"]
    for iteration in (4, 6):
        Path(f"experiments/run/training_states/{iteration}.state").unlink()
    assert get_logged_values(run_pipeline(opt, "--auto_resume"), "skipped") == [2, 2, 3, 3]
    torch.testing.assert_close(load_checkpoint()["params_ema"], expected, rtol=0, atol=0)


def test_consecutive_skips_stop_training_and_keep_last_finite_checkpoint(run_pipeline, opt, nan_iterations):
    nan_iterations.update(range(5, 100))
    opt["train"]["total_iter"] = 100
    opt["logger"].update(save_checkpoint_freq=2, keep_checkpoints=1, print_freq=100)
    with pytest.raises(UserError, match=r"in 20 steps, from iteration 5 on.* any state after \S+/2.state"):
        run_pipeline(opt)
    assert all(value.isfinite().all() for value in load_checkpoint(2)["params"].values())
    torch.testing.assert_close(load_checkpoint(22)["params"], load_checkpoint(4)["params"], rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("graph", [False, True])
def test_cuda_step_is_skipped_without_synchronization(opt, tmp_path, request, graph, distributed):
    if distributed:
        torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
    tuning = Tuning(channels_last=True, fused_optimiser=True, cuda_graph=True) if graph else Tuning()
    step = build_step(opt, tuning, torch.device("cuda", 0), {} if distributed else None)
    for seed in range(1, 16):  # past the warm-up, so that the next steps are replays
        step(batch := make_batch(opt, seed), 1e-3)
    initial_state = copy_training_state(step)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    step(batch | {"lq": batch["lq"] * math.nan}, 1e-3)
    torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(copy_training_state(step), initial_state, rtol=0, atol=0)
    step(batch, 1e-3)
    assert step.guard.get_counts() == {"skipped": 1, "streak": 0}
    assert not all(map(torch.equal, step.ema.state_dict().values(), initial_state[1].values()))
