"""`adllie doctor --gpu`, on a CPU."""

import pytest
import torch

from adllie import diagnostics
from adllie.cli import main
from adllie_model.runtime.acceleration import Tuning
from tests.arch.test_scan import needs_triton
from tests.conftest import write_options
from tests.host.processes import run_python


def parse_rows(report):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows[1:]}


@needs_triton
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_check_passes(tmp_path, is_compiled):
    setup = "import adllie_model.runtime.acceleration as a; a.choose_tuning = lambda fast, _: a.Tuning(fast, fast)"
    code = f"{'' if is_compiled else setup}\nfrom adllie.cli import main; main(['doctor', '--gpu', '--device', 'cpu'])"
    result = run_python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "\n\n| check |" in result.stdout and "|\n|---|" in result.stdout  # a Markdown table
    rows = parse_rows(result.stdout)
    assert [row[0] for row in rows.values()] == ["ok"] * 11
    assert float(rows["tiled inference"][1]) > 0  # so there were tiles
    assert not list(tmp_path.iterdir())


def test_a_resume_that_loses_its_state_fails_the_command(opt, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # restored afterwards
    monkeypatch.setattr(diagnostics, "choose_tuning", lambda fast, device: Tuning())
    monkeypatch.setattr(diagnostics, "restore_state", lambda step, state: step.objective.network.apply(reset_layer))
    with pytest.raises(SystemExit, match="1 of the checks failed"):
        main(["doctor", "--device", "cpu", "-opt", write_options(opt, tmp_path)])
    assert [row[0] for row in parse_rows(capsys.readouterr().out).values()] == ["ok", "ok", "**FAILED**"]


def reset_layer(layer):
    if isinstance(layer, torch.nn.Conv2d):
        layer.reset_parameters()
