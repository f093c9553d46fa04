"""The presets of the defence study, and a sweep's path through `adllie robustness` and `adllie report`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from adllie.cli import main
from adllie.experiments.planner import Planner
from adllie.experiments.rows import select_presets
from adllie.experiments.tables import Table, TableFlags
from adllie.robustness import plots
from adllie_arch import build_network
from adllie_model.inference.profiling import count_parameters
from tests.experiments.small_networks import thin_vgg  # noqa: F401
from tests.experiments.test_sweep import option_file, run_sweep  # noqa: F401
from tests.experiments.test_tables import data, run_table  # noqa: F401


def read_psnr_values(content, name, condition_index):
    return np.array([row["psnr"] for row in content["checkpoints"][name][condition_index]["images"].values()])


@pytest.fixture
def figures(monkeypatch):
    """The figures that the command would render."""
    figures = []
    monkeypatch.setattr(plots, "render_figure", lambda figure, file_format: figures.append(figure) or b"plot")
    return figures


def test_moved_sweep_is_scored_under_attack_and_reported_with_seeds(run_sweep, figures, capsys):  # noqa: F811
    run_sweep("--grid network_g:size=1,3 --seeds 2")
    sweep_psnr = json.loads(run_sweep.jobs[3].output_path.read_text())["mean"]["psnr"]
    shutil.move("sweeps/net", "moved")
    main(["robustness", "moved", "--gaussian", "30", "-o", "out"])
    content = json.loads(Path("out/robustness.json").read_text())
    assert content["runs"]["size=3, seed 1"] == {"row": "size=3", "seed": 1}
    assert read_psnr_values(content, "size=3, seed 1", 0).mean() == pytest.approx(sweep_psnr, abs=1e-3)
    narrow, wide = (
        np.mean([read_psnr_values(content, f"size={size}, seed {seed}", 1) for seed in (1, 2)]) for size in (1, 3)
    )
    assert f"{wide:.4f}" in capsys.readouterr().out
    assert list(figures[0].axes[0].lines[-1].get_ydata()) == pytest.approx([wide])

    for suffix in ("csv", "tex"):
        main(["report", "out", "-o", f"table.{suffix}"])
    row = list(csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines()))[-1]
    assert (row["condition"], row["row"], row["seeds"]) == ("./gaussian 30", "./size=3", "2")
    difference, low, high = (float(row[f"psnr_difference{suffix}"]) for suffix in ("", "_low", "_high"))
    assert low < difference < high and difference == pytest.approx(wide - narrow)
    capsys.readouterr()
    main(["report", "out", "--metrics", "psnr"])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "| gaussian 30 " in line)
    assert f"{narrow:.2f} +- " in line and f"{difference:+.2f} [{low:+.2f}, {high:+.2f}]" in line
    assert ("**" in line) == (low * high > 0)
    assert f"{abs(difference):.2f} [" in Path("table.tex").read_text()
    main(["report", "out", "--dataset", "gaussian 30", "--baseline", "size=3"])
    assert f"{-difference:+.2f} [" in capsys.readouterr().out

    with pytest.raises(SystemExit, match="'size=1, seed 1' twice"):
        main(["robustness", "moved", "--weights", "moved", "moved"])
    shutil.rmtree("moved/results")
    with pytest.raises(SystemExit, match="has no finished run"):
        main(["robustness", "moved"])


def test_one_command_trains_and_scores_held_out_scenes_under_attack(run_table, figures):  # noqa: F811
    text = run_table("defence --rows plain shipped --seeds 1 --hold-out 1", "RetinexFormer", "psnr")
    directory = Path("results/tables/table_defence_LOLv1")
    content = json.loads((directory / "robustness.json").read_text())
    assert content["image_seeds"].keys() == json.loads(run_table.jobs[1].output_path.read_text())["images"].keys()
    assert list(content["checkpoints"]) == ["plain, seed 1", "shipped, seed 1"]
    report = (directory / "robustness.md").read_text()
    assert report in text and "| SSIM_MATCHED | jpeg 50 " in report and len(figures) == 2


@pytest.mark.parametrize("name", ["defence", "defence-small"])
def test_only_the_named_factors_differ_between_rows(name, data, tmp_path):  # noqa: F811
    (preset,) = select_presets([name])
    table = Table(preset, Planner(tmp_path, [1]), TableFlags(data_root=data), preset.metrics)
    options = {row.name: tests[1].dependency.opt for row, _, tests in table.plan}
    attacked_names = [name for name, opt in options.items() if opt["datasets"]["train"]["input_attack"]]
    assert attacked_names == ["augmented", "augmented-wide", "shipped"]
    schedules = [{key: value for key, value in opt["train"].items() if "_opt" not in key} for opt in options.values()]
    assert all(schedule == schedules[0] for schedule in schedules)
    with torch.device("meta"):
        wide, plus = (count_parameters(build_network(options[row]["network_g"])) for row in attacked_names[1:])
    assert wide == pytest.approx(plus, rel=0.03)
