"""Checkpoint pruning, the best checkpoint, and resuming from existing files."""

import math
import re
import tarfile
from pathlib import Path

import pytest
import torch

from adllie_arch.errors import UserError
from adllie_model.evaluation.validator import Validator
from adllie_model.files import open_atomic
from adllie_model.host.distributed import require_same_start_iteration
from tests.conftest import get_dataroots, get_logged_values, load_checkpoint

MODELS, STATES = Path("experiments/run/models"), Path("experiments/run/training_states")


def list_labels(directory):
    return {path.stem.removeprefix("net_g_") for path in directory.iterdir()}


@pytest.mark.parametrize(("keep_count", "expected_labels"), [(1, {"4", "5"}), (3, {"3", "4", "5"})])
def test_pruning_keeps_newest_checkpoints_and_a_fallback(run_pipeline, opt, keep_count, expected_labels):
    opt["train"]["total_iter"] = 5
    opt["logger"].update(save_checkpoint_freq=1, keep_checkpoints=keep_count, keep_best="psnr")
    run_pipeline(opt)
    assert (list_labels(STATES), list_labels(MODELS)) == (expected_labels, expected_labels | {"best", "latest"})


def test_corrupt_checkpoint_is_skipped_and_not_kept_as_fallback(run_pipeline, opt, capsys):
    opt["logger"].update(save_checkpoint_freq=2, keep_checkpoints=2)
    run_pipeline(opt)
    content = (MODELS / "net_g_4.pth").read_bytes()
    largest = max(load_checkpoint(4)["params"].values(), key=torch.numel).numpy().tobytes()
    (MODELS / "net_g_4.pth").write_bytes(content.replace(largest, bytes(len(largest))))
    (STATES / ".1f.partial").touch()
    opt["train"]["total_iter"], opt["logger"]["save_checkpoint_freq"] = 5, 100
    assert len(get_logged_values(run_pipeline(opt, "--auto_resume"), "l_pix")) == 3
    assert "Skipping iteration 4" in capsys.readouterr().err
    assert list_labels(STATES) == {"2", "4", "5"}


@pytest.mark.parametrize(("better", "iteration"), [("higher", 2), ("lower", 4)])
def test_best_checkpoint_survives_interrupted_validation(run_pipeline, opt, monkeypatch, better, iteration):
    scores, interrupted_iterations = {1: math.nan, 2: 9.0, 3: 5.0, 4: 1.0, 5: 2.0}, {2, 4}

    def validate(self, network, loader, iteration, *arguments):
        if iteration in interrupted_iterations:
            interrupted_iterations.remove(iteration)
            raise InterruptedError
        return {"psnr": scores[iteration]}

    monkeypatch.setattr(Validator, "__call__", validate)
    opt["train"]["total_iter"], opt["val"]["val_freq"], opt["val"]["metrics"]["psnr"]["better"] = 5, 1, better
    opt["logger"].update(save_checkpoint_freq=1, keep_best="psnr")
    for _ in range(2):
        with pytest.raises(InterruptedError):
            run_pipeline(opt, "--auto_resume")
    run_pipeline(opt, "--auto_resume")
    best = load_checkpoint("best")
    assert best["adllie"]["best"] == {"metric": "psnr", "dataset": "toy", "score": scores[iteration], "iter": iteration}
    torch.testing.assert_close(best["params"], load_checkpoint(iteration)["params"], rtol=0, atol=0)


def test_keep_best_requires_a_validation_metric(run_pipeline, opt):
    opt["logger"]["keep_best"] = "PSNR"
    with pytest.raises(UserError, match="did you mean 'psnr'"):
        run_pipeline(opt)
    del opt["datasets"]["val"]
    with pytest.raises(UserError, match=r"requires datasets\.val and val\.metrics"):
        run_pipeline(opt)


def test_ignored_network_loads_its_pretrained_file_on_resume(run_pipeline, opt):
    opt["logger"]["save_checkpoint_freq"] = 1
    run_pipeline(opt)
    opt["train"]["total_iter"], opt["train"]["optim_g"]["lr"] = 5, 0
    opt["path"] = {"pretrain_network_g": str(MODELS / "net_g_1.pth"), "ignore_resume_networks": ["network_g"]}
    run_pipeline(opt, "--auto_resume")
    torch.testing.assert_close(load_checkpoint()["params"], load_checkpoint(1)["params"], rtol=0, atol=0)


def test_restart_archives_previous_run(run_pipeline, opt):
    run_pipeline(opt)
    original_bytes = (MODELS / "net_g_4.pth").read_bytes()
    run_pipeline(opt | {"manual_seed": 2})
    assert [path.read_bytes() for path in Path("experiments").glob("run_archived_*/models/net_g_4.pth")] == [
        original_bytes
    ]


def test_format_1_files_resume_with_original_results(run_pipeline, opt, pairs):
    """The first release wrote the archive at iteration 2 of this run, and then logged the expected values."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        for member in archive:
            with open_atomic(MODELS.parent / member.name) as file:
                file.write(archive.extractfile(member).read())
    del opt["train"]["consist_opt"]
    opt["network_g"].update(type="RetinexFormer", num_blocks=[1, 1, 1])
    opt["train"]["optim_g"]["lr"] = 1e-2
    opt["train"].update(ema_decay=0.5, total_iter=6)
    opt["datasets"]["val"].update(get_dataroots(pairs))
    lines = run_pipeline(opt, "--auto_resume")
    assert get_logged_values(lines, "l_pix") == pytest.approx([0.16716, 0.13233, 0.16206, 0.14617], rel=1e-3)
    assert get_logged_values(lines, "psnr") == pytest.approx([16.3764], abs=0.01)


def test_stock_basicsr_loads_adllie_checkpoint(run_pipeline, opt):
    opt["train"]["ema_decay"] = 0.5
    (expected_psnr,) = get_logged_values(run_pipeline(opt), "psnr")
    del opt["train"], opt["datasets"]["train"]
    opt.update(
        model_type="SRModel", path={"pretrain_network_g": str(MODELS / "net_g_4.pth"), "param_key_g": "params_ema"}
    )
    assert float(re.search(r"# psnr: (\S+)", run_pipeline(opt, runner="test")[-1])[1]) == pytest.approx(
        expected_psnr, abs=1e-3
    )


def test_ranks_with_different_start_iterations_are_rejected(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.all_gather_object", lambda output, value: output.__setitem__(1, value))
    with pytest.raises(UserError, match="iterations 0 and 8"):
        require_same_start_iteration(8)
