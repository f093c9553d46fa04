"""Signals, SIGKILL and a full disk, tested on real processes."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch

from adllie_model.evaluation.validator import Validator
from adllie_model.training.shutdown import ShutdownHandler
from tests.conftest import load_checkpoint
from tests.host.processes import (
    assert_resume_matches_uninterrupted_run,
    read_output,
    start_training,
    wait_for_exit,
    wait_until,
)

RUN_DIRECTORY = Path("experiments/run")


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch, opt):
    monkeypatch.chdir(tmp_path)
    opt["train"].update(ema_decay=0.9, mixing_augs={"mixup": True})


def list_saved_iterations():
    return sorted(int(path.stem) for path in RUN_DIRECTORY.glob("training_states/*.state"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_process_group_saves_and_exits(opt, signal_number):
    opt["train"]["total_iter"] = opt["logger"]["save_checkpoint_freq"] = 10**6
    opt["datasets"]["train"]["num_worker_per_gpu"] = 2
    with start_training(opt) as process:
        assert wait_until(lambda: "iter:       3," in read_output(), process), read_output()
        os.killpg(process.pid, signal_number)
        assert wait_for_exit(process) == 128 + signal_number, read_output()
    (iteration,) = list_saved_iterations()
    assert f"Stopped and saved at iteration {iteration}" in read_output()
    assert "Traceback" not in read_output()
    opt["train"]["total_iter"] = iteration + 2
    assert_resume_matches_uninterrupted_run(opt)


def test_signal_interrupts_validation(run_pipeline, opt, monkeypatch):
    def validate(*arguments):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("validation continued after the signal")

    monkeypatch.setattr(Validator, "__call__", validate)
    opt["val"]["val_freq"], handler = 2, signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run_pipeline(opt)
    assert list_saved_iterations() == [2]
    assert signal.getsignal(signal.SIGTERM) is handler


def test_second_sigint_exits_only_after_debounce_interval():
    shutdown_handler = ShutdownHandler(torch.tensor(0), distributed=False)
    shutdown_handler.install_handlers()
    try:
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        shutdown_handler.received_at -= 5
        signal.raise_signal(signal.SIGTERM)
        assert shutdown_handler.poll(1).signal == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        shutdown_handler.close()


def test_failed_save_is_reported_and_keeps_earlier_files(opt):
    opt["logger"].update(save_checkpoint_freq=2, keep_checkpoints=1)
    with start_training(opt) as process:
        assert wait_for_exit(process) == 0, read_output()
    original_files = {path: path.read_bytes() for path in RUN_DIRECTORY.glob("*/*")}
    opt["train"]["total_iter"] = 8
    with start_training(
        opt, "--auto_resume", file_size_limit=(RUN_DIRECTORY / "models/net_g_4.pth").stat().st_size // 2
    ) as process:
        assert wait_for_exit(process) == 1
    assert "net_g_6.pth (File too large): free some space" in read_output()
    assert {path: path.read_bytes() for path in RUN_DIRECTORY.glob("*/*")} == original_files
    assert_resume_matches_uninterrupted_run(opt)


def test_resume_after_sigkill_is_bit_identical(opt):
    opt["train"]["total_iter"] = 10**6
    opt["logger"].update(save_checkpoint_freq=1, keep_checkpoints=2)
    with start_training(opt) as process:
        assert wait_until(lambda: max(list_saved_iterations(), default=0) >= 3, process), read_output()
        assert wait_until(lambda: any(RUN_DIRECTORY.glob("*/.*.partial")), process), (
            read_output()
        )  # a save is in progress
        process.kill()
        assert wait_for_exit(process) == -signal.SIGKILL, read_output()
    opt["train"]["total_iter"] = list_saved_iterations()[-1] + 2
    assert_resume_matches_uninterrupted_run(opt)
    assert not list(RUN_DIRECTORY.glob("*/.*"))


@pytest.mark.slow
def test_resume_after_thirty_sigkills_is_bit_identical(opt):
    opt["network_g"] = {"type": "DMFourLLIEPlus", "latt_nf": 4, "first_stage_nf": 4, "second_stage_nf": 8}
    opt["train"]["total_iter"], opt["val"]["val_freq"] = 10**6, 3
    opt["logger"].update(save_checkpoint_freq=1, keep_checkpoints=2, keep_best="psnr")
    rng, interrupted_save_count = random.Random(0), 0
    for kill_index in range(30):
        opt["datasets"]["train"]["num_worker_per_gpu"] = rng.randrange(3)
        with start_training(opt, "--auto_resume") as process:
            assert wait_until(lambda: "Training statistics" in read_output(), process), read_output()
            if kill_index % 5:  # every fifth kill occurs during start-up
                assert wait_until(lambda: "Saving models" in read_output(), process), read_output()
            time.sleep(rng.random())
            if kill_index % 2:
                directory = RUN_DIRECTORY / rng.choice(["models", "training_states"])
                assert wait_until(lambda directory=directory: any(directory.glob(".*.partial")), process), read_output()
            process.kill()
            assert wait_for_exit(process) == -signal.SIGKILL, read_output()
        assert "Skipping iteration" not in read_output()
        interrupted_save_count += any(RUN_DIRECTORY.glob("*/.*.partial"))
    print(f"{interrupted_save_count} kills interrupted a save, over {list_saved_iterations()[-1]} iterations")
    assert interrupted_save_count >= 10
    opt["train"]["total_iter"] = list_saved_iterations()[-1] + 2
    assert_resume_matches_uninterrupted_run(opt)
    assert load_checkpoint("best")["adllie"] == load_checkpoint("best", "uninterrupted")["adllie"]
    assert len(list_saved_iterations()) == 2
    assert not list(RUN_DIRECTORY.glob("*/.*"))
