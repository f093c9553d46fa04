"""`logger.wandb`, with a stub that has only wandb's public `init`."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest

from adllie_arch.errors import UserError


@pytest.mark.parametrize(("resume_id", "expected_resume"), [(None, None), ("01234567", "allow")])
def test_run_is_started_or_resumed(run_pipeline, opt, monkeypatch, resume_id, expected_resume):
    calls = []

    def start_run(**keywords):
        calls.append((keywords["project"], keywords.get("id"), keywords.get("resume"), keywords["sync_tensorboard"]))
        return SimpleNamespace(id="generated")

    stub = SimpleNamespace(init=start_run, __spec__=ModuleSpec("wandb", None, origin="stub"))
    monkeypatch.setitem(sys.modules, "wandb", stub)
    opt["logger"].update(use_tb_logger=True, wandb={"project": "night", "resume_id": resume_id})
    run_pipeline(opt)
    assert calls == [("night", resume_id, expected_resume, True)]


@pytest.mark.parametrize(("use_tb_logger", "message"), [(False, "use_tb_logger"), (True, "pip install wandb")])
def test_missing_prerequisite_is_reported_before_any_write(run_pipeline, opt, monkeypatch, use_tb_logger, message):
    monkeypatch.setitem(sys.modules, "wandb", None)
    opt["logger"].update(use_tb_logger=use_tb_logger, wandb={"project": "night"})
    with pytest.raises(UserError, match=message):
        run_pipeline(opt)
    assert not Path("experiments").exists()
