"""`adllie benchmark`"""

import csv
import json

import pytest
import torch
from PIL import Image

from adllie.cli import main
from adllie_arch import SCI, ZeroDCE
from tests.conftest import write_pairs


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    monkeypatch.chdir(write_pairs(tmp_path / "set", ["a.png", "b.png"], size=(16, 24)).parent)
    torch.save(ZeroDCE(width=4).state_dict(), "dce.pth")
    torch.save(SCI().state_dict(), "sci.pth")
    return lambda arguments: main(["benchmark", *arguments.split(), "--seconds", "0"])


def test_table_has_the_scores_of_evaluate_and_the_counted_costs(run_benchmark, tmp_path, capsys):
    run_benchmark("set --weights dce.pth +A&B=sci.pth --match-mean -o output --images b@2,2,8")
    assert capsys.readouterr().out == (markdown := (tmp_path / "output/benchmark.md").read_text())
    rows = list(csv.DictReader((tmp_path / "output/benchmark.csv").read_text("utf-8-sig").splitlines()))
    assert [row["row"] for row in rows] == ["./dce.pth", "./+A&B"]
    for row, weights in zip(rows, ("dce.pth", "sci.pth"), strict=True):
        main(["evaluate", "set/low", "set/high", "--weights", weights, "--match-mean", "--json"])
        expected = json.loads(capsys.readouterr().out)
        assert {key: float(row[key]) for key in ("psnr", "ssim")} == pytest.approx(expected["mean"])
        assert int(row["parameters"]) == expected["protocol"]["parameters"]
        assert f"{expected['mean']['psnr']:.2f}" in markdown
    assert float(rows[1]["GFLOPs"]) == pytest.approx(2 * 3 * 81 * 16 * 24 / 1e9)  # three 3 x 3 x 3 x 3 convolutions
    assert "WITH mean-matching" in markdown and "16x24" in markdown
    assert r"+A\&B" in (tmp_path / "output/benchmark.tex").read_text()
    assert Image.open(tmp_path / "output/crops.png").width > 4 * 300  # the input, the reference and two networks
    with pytest.raises(SystemExit, match="--overwrite"):
        run_benchmark("set --weights dce.pth -o output")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("set/low --weights dce.pth --metrics psnr", "psnr needs references"),
        ("set --weights dce.pth dce.pth", "twice"),
        ("set --weights dce.pth --images a", "add -o"),
        ("set --weights dce.pth --images c -o output", "has no image 'c'"),
    ],
)
def test_bad_arguments_write_nothing(run_benchmark, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_benchmark(arguments)
    assert not (tmp_path / "output").exists()
