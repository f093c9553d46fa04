"""adllie sweep"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock

from adllie.cli import main
from adllie.experiments import jobs
from adllie.experiments.rows import build_rows
from adllie_arch import registry, user_modules
from adllie_arch.user_modules import read_imported_sources
from adllie_model.host.command_line import apply_overrides
from tests.conftest import ROOT, TINY_RETINEXFORMER, load_checkpoint
from tests.experiments.test_report import parse_markdown_rows

NETWORK_SOURCE = """
from torch import nn
from adllie_arch import register_network

@register_network
class SweepNet(nn.Conv2d):
    def __init__(self, size=1):
        super().__init__(3, 3, size, padding="same")
"""
PHASES = "datasets:train:iters=[2,2] datasets:train:gt_sizes=[8,16] datasets:train:mini_batch_sizes=[2,1]"


@pytest.fixture
def option_file(opt, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/sweep_net.py").write_text(NETWORK_SOURCE)
    del opt["train"]["consist_opt"]
    opt |= {"imports": ["sweep_net.py"], "network_g": {"type": "SweepNet"}}
    (tmp_path / "project/net.yml").write_text(yaml.safe_dump(opt))
    return tmp_path / "project/net.yml"


@pytest.fixture
def run_sweep(run_pipeline, option_file, monkeypatch, capsys):
    """Run the command with its jobs in this process. Returns its stdout; `run_sweep.jobs` lists the launched jobs."""

    def launch_job(job, file):
        run_command.jobs.append(job)
        run_pipeline(yaml.safe_load(file.read_text()), *["--auto_resume"] * (job.runner == "train"), runner=job.runner)

    def run_command(command_line):
        run_command.jobs = []
        monkeypatch.setattr(user_modules, "_imported_modules", [])  # as in a new process
        capsys.readouterr()
        main(["sweep", str(option_file), "--seeds", "1", *shlex.split(command_line)])
        return capsys.readouterr().out

    monkeypatch.setattr(jobs, "launch_job", launch_job)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(registry, "_user_factories", {})
    yield run_command
    sys.modules.pop("sweep_net", None)


def test_sweep_reports_each_row_and_reuses_finished_runs(run_sweep, capsys):
    text = run_sweep("--grid network_g:size=1,3 --seeds 2 --set logger:use_tb_logger=true")
    names = [job.name.rpartition("_")[0] for job in run_sweep.jobs[::2]]
    assert names == ["size=1_seed1", "size=3_seed1", "size=1_seed2", "size=3_seed2"]
    assert all(any(Path("sweeps/net/tb_logger", job.name).iterdir()) for job in run_sweep.jobs[::2])
    first, second = (json.loads(job.output_path.read_text())["mean"]["psnr"] for job in run_sweep.jobs[3::4])
    cells = [cell.strip("*") for cell in parse_markdown_rows(text)["size=3"]]
    assert first != second
    assert cells[:3] == ["2 of 2", "84", f"{(first + second) / 2:.2f} +- {abs(first - second) / 2**0.5:.2f}"]
    assert run_sweep("--grid network_g:size=1,3 --seeds 2") == text
    assert not run_sweep.jobs
    main(["report", str(Path("sweeps/net").rename("moved"))])
    assert capsys.readouterr().out + "\n" == text


def test_report_lists_the_defaults_in_which_rows_differ(run_sweep, run_pipeline):
    rows = {"plain": "RetinexFormer", "plus": "RetinexFormerPlus"}
    blocks = {name: {"network_g": {"type": kind, **TINY_RETINEXFORMER}} for name, kind in rows.items()}
    Path("rows.yml").write_text(yaml.safe_dump(blocks))
    text = run_sweep("--rows rows.yml --iters 1")
    assert "plus differs from plain in datasets:train:input_attack = 0.5 (not 0.0); network_g:" in text
    assert "network_g:type = RetinexFormerPlus (not RetinexFormer)." in text and "no effect" not in text
    checkpoint = run_sweep.jobs[2].output_path
    resolved = yaml.safe_load((checkpoint.parents[1] / "resolved_options.yml").read_text())
    assert resolved["datasets"]["train"]["input_attack"] == 0.5 and resolved["train"]["optim_g"]["eps"] == 1e-8
    run_pipeline(resolved | {"name": "run", "path": {}})
    torch.testing.assert_close(load_checkpoint()["params"], torch.load(checkpoint)["params"], rtol=0, atol=0)


def test_report_names_a_row_whose_options_changed_no_score(run_sweep):
    assert "grad_clip=1e9 has exactly the scores of grad_clip=1e8" in run_sweep("--grid train:grad_clip=1e8,1e9")


def test_fingerprint_follows_the_file_behind_a_hub_name(tmp_path, monkeypatch):
    fingerprints = []
    for revision in ("first", "second"):
        (file := tmp_path / revision).write_text(revision)
        monkeypatch.setattr("adllie_arch.weights._download_hub_file", lambda name, file=file: file)
        fingerprints.append(jobs.compute_fingerprint(block := {"pretrain_network_g": "hf:owner/repo/net.pth"}))
        assert block == {"pretrain_network_g": str(file)}
    assert fingerprints[0] != fingerprints[1]


def test_other_metrics_repeat_only_the_test_and_keep_the_earlier_manifest(run_sweep):
    run_sweep("")
    earlier_manifest = Path("sweeps/net/sweep.json").read_text()
    assert "SSIM" in run_sweep("--metrics ssim")
    assert [job.runner for job in run_sweep.jobs] == ["test"]
    assert earlier_manifest in [path.read_text() for path in Path("sweeps/net").glob("sweep_*.json")]


def test_edited_module_starts_new_runs(run_sweep, option_file):
    run_sweep("")
    assert run_sweep("--dry-run").startswith("finished\tbaseline_seed1_")
    option_file.with_name("sweep_net.py").write_text(NETWORK_SOURCE + "SCALE = 2")
    assert run_sweep("--dry-run").startswith("pending\t")


def test_job_is_not_launched_after_its_module_changes(opt, tmp_path):
    (module := tmp_path / "network.py").write_text("SCALE = 1")
    job = jobs.Job.from_options("run", opt | {"imports": [str(module)]}, tmp_path)
    module.write_text("SCALE = 2")
    with pytest.raises(ValueError, match="changed after"):
        jobs.launch_job(job, tmp_path / "absent.yml")


def test_entry_point_source_counts_only_for_a_network_that_is_not_built_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(jobs, "_list_entry_point_modules", lambda: ["plugin_net"])

    def compute_digests(source):
        (tmp_path / "plugin_net.py").write_text(source)
        return [jobs.compute_source_digest({"network_g": {"type": name}}) for name in ("FourLLIE", "PluginNet")]

    before, after = compute_digests("SCALE = 1"), compute_digests("SCALE = 2")
    assert before[0] == after[0] and before[1] != after[1]


def test_imported_sources_include_only_reachable_neighbours(tmp_path, monkeypatch):
    sources = {
        "entry.py": "import torch, helper\ndef build():\n    from blocks.conv import Conv",
        "helper.py": "import entry",
        "blocks/conv.py": "from . import norm",
        "blocks/norm.py": "",
        "blocks/unused.py": "",
        "plot.py": "",
    }
    (tmp_path / "blocks").mkdir()
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    by_path, by_name, package = read_imported_sources([str(tmp_path / "entry.py"), "entry", "blocks.conv"])
    assert by_path.keys() == by_name.keys() == {"entry.py", "helper.py", "blocks/conv.py", "blocks/norm.py"}
    assert package.keys() == {"blocks/conv.py", "blocks/norm.py", "blocks/unused.py"}


def test_data_root_without_images_is_hashed(tmp_path):
    content_digests = set()
    for content in ("1", "2"):
        (tmp_path / "pairs.h5").write_text(content)
        content_digests.add(jobs.compute_content_digest.__wrapped__(tmp_path))
    assert len(content_digests) == 2


@pytest.mark.parametrize(
    ("name", "expected_changes"),
    [
        ("adllie_arch/networks/fourllie.py", [True, True]),
        ("adllie_model/training/step.py", [True, True]),
        ("adllie_model/metrics/fidelity.py", [False, True]),
        ("adllie_model/image_io/formats/jpeg.py", [False, False]),
        ("adllie_model/inference/onnx_export.py", [False, False]),
        ("adllie/robustness/plots.py", [False, False]),
    ],
)
def test_code_digest_covers_only_what_a_job_runs(tmp_path, monkeypatch, name, expected_changes):
    monkeypatch.setattr(jobs, "SOURCE_ROOT", tmp_path)
    compute_code_digest = jobs.compute_code_digest.__wrapped__
    before = {is_training: compute_code_digest(is_training) for is_training in (True, False)}
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("VALUE = 1")
    assert [compute_code_digest(key) != digest for key, digest in before.items()] == expected_changes


def test_content_digest_follows_the_decoder(pairs, monkeypatch):
    before = jobs.compute_content_digest.__wrapped__(pairs)
    monkeypatch.setattr("adllie_model.data.storage.decode_image", lambda *_: np.zeros((1, 1, 3), np.uint8))
    assert jobs.compute_content_digest.__wrapped__(pairs) != before


def test_locked_job_is_deferred(opt, tmp_path, monkeypatch):
    first, second = (jobs.Job.from_options(stem, opt, tmp_path) for stem in ("first", "second"))
    lock, launched = FileLock(tmp_path / f"{first.name}.lock"), []
    monkeypatch.setattr(jobs, "launch_job", lambda job, file: (launched.append(job), lock.release()))
    lock.acquire()
    jobs.run_jobs([first, second], tmp_path)
    assert launched == [second, first]


def test_row_names_stay_inside_the_output_directory(run_sweep):
    Path("rows.yml").write_text("'../a|b': {train:grad_clip: 1}\n'=debug 5%':\n")
    names = [line.split("\t")[1] for line in run_sweep("--rows rows.yml --dry-run").splitlines()]
    assert [name.partition("_seed")[0] for name in names] == ["a_b", "Debug_5"]
    assert not Path("sweeps").exists()


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--grid train:optim_g:lr=1e-3,fast", "row 'lr=fast': train.optim_g.lr"),
        ("--grid network_g:type=SweepNet,SweepNett", "did you mean 'SweepNet'"),
        ("--grid network_g:sise=1,3", "did you mean 'size'"),
        ("--grid trian:total_iter=1,2", "did you mean 'train'"),
        ("--grid network_g:size=1,-1", "row 'size=-1': .*negative"),
        ("--grid lr=1,2", "lr is not a top-level key"),
        (f"--grid datasets:train:batch_size_per_gpu=2,8 --set {PHASES}", "batch_size_per_gpu has no effect"),
        ("--grid train:mixing_augs:mixup_beta=1,2 network_g:size=1,3", "mixup_beta has no effect"),
        ("--grid datasets:train:pds:physical=true,false", "physical has no effect"),
        ("--grid datasets:train:input_attack=~,0", "input_attack has no effect"),
        ("--grid train:scheduler:gamma=0.1,0.2 --set train:total_iter=2", "gamma has no effect"),
        ("--grid train:total_iter=4,8 --iters 4 --set train:scheduler=~", "total_iter has no effect"),
        ("--grid manual_seed=1,2", "use --seeds"),
        ("--grid train:grad_clip=1,,2", "empty or repeated"),
        ("--grid train:grad_clip=1 train:grad_clip=2", "twice"),
        ("--grid train:grad_clip", "KEY=VALUE"),
        ("--grid " + " ".join(f"train:key{index}=1,2" for index in range(40)), "limit of 1,000 runs"),
        ("--set datasets:val=~", "no datasets.val"),
        ("--set datasets:val:dataroot_gt=absent", "absent"),
        ("--rows absent.yml", "there is no file absent.yml"),
    ],
)
def test_invalid_row_exits_before_any_job(run_sweep, command_line, message):
    with pytest.raises(SystemExit, match=message):
        run_sweep(command_line)
    assert not run_sweep.jobs and not Path("sweeps").exists()


def test_rows_combine_file_and_grid(tmp_path):
    (file := tmp_path / "rows.yml").write_text(
        "no:\n1.10: {train: {optim_g: {lr: 1e-4}, pixel_opt: {type: MSELoss}}}\nlist: [train:metric_opt=~]\n"
    )
    assert {row.name: row.settings for row in build_rows([], file, 1)} == {
        "no": [],
        "1.10": ["train:optim_g:lr=1e-4", 'train:pixel_opt={"type": "MSELoss"}'],
        "list": ["train:metric_opt=~"],
    }
    rows = build_rows(["a:blocks=[1,1], [2,2]", "a:weight=1", "b:weight='x,y'"], file, 1)
    assert len(rows) == 6
    assert rows[1].name == "no, blocks=[2,2], a:weight=1, b:weight='x,y'"
    assert rows[1].settings == ["a:blocks=[2,2]", "a:weight=1", "b:weight='x,y'"]


@pytest.mark.slow
def test_command_resumes_after_sigterm(option_file, tmp_path):
    flags = ["--seeds", "1", "--iters", "400", "--set", "logger:save_checkpoint_freq=50"]
    command = [sys.executable, "-m", "adllie", "sweep", option_file, *flags]
    process_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    with subprocess.Popen(command, **process_options) as process:
        while process.poll() is None and not list(tmp_path.glob("sweeps/net/experiments/*/training_states/*.state")):
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    resumed = subprocess.run(command, capture_output=True, text=True, check=True, **process_options)
    assert parse_markdown_rows(resumed.stdout)["baseline"][0] == "1 of 1"
    assert any("Resuming training" in log.read_text() for log in tmp_path.glob("sweeps/net/experiments/*/*.log"))


def test_none_in_a_nested_network_block_stays_a_string(tmp_path):
    (tmp_path / "rows.yml").write_text("row: {network_g: {norm: none, act: ~}, 'train:metric_opt': none}")
    apply_overrides(document := {}, build_rows([], tmp_path / "rows.yml", 1)[0].settings)
    assert document == {"network_g": {"norm": "none", "act": None}, "train": {"metric_opt": None}}


def test_weights_keyword_may_be_a_name():
    assert jobs.compute_fingerprint({"weights": "IMAGENET1K_V1"}) == {"weights": "IMAGENET1K_V1"}
    with pytest.raises(ValueError, match="there is no"):
        jobs.compute_fingerprint({"weights": "absent.pth"})
