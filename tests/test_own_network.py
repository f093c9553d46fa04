"""Runs the files and commands of docs/own-network.md, in a directory outside the repository."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.conftest import ROOT, write_pairs


@pytest.mark.slow
def test_tutorial_commands_succeed(tmp_path):
    """OWN_NETWORK_BIN selects the scripts directory of another installation, such as that of a built wheel."""
    page = (ROOT / "docs" / "own-network.md").read_text()
    for content, name in re.findall(r"```(?:python|yaml)\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(content)
    write_pairs(tmp_path / "train", [f"{index}.png" for index in range(8)])
    write_pairs(tmp_path / "test", ["0.png", "1.png"], input_offset=1)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    if scripts_directory := os.environ.get("OWN_NETWORK_BIN"):
        del environment["PYTHONPATH"]
    environment["PATH"] = f"{scripts_directory or Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"

    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    result = subprocess.run(["sh", "-exc", script], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-3000:]
    commands = {"train", "test", "finetune", "sweep", "report", "robustness", "profile", "enhance", "export"}
    assert set(re.findall(r"^\+ adllie (\w+)", result.stderr, re.MULTILINE)) == commands
    assert result.stdout.count("torch.Size([3, 101, 150])") == 2
    assert all(row in (tmp_path / "widths.tex").read_text() for row in ("width=8", "width=16"))
    assert "mine" in json.dumps(json.loads((tmp_path / "noise" / "robustness.json").read_text()))
    directories = "test/low", "test/high", "enhanced"
    low, high, enhanced = (np.asarray(Image.open(tmp_path / name / "0.png")) / 255 for name in directories)
    assert np.abs(enhanced - high).mean() < 0.3 * np.abs(low - high).mean()
    session = onnxruntime.InferenceSession(tmp_path / "mynet.onnx")
    (exported,) = session.run(None, {"image": low.transpose(2, 0, 1)[None].astype(np.float32)})
    np.testing.assert_allclose(exported[0].transpose(1, 2, 0), enhanced, atol=1 / 255)
