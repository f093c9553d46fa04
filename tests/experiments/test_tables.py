"""adllie table"""

import copy
import functools
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from adllie.cli import main as run_cli
from adllie.experiments import jobs, tables
from adllie.experiments.options import rescale_schedule
from adllie.experiments.planner import Planner
from adllie.experiments.rows import parse_preset, select_presets
from adllie.experiments.tables import Table, TableFlags
from adllie_model.image_io.images import decode_image, write_image
from adllie_model.metrics.registry import build_metrics, get_metric_options
from adllie_model.plugin.builders import build_training_config
from tests.conftest import ROOT, write_pairs
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS, thin_vgg  # noqa: F401

OPTIONS = ROOT / "options"
SHORT_RUN_ARGUMENTS = "--iters 2 --crop 32 --batch 2 --workers 0"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    for split, count in (("train", 5), ("test", 2)):
        directory = write_pairs(root / split, [f"{split}{number}.png" for number in range(count)], size=(32, 32))
        run_cli(["lmdb", str(directory / "low"), str(directory / "high"), "-o", str(root / "LOLv1" / split)])
    return root


@pytest.fixture
def run_table(run_pipeline, data, monkeypatch, capsys, thin_vgg):  # noqa: F811
    """Run the command with its jobs in this process. Returns its stdout; `run_table.jobs` lists the launched jobs."""

    def launch_job(job, file):
        run_command.jobs.append(job)
        opt = yaml.safe_load(file.read_text()) | {"num_gpu": 0}
        run_pipeline(opt, *["--auto_resume"] * (job.runner == "train"), runner=job.runner)

    def run_command(command_line, network="FourLLIE", metrics="psnr,ssim"):
        run_command.jobs = []
        sizes = [f"network_g:{key}={value}" for key, value in SMALL_NETWORK_OPTIONS[network].items()]
        capsys.readouterr()
        arguments = [*command_line.split(), "--metrics", metrics, "--set", "logger:use_tb_logger=false", *sizes]
        run_cli(["table", arguments[0], *SHORT_RUN_ARGUMENTS.split(), "--data", str(data), *arguments[1:]])
        return capsys.readouterr().out

    monkeypatch.setattr(jobs, "launch_job", launch_job)
    return run_command


def get_row_cells(text, label):
    line = next(line for line in text.splitlines() if line.startswith(f"| {label} "))
    return [cell.strip(" *") for cell in line.split("|")[2:-1]]


def test_table_reports_mean_and_std_and_reuses_finished_jobs(run_table):
    text = run_table("5 --rows FourLLIE+ --seeds 1 2")
    first, second = (json.loads(job.output_path.read_text())["mean"]["psnr"] for job in run_table.jobs[1::2])
    assert first != second
    expected_cell = f"{(first + second) / 2:.2f} +- {abs(first - second) / 2**0.5:.2f}"
    assert get_row_cells(text, "FourLLIE+")[:3] == ["2 of 2", expected_cell, "21.34"]
    assert all(phrase in text for phrase in ("2 whole images", "rounded luma", "total_iter = 2", "no input attack"))
    assert not any(phrase in text for phrase in ("control is", "scenes recur", "GPUs"))
    assert "NOT LOL-v1's 15 test images" in text
    assert Path("results/tables/table_5_LOLv1.md").read_text() + "\n" == text
    saved = json.loads(Path("results/tables/table_5_LOLv1.json").read_text())["rows"][0]["datasets"]["eval15"]
    assert json.loads(Path("results/tables", saved["scores"]["2"]).read_text())["mean"]["psnr"] == second

    shutil.rmtree("experiments")  # the score files are sufficient
    assert get_row_cells(run_table("I --sets lol-v1 --rows fourllie+ --seeds 1 2"), "FourLLIE+") == get_row_cells(
        text, "FourLLIE+"
    )
    assert not run_table.jobs
    assert get_row_cells(run_table("5 --rows FourLLIE+ --seeds 1 2 3 --report"), "FourLLIE+")[:2] == [
        "2 of 3",
        expected_cell,
    ]
    assert not run_table.jobs


def test_changed_protocol_reruns_only_the_test_job(run_table):
    run_table("5 --rows FourLLIE --seeds 1")
    assert "WITH mean-matching" in run_table("5 --rows FourLLIE --seeds 1 --set val:match_mean=true")
    assert [job.runner for job in run_table.jobs] == ["test"]


def test_other_settings_and_fewer_seeds_do_not_replace_a_table(run_table):
    run_table("5 --rows FourLLIE --seeds 1")
    text = run_table("5 --rows FourLLIE --seeds 1 2")
    assert [path.name for path in Path("results/tables").glob("*.md")] == ["table_5_LOLv1.md"]
    other_texts = {
        run_table(f"5 --rows FourLLIE {flags}") for flags in ("--seeds 1", "--seeds 1 --set val:match_mean=true")
    }
    assert Path("results/tables/table_5_LOLv1.md").read_text() + "\n" == text
    assert {path.read_text() + "\n" for path in Path("results/tables").glob("table_5_LOLv1_*.md")} == other_texts


def test_report_names_other_commands_and_builds_no_metric(run_table, monkeypatch):
    expected_cells = get_row_cells(run_table("5 --rows FourLLIE --seeds 1 --iters 1"), "FourLLIE")
    monkeypatch.setattr("adllie.cli.table.build_metrics", lambda *_: pytest.fail("--report may download weights"))
    text = run_table("5 --rows FourLLIE --seeds 1 --iters 1 --report", metrics="psnr,ssim,lpips,fid")
    assert get_row_cells(text, "FourLLIE") == [*expected_cells, "n/a", "0.2409", "n/a", "88.17"]
    assert "--report" not in text
    text = run_table("5 --rows FourLLIE --report")
    assert get_row_cells(text, "FourLLIE")[0] == "0 of 3"
    assert re.search(r"table_5_LOLv1\.json .* `adllie table 5 .* --iters 1 ", text)
    with pytest.raises(SystemExit, match=r"there is no .*table_5_LOLv1\.json .* --data "):
        run_cli(["table", "5", "--report"])


def plan_table(preset, data_root, seed=1, gpu_count=1, **flags):
    return Table(preset, Planner(Path.cwd(), [seed], gpu_count), TableFlags(data_root=data_root, **flags), ["psnr"])


def test_script_labels_only_affected_rows_as_modified(data, capsys, tmp_path, monkeypatch):
    flags = f"5 --report --rows FourLLIE FourLLIE+ --workers 1 --data {data} -o {tmp_path} --set val:save_img=true"
    monkeypatch.setattr(sys, "argv", ["table.py", *flags.split(), "train:consist_opt:dark=true", "train:ema_decay=0"])
    runpy.run_path(ROOT / "test_scripts/table.py", run_name="__main__")
    text = capsys.readouterr().out
    assert re.findall(r"(\S+) \(modified\)", text) == ["FourLLIE+"]
    assert "FourLLIE+: NOT the official recipe, with train:consist_opt:dark = True (not False)." in text
    assert "FourLLIE: the recipe is unmodified." in text
    assert "as in the paper" not in text


def test_changes_cover_flags_gpu_count_and_edited_files(data, tmp_path, monkeypatch):
    (preset,) = select_presets(["1"], ["LOLv1"], ["LEDNet", "RetinexFormer", "RetinexFormer+"])
    changes = plan_table(preset, data, additions=True, vgg="vgg16").changes
    assert changes["RetinexFormer"] == [] and "GPUs = 1 (not 4)" in changes["LEDNet"]
    assert changes["RetinexFormer+"] == [
        "datasets:train:input_attack = 0.5 (not 0)",
        "train:consist_opt:dark = True (not False)",
        "train:metric_opt:network = vgg16 (not vgg19)",
    ]
    monkeypatch.setattr(tables, "SHIPPED_DIRECTORY", shutil.copytree(OPTIONS, tmp_path / "options"))
    file = tmp_path / "options/train_LEDNet.yml"
    file.write_text(file.read_text().replace("ema_decay: ", "ema_decay: 0.5  # "))
    (change,) = plan_table(preset, data, gpu_count=4).changes["LEDNet"]
    assert change.startswith("train:ema_decay = 0.5 ")


def test_preset_rows_may_be_option_changes_on_one_file(run_table, monkeypatch, capsys):
    rows = {"plain": None, "attacked": {"settings": {"datasets:train:input_attack": 1}}}
    entry = {"name": "new", "title": "New", "dataset": "LOLv1", "metrics": ["psnr"], "baseline": "plain"}
    preset = parse_preset(entry | {"base": "train_RetinexFormer", "rows": rows})
    monkeypatch.setattr("adllie.experiments.rows.select_presets", lambda *_: [preset])
    text = run_table("new --seeds 1 --iters 1 --set datasets:train:input_attack=0.5", "RetinexFormer")
    assert "differs from plain (modified) in datasets:train:input_attack = 1 (not 0.5)." in text
    run_cli(["report", "results/tables/table_new_LOLv1.json"])
    assert get_row_cells(capsys.readouterr().out, "attacked") == get_row_cells(text, "attacked")
    assert re.fullmatch(r"\S+ \[\S+, \S+\]", get_row_cells(text, "attacked")[3])


def test_hold_out_scores_held_out_scenes(run_table):
    assert "2 scenes were held out" in run_table("5 --rows FourLLIE --seeds 1 --hold-out 2")
    training_job, test = run_table.jobs
    assert training_job.opt["datasets"].keys() == {"train"}
    assert training_job.opt["datasets"]["train"]["hold_out"] == 2
    assert [name[:5] for name in json.loads(test.output_path.read_text())["images"]] == ["train"] * 2


def test_table_3_reuses_table_1_checkpoint_and_lists_unscored_images(run_table, tmp_path):
    run_table("1 --sets LOLv1 --rows FourLLIE --seeds 1")
    real = write_pairs(tmp_path / "real", ["small.png"]) / "low"
    write_image(real / "large.png", np.random.default_rng(0).integers(256, size=(96, 192, 3), dtype=np.uint8))
    text = run_table(f"3 --rows FourLLIE --seeds 1 --set datasets:val:dataroot_lq={real}", metrics="niqe")
    assert [job.runner for job in run_table.jobs] == ["test"]
    large = json.loads(run_table.jobs[0].output_path.read_text())["images"]["large"]["niqe"]
    assert get_row_cells(text, "FourLLIE")[1:] == [f"{large:.3f}", "5.796"]
    assert "for 1 of 2 images: small" in text


def test_fdn_stages_are_chained_and_early_stages_are_shared(data):
    (preset,) = select_presets(["1"], ["LOLv1"], ["FDN", "FDN+"])
    plain, plus = (row.tests[1].dependency for row in plan_table(preset, data).plan)
    assert plain.name != plus.name and plain.dependency == plus.dependency
    stages = [plus, plus.dependency, plus.dependency.dependency]
    assert [job.opt["network_g"]["train_part"] for job in stages] == ["fdformer", "mar", "lpnet"]
    assert [job.opt["path"]["pretrain_network_g"] for job in stages] == [
        *(str(job.output_path) for job in stages[1:]),
        None,
    ]


def test_missing_metric_and_failed_row_do_not_stop_other_rows(run_table, monkeypatch, capsys):
    def launch_job(job, file, original_function=jobs.launch_job):
        if job.opt["network_g"]["type"] == "FourLLIE":
            raise jobs.JobFailedError("it diverged")
        original_function(job, file)

    monkeypatch.setattr(jobs, "launch_job", launch_job)
    monkeypatch.setitem(sys.modules, "pyiqa.archs.inception", None)
    with pytest.raises(SystemExit, match=r"FourLLIE_LOLv1_seed1_\w+ did not finish"):
        run_table("5 --rows FourLLIE no_gate --seeds 1", metrics="psnr,fid")
    text = capsys.readouterr().out
    assert get_row_cells(text, "FourLLIE")[:3] == ["0 of 1", "n/a", "20.06"]
    assert get_row_cells(text, "no_gate")[0] == "1 of 1"
    assert get_row_cells(text, "no_gate")[-2:] == ["n/a", "80.80"]
    assert re.search("fid was not computed: .* needs pyiqa", text)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("5 --rows no_gates", "did you mean 'no_gate'"),
        ("5 --set trian:total_iter=5", "trian:total_iter"),
        ("1", "there is no .*LOLBlur"),
        ("5 --vgg-weights absent.pth", "there is no .*absent.pth"),
        ("5 --metric-weights fid=inception.pth", "fid is not among the metrics"),
    ],
)
def test_invalid_arguments_exit_before_any_job(run_table, command_line, message):
    with pytest.raises(SystemExit, match=message):
        run_table(command_line)
    assert not run_table.jobs


def test_job_name_depends_on_settings_and_contents_not_paths(tmp_path, pairs):
    (preset,) = select_presets(["1"], ["LOLv1"], ["RetinexFormer+"])

    def get_job_name(root=pairs, seed=1, settings=(), **changes):
        jobs.compute_content_digest.cache_clear()
        sides = {"lq": "low", "gt": "high"}
        roots = {f"datasets:{p}:dataroot_{k}": str(root / s) for p in ("train", "val") for k, s in sides.items()}
        table = plan_table(preset, root, seed, settings=roots | dict(settings), **changes)
        return table.plan[0].tests[seed].dependency.name

    moved = shutil.copytree(pairs, tmp_path / "moved")
    (moved / "low" / ".DS_Store").write_text("ignored")
    equivalent_changes = [{"root": moved}, {"workers": 2}, {"settings": {"train:ema_decay": 0.0}}]
    assert {get_job_name(**change) for change in equivalent_changes} == {get_job_name()}
    image = decode_image((moved / "low/0.png").read_bytes(), "")
    write_image(moved / "low/0.png", image[::-1])
    changes = [{"iters": 9}, {"crop": 9}, {"batch": 9}, {"vgg": "vgg16"}, {"hold_out": 1}, {"additions": True}]
    changes += [{"gpu_count": 2}, {"seed": 2}, {"settings": {"train:optim_g:lr": 1}}, {"root": moved}, {}]
    assert len({get_job_name(**change) for change in changes}) == len(changes)


@functools.cache
def read_options(network):
    return yaml.safe_load((OPTIONS / f"train_{network}.yml").read_text())


@pytest.mark.parametrize("network", ["FourLLIE", "RetinexFormer", "Restormer", "LEDNet", "FDN"])
@given(st.integers(2000, 50_000), st.sampled_from([0.1, 0.4, 0.6, 0.9, 1.0]))
def test_rescaled_schedule_keeps_learning_rates(network, length, progress):
    opt = copy.deepcopy(read_options(network))
    full = build_training_config(opt)
    rescale_schedule(opt, length)
    expected = full.compute_learning_rate(round(progress * full.total_iter))
    assert build_training_config(opt).compute_learning_rate(round(progress * length)) == pytest.approx(
        expected, abs=0.01 * full.optim_g.lr
    )
    assert sum(opt["datasets"]["train"].get("iters", [length])) == length


def test_crop_and_batch_scale_progressive_phases(data):
    (preset,) = select_presets(["1"], ["LOLv1"], ["Restormer"])
    opt = plan_table(preset, data, crop=96, batch=4).plan[0].tests[1].dependency.opt
    assert opt["datasets"]["train"]["gt_sizes"] == [32, 40, 48, 64, 80, 96]
    assert opt["datasets"]["train"]["mini_batch_sizes"] == [4, 2, 2, 1, 1, 1]


def test_table_metrics_match_evaluate_definitions():
    from adllie_model.plugin.metrics import build_metric

    for name in ("psnr", "ssim", "ssim_rgb", "psnr_y", "ssim_y", "niqe"):
        assert build_metric(get_metric_options(name), name).definition == build_metrics([name], {})[name].definition
