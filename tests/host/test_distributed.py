"""Two ranks over gloo. The slow tests start them with real launchers."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml

from adllie_arch import NETWORKS
from tests.conftest import load_checkpoint, write_options
from tests.host import two_ranks
from tests.host.processes import BASICSR_DIRECTORY, run_forked, run_python, run_torchrun
from tests.host.recipes import RECIPES, load_recipe

QUICK_RECIPES = "train_FourLLIE_plus", "train_LEDNet_plus"  # both have side outputs


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def train_on_two_ranks(tmp_path, monkeypatch):
    """A function that trains several runs in one pair of processes, and returns each run's record of both ranks."""
    monkeypatch.chdir(tmp_path)

    def train_runs(options_by_name):
        for name, opt in options_by_name.items():
            Path(f"{name}.yml").write_text(yaml.safe_dump(opt, sort_keys=False))
        files = [f"{name}.yml" for name in options_by_name]
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "WORLD_SIZE": "2"}
        assert run_forked(two_ranks.train_rank, *((files, environment | {"RANK": rank}) for rank in "01")) == [0, 0]
        return {name: [torch.load(f"{name}.{rank}.pt") for rank in range(2)] for name in options_by_name}

    return train_runs


def assert_same_weights(first, second, name):
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0, msg=lambda text: f"{name}: {text}")


def assert_data_parallel(first, second, name):
    """The ranks get different samples and attacks, and end with equal weights."""
    assert (first["iteration"], first["skipped"]) == (2, 0), name
    assert_same_weights(first, second, name)
    for key in ("gt", "draws"):
        assert not any(torch.equal(one, other) for one in first[key] for other in second[key]), name


@pytest.mark.parametrize("name", QUICK_RECIPES)
def test_ranks_stay_synchronized_for_a_plus_network(train_on_two_ranks, pairs, name):
    assert_data_parallel(*train_on_two_ranks({name: load_recipe(name, pairs)})[name], name)


def test_ranks_stay_synchronized_after_skipped_steps_signals_and_fallbacks(train_on_two_ranks, opt, tmp_path):
    del opt["train"]["consist_opt"]
    opt["network_g"], opt["val"]["val_freq"] = {"type": "BatchNormNet"}, 2
    opt["logger"]["keep_best"], opt["find_unused_parameters"] = "psnr", True
    fault_runs = {name: opt | {"name": name} for name in ("uninterrupted", "infinite", "signalled", "fallback")}
    records = train_on_two_ranks(fault_runs | {"resumed": fault_runs["signalled"]})

    assert not list(tmp_path.glob("experiments/*_archived_*"))  # only rank 0 creates the run directory

    assert [record["skipped"] for record in records["infinite"]] == [1, 1]
    assert_same_weights(*records["infinite"], "infinite")

    assert [(record["iteration"], record["exit_code"]) for record in records["signalled"]] == [(1, 143), (1, 143)]
    for resumed, uninterrupted in zip(records["resumed"], records["uninterrupted"], strict=True):
        assert_same_weights(resumed, uninterrupted, "resumed")

    for record, uninterrupted in zip(records["fallback"], records["uninterrupted"], strict=True):
        assert record["tuning"] == "eager float32"  # although only rank 1 has failed
        assert_same_weights(record, uninterrupted, "fallback")


@pytest.mark.slow
def test_ranks_stay_synchronized_for_other_recipes(train_on_two_ranks, pairs):
    recipes = {name: load_recipe(name, pairs) for name in RECIPES if name not in QUICK_RECIPES}
    tested_networks = {load_recipe(name, pairs)["network_g"]["type"] for name in RECIPES}
    assert tested_networks >= {name for name in NETWORKS if "Plus" in name}
    for name, records in train_on_two_ranks(recipes).items():
        assert_data_parallel(*records, name)


@pytest.mark.parametrize("uses_launcher", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_ranks_match_one_rank_with_twice_the_batch(train_on_two_ranks, opt, run_pipeline, uses_launcher):
    opt["train"].update(ema_decay=0.5, grad_clip=0.01)
    opt["val"]["val_freq"], opt["datasets"]["train"]["num_worker_per_gpu"] = 2, 1
    if uses_launcher:
        launcher = "-m", "torch.distributed.launch", "--standalone", "--nproc-per-node=2"  # passes --local-rank
        arguments = "-opt", write_options(opt, Path()), "--launcher", "pytorch"
        result = run_python(*launcher, BASICSR_DIRECTORY / "train.py", *arguments)
        assert result.returncode == 0, result.stderr
    else:
        train_on_two_ranks({"run": opt})
    opt["datasets"]["train"]["batch_size_per_gpu"] *= 2
    run_pipeline(opt | {"name": "one"})
    torch.testing.assert_close(
        load_checkpoint()["params_ema"], load_checkpoint(name="one")["params_ema"], rtol=0, atol=1e-4
    )


@pytest.mark.slow
def test_failing_rank_terminates_the_job(tmp_path, opt):
    opt["train"]["total_iter"] = 10**6
    result = run_torchrun(two_ranks.__file__, write_options(opt | {"name": "failing"}, tmp_path), cwd=tmp_path)
    assert result.returncode == 1
    assert "rank 1 has failed" in result.stderr


@pytest.mark.slow
def test_slurm_launcher_starts_two_ranks_with_stub_scontrol(tmp_path, opt):
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1")
    (tmp_path / "scontrol").chmod(0o755)
    opt["dist_params"] = {"backend": "nccl", "port": find_free_port()}
    command = BASICSR_DIRECTORY / "train.py", "-opt", write_options(opt, tmp_path), "--launcher", "slurm"
    slurm = {"SLURM_NTASKS": "2", "SLURM_NODELIST": "here", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: run_python(*command, cwd=tmp_path, SLURM_PROCID=rank, **slurm), "01")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "World size (gpu number): 2" in first.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fast_path_trains_and_resumes_under_nccl(tmp_path, opt):
    opt.update(num_gpu="auto")
    opt["train"].update(total_iter=40, ema_decay=0.9, fast=True)
    opt["logger"]["save_checkpoint_freq"], opt["val"]["val_freq"] = 20, 20
    command = "-m", "basicsr.train", "-opt", write_options(opt, tmp_path), "--launcher", "pytorch", "--auto_resume"
    for iteration_count in (40, 60):
        overrides = "--force_yml", f"train:total_iter={iteration_count}"
        result = run_torchrun(*command, *overrides, cwd=tmp_path, rank_count=min(torch.cuda.device_count(), 2))
        assert result.returncode == 0, result.stderr
        assert "cuda_graph" in result.stderr
        assert "skipped" not in result.stderr
    assert "Resuming training from epoch: 0, iter: 40" in result.stderr
