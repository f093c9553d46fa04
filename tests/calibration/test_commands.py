"""`adllie calibrate`, and its profile in the other commands."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from adllie.cli import main
from adllie.experiments.jobs import compute_content_digest, compute_fingerprint
from adllie_arch import registry
from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.image_io.images import write_image
from adllie_model.image_io.photo import read_photo
from adllie_model.pds import AttackParameters, load_camera_profile
from adllie_model.training.step import TrainingStep
from adllie_model.training.weights import save_checkpoint
from tests.calibration.helpers import READ, SHOT, make_scene, write_burst
from tests.conftest import get_dataroots, write_pairs

PROFILE = "format: 1\nnoise:\n- {iso: 100, shot: 1e-4, read: 1e-4}\n- {iso: 1600, shot: 16e-4, read: 4e-4}\n"
NETWORK = {"type": "NightUNetPlus", "widths": [4, 4], "blocks": [1, 1], "predictor": "cells"}


@pytest.fixture(autouse=True)
def prepare_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("profile.yml").write_text(PROFILE)
    write_image(Path("photos/grey.png"), np.full((64, 64, 3), 100, np.uint8))


@pytest.fixture
def weights():
    save_checkpoint({"params": registry.build_network(NETWORK)}, Path("net.pth"), network=NETWORK)
    return "net.pth"


def run_cli(arguments):
    main(arguments.split())


def test_calibrate_writes_a_profile_and_a_plot(capsys):
    write_burst(Path("burst"), [make_scene()] * 2, model="$x_$ <b>\n: 1")
    run_cli("calibrate burst -o burst/camera.yml")
    profile = load_camera_profile("burst/camera.yml")
    assert profile.interpolate_noise(800) == pytest.approx((SHOT, READ), rel=0.05)
    assert profile.name == "Test $x_$ <b> : 1"
    assert f"{profile.noise[0].shot:.3e}" in capsys.readouterr().out
    with Image.open("burst/camera.noise.png") as plot:
        assert np.asarray(plot).std() > 10


def test_profile_is_replaced_only_with_overwrite(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_burst(Path("burst"), [make_scene()] * 2)
    with pytest.raises(SystemExit, match="--overwrite"):
        run_cli("calibrate burst -o profile.yml")
    assert Path("profile.yml").read_text() == PROFILE
    run_cli("calibrate burst -o profile.yml --overwrite")
    assert load_camera_profile("profile.yml").iso_values == [800]
    assert "pip install matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("calibrate missing -o camera.yml", "no file or directory"),
        ("calibrate photos -o camera.png", "end in .yml"),
        ("calibrate photos -o camera.yml", "no ISO tag"),
        ("calibrate photos -o camera.yml --iso 100", "nothing was written"),
        ("calibrate photos -o camera.yml --source burst", "needs raw files"),
        ("calibrate photos -o camera.yml --plot photos/grey.png --overwrite", "is an input"),
        ("calibrate a.dng -o camera.yml", "pip install rawpy"),
        ("attack photos -o out --shot 1e-3", "both --shot and --read"),
        ("attack photos -o out --shot 0 --read 0 --iso 100", "--iso needs a camera profile"),
        ("attack photos -o out --camera missing.yml", "cannot read the camera profile"),
        ("attack photos -o out --camera profile.yml --iso 50", "100 to 1600"),
    ],
)
def test_user_error_writes_no_file(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    Path("a.dng").touch()
    paths = set(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match=message):
        run_cli(arguments)
    assert set(tmp_path.rglob("*")) == paths


def test_attack_follows_the_iso_and_notices_an_edited_profile():
    command = "attack photos --camera profile.yml --seed 1 --noise-only"
    for iso in (100, 1600):
        run_cli(f"{command} --iso {iso} -o {iso}")
    low, high = (read_photo(Path(f"{iso}/grey.png")).pixels.std() for iso in (100, 1600))
    assert high / low == pytest.approx(4, rel=0.05)
    run_cli(f"{command} --iso 1600 -o 1600")  # it is up to date
    Path("profile.yml").write_text(PROFILE.replace("16e-4", "17e-4"))
    with pytest.raises(SystemExit):
        run_cli(f"{command} --iso 1600 -o 1600")


@pytest.mark.parametrize(
    "keys", [{"camera": "profile.yml", "iso": 100}, {"pds": {"camera": "profile.yml"}, "iso": [100]}]
)
def test_dataset_takes_a_profile(pairs, keys):
    dataset = PDSPairedDataset({**get_dataroots(pairs), **keys})
    noise = AttackParameters(torch.stack([item["draws"] for item in dataset])).input.noise
    np.testing.assert_allclose(noise, 1e-4, rtol=1e-6)
    with pytest.raises(UserError, match="both set"):
        PDSPairedDataset({**get_dataroots(pairs), "camera": "profile.yml", "pds": {"camera": "profile.yml"}})


@pytest.mark.slow
def test_training_run_takes_a_profile(opt, run_pipeline, monkeypatch):
    noise, run_step = [], TrainingStep.__call__

    def record_step(step, batch, *arguments):
        noise.append(AttackParameters(batch["draws"]).input.noise)
        return run_step(step, batch, *arguments)

    monkeypatch.setattr(TrainingStep, "__call__", record_step)
    run_pipeline(opt, "--force_yml", "datasets:train:camera=profile.yml", "datasets:train:iso=100")
    np.testing.assert_allclose(torch.cat(noise), 1e-4, rtol=1e-6)


def test_sweep_digest_follows_the_content_of_the_profile():
    def compute_fingerprints():
        compute_content_digest.cache_clear()
        return [compute_fingerprint(block) for block in ({"camera": "profile.yml"}, {"pds": {"camera": "profile.yml"}})]

    before = compute_fingerprints()
    Path("profile.yml").write_text(PROFILE.replace("16e-4", "17e-4"))
    assert all(first != second for first, second in zip(before, compute_fingerprints(), strict=True))


def test_robustness_scores_each_iso(pairs, weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run_cli(f"robustness {pairs}/low {pairs}/high --weights {weights} --camera profile.yml --metrics psnr -o out")
    attacks = json.loads(Path("out/robustness.json").read_text())["attacks"]
    assert [(row.get("iso"), row["shot"], row["read"]) for row in attacks] == [
        (None, 0, 0),
        (100, 1e-4, 1e-4),
        (1600, 16e-4, 4e-4),
    ]
    assert attacks[2]["input_rms"] > 3 * attacks[1]["input_rms"]


def test_finetune_synthesizes_inputs_at_the_iso(tmp_path, weights):
    write_pairs(tmp_path, [f"{index}.png" for index in range(4)])
    scores = {}
    for iso in (100, 1600):
        run_cli(f"finetune high -o {iso} --weights {weights} --steps 1 --crop-size 16 --camera profile.yml --iso {iso}")
        scores[iso] = json.loads(Path(f"{iso}/scores.json").read_text())
    assert scores[1600]["camera"]["noise"] == [{"iso": 1600, "shot": 16e-4, "read": 4e-4}]
    assert scores[100]["before"]["psnr"] > scores[1600]["before"]["psnr"] + 3
