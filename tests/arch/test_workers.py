"""Patches in worker threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from adllie_arch.cpu import patches
from adllie_arch.cpu.patches import run_tasks
from adllie_arch.defence.experts import DAMoE


@pytest.fixture(autouse=True)
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def list_worker_states(item_count=4):
    states = []

    def record_state(item):
        is_worker = threading.current_thread() is not caller
        states.append((is_worker, torch.get_num_threads(), torch.is_grad_enabled()))

    caller = threading.current_thread()
    with torch.no_grad():
        run_tasks(record_state, range(item_count), use_workers=True)
    return states


def test_workers_use_one_thread_and_leave_the_thread_count_unchanged():
    assert list_worker_states() == [(True, 1, False)] * 4
    with ThreadPoolExecutor(1) as executor:
        assert (torch.get_num_threads(), executor.submit(torch.get_num_threads).result()) == (2, 2)


@pytest.mark.parametrize(
    "create_context", [TorchFunctionMode, lambda: FlopCounterMode(display=False), lambda: torch.autocast("cpu")]
)
def test_thread_local_state_keeps_tasks_in_the_calling_thread(create_context, monkeypatch):
    monkeypatch.setattr(TorchFunctionMode, "__torch_function__", lambda _, f, types, a=(), k=None: f(*a, **k or {}))
    with create_context():
        assert list_worker_states() == [(False, 2, False)] * 4


def test_unbalanced_tasks_stay_in_the_calling_thread():
    assert list_worker_states(3) == [(False, 2, False)] * 3


def test_worker_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_tasks(lambda item: 1 / item, range(4), use_workers=True)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("create_context", [torch.no_grad, torch.inference_mode])
def test_patches_in_workers_equal_the_whole_map(create_context, monkeypatch):
    monkeypatch.setattr(patches, "PATCH_ELEMENTS", 2**10)
    torch.manual_seed(0)
    block, features, estimate = DAMoE(4), torch.randn(1, 4, 251, 390), torch.rand(1, 2)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    with create_context():
        actual = block(features, estimate)
    torch.testing.assert_close(actual, block(features, estimate).detach(), rtol=1e-4, atol=1e-4)
