"""The lock of the run directory, and rollbacks within it."""

import gc
import os
import signal
from collections import OrderedDict
from pathlib import Path

import filelock
import psutil
import pytest
import torch
from basicsr.utils import get_time_str, mkdir_and_rename

from adllie_arch.errors import UserError
from adllie_model.host.runner import _create_run_directory
from tests.conftest import get_logged_values, load_checkpoint, write_options
from tests.host.processes import read_output, run_torchrun, start_training, wait_until

RUN_DIRECTORY = Path("experiments/run")


def list_file_names(directory):
    return {path.name for path in Path(directory).glob("*/*") if path.suffix in (".pth", ".state")}


def test_live_run_blocks_its_name_until_it_is_killed(run_pipeline, opt):
    opt["logger"]["save_checkpoint_freq"], opt["train"]["total_iter"] = 1, 10**6
    opt["datasets"]["train"]["num_worker_per_gpu"] = 1
    with start_training(opt) as process:
        assert wait_until((RUN_DIRECTORY / "training_states/1.state").exists, process), read_output()
        os.killpg(process.pid, signal.SIGSTOP)  # the worker too, so that it outlives its parent
        opt["train"]["total_iter"], opt["datasets"]["train"]["num_worker_per_gpu"] = 1, 0
        for arguments in ([], ["--auto_resume"]):
            with pytest.raises(UserError, match="another process is running 'run'"):
                run_pipeline(opt, *arguments)
        assert not list(Path("experiments").glob("run_archived_*"))
        run_pipeline(opt | {"name": "other"})

        (worker,) = psutil.Process(process.pid).children()
        process.kill()
        process.join()
        assert any("Resuming training" in line for line in run_pipeline(opt, "--auto_resume"))
        assert worker.is_running()


@pytest.mark.parametrize(("runner", "parent_name"), [("test", "results"), ("train", "tb_logger")])
def test_locked_output_directory_is_not_renamed(run_pipeline, opt, runner, parent_name):
    run_pipeline(opt)
    Path("experiments/run/models/net_g_latest.pth").rename("weights.pth")
    opt["path"], opt["logger"]["use_tb_logger"] = {"pretrain_network_g": "weights.pth"}, True
    Path(parent_name, "run").mkdir(parents=True)
    with filelock.FileLock(Path(parent_name, ".run.lock")), pytest.raises(UserError, match="another process"):
        run_pipeline(opt, runner=runner)
    assert not list(Path().glob("*/run_archived_*"))


def test_rerun_within_one_second_keeps_every_archive(run_pipeline, opt):
    for name in ("run", f"run_archived_{get_time_str()}"):
        Path("experiments", name, "models").mkdir(parents=True)
    _create_run_directory(
        lambda _: mkdir_and_rename(str(RUN_DIRECTORY)),
        OrderedDict(opt, is_train=True, rank=0, dist=False, path={"experiments_root": RUN_DIRECTORY}),
    )
    assert len(list(Path("experiments").glob("run_archived_*"))) == 2


def test_finished_run_releases_its_lock_in_a_live_process(run_pipeline, opt):
    run_pipeline(opt)
    gc.collect()
    with filelock.FileLock("experiments/.run.lock", timeout=0) as lock:
        assert lock.is_locked


@pytest.mark.slow
def test_locked_run_directory_is_reported_under_torchrun(tmp_path, opt):
    (tmp_path / "experiments").mkdir()
    with filelock.FileLock(tmp_path / "experiments/.run.lock"):
        arguments = "-m", "adllie", "train", "-opt", write_options(opt, tmp_path), "--launcher", "pytorch"
        result = run_torchrun(*arguments, cwd=tmp_path)
    assert result.returncode != 0
    assert "adllie: another process is running 'run'" in result.stderr
    assert not (tmp_path / RUN_DIRECTORY).exists()


def test_rollback_archives_later_files_and_auto_resume_continues_it(run_pipeline, opt):
    opt["logger"].update(save_checkpoint_freq=1, keep_best="psnr")
    run_pipeline(opt)
    original_weights = load_checkpoint(4)["params"]
    opt["path"], opt["train"]["total_iter"] = {"resume_state": "experiments/run/training_states/2.state"}, 3
    run_pipeline(opt)
    expected_names = {"3.state", "4.state", *(f"net_g_{label}.pth" for label in (3, 4, "best", "latest"))}
    assert list_file_names(RUN_DIRECTORY / "rollback_1") == expected_names
    assert load_checkpoint("best")["adllie"]["best"]["iter"] == 3

    opt["train"]["total_iter"] = 5  # a requeued job still has resume_state in its file
    assert len(get_logged_values(run_pipeline(opt, "--auto_resume"), "l_pix")) == 2

    opt["path"], opt["train"]["total_iter"] = {"resume_state": "experiments/run/rollback_1/training_states/4.state"}, 4
    run_pipeline(opt)
    torch.testing.assert_close(load_checkpoint()["params"], original_weights, rtol=0, atol=0)


def test_resume_from_newest_state_archives_nothing(run_pipeline, opt):
    run_pipeline(opt)
    run_pipeline(opt | {"path": {"resume_state": "experiments/run/training_states/4.state"}})
    assert not (RUN_DIRECTORY / "rollback_1").exists()


def test_resume_from_another_run_archives_every_state_of_this_name(run_pipeline, opt):
    opt["logger"]["save_checkpoint_freq"] = 2
    run_pipeline(opt)
    original_names = list_file_names(RUN_DIRECTORY)
    run_pipeline(opt | {"name": "other"})
    run_pipeline(opt | {"path": {"resume_state": "experiments/other/training_states/4.state"}})
    assert list_file_names(RUN_DIRECTORY / "rollback_1") == original_names
