"""`adllie finetune`, with small networks."""

import copy
import json
import shutil
import signal

import cv2
import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torch import nn

from adllie.cli import main
from adllie.finetune.alignment import measure_shift
from adllie.finetune.recipe import RESTORATION_PDS, FinetuneSettings, choose_training_config, list_validation_steps
from adllie.finetune.run import OutputDirectory, find_best_validation
from adllie_arch import registry
from adllie_arch.checkpoint import read_state
from adllie_model.data.dataset import PairedDataset
from adllie_model.options import build_from_options
from adllie_model.pds import PDS
from adllie_model.training.step import TrainingStep
from adllie_model.training.weights import save_checkpoint
from tests.conftest import ROOT, TINY_RETINEXFORMER, write_pairs

RESTORER = {"type": "NightUNetPlus", "widths": [4, 4], "blocks": [1, 1], "predictor": "cells"}
METERED = {"type": "RetinexFormerPlus", **TINY_RETINEXFORMER, "predictor": "cells", "meter": True}


class GainNetwork(nn.Module):
    """The pairs need a gain of 4."""

    def __init__(self, gain=3.0):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain))
        self.offset = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.dropout = nn.Dropout(0.001)

    def forward(self, image):
        return self.dropout(self.gain * image + self.offset)


@pytest.fixture(autouse=True)
def prepare_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry._user_factories, "GainNetwork", GainNetwork)
    write_pairs(tmp_path / "pairs", [f"{index}.png" for index in range(10)])
    save_network(tmp_path, {"type": "GainNetwork"})


def save_network(directory, config):
    save_checkpoint({"params": registry.build_network(config)}, directory / "initial.pth", network=config)


def run_finetune(*arguments, root="pairs", output="out"):
    defaults = ["--weights", "initial.pth", "--steps", "6", "--crop-size", "16", "--batch-size", "2"]
    main(["finetune", *root.split(), "-o", output, *defaults, *arguments])
    with open(f"{output}/scores.json") as file:
        return json.load(file)


def test_result_improves_and_scores_equally_after_enhance(tmp_path, capsys):
    scores = run_finetune("--learning-rate", "0.2")
    assert scores["after"]["psnr"] > scores["before"]["psnr"] + 3
    assert "chosen on the held-out scenes" in capsys.readouterr().out
    assert [tensor.item() for key, tensor in read_state("out/model.pth").items() if "offset" in key] == [0]
    main(["enhance", "pairs/low", "-o", "enhanced", "--weights", "out/model.pth"])
    errors = [
        np.mean(np.subtract(*(np.asarray(Image.open(f"{root}/{name}.png"), float) for root in roots)) ** 2)
        for name in scores["chosen_on"]
        for roots in [("enhanced", "pairs/high")]
    ]
    assert np.mean(10 * np.log10(255**2 / np.array(errors))) == pytest.approx(scores["after"]["psnr"], abs=0.01)
    assert Image.open("out/before_after.png").size == (4 * 48, 24 + 2 * 40)
    assert not (tmp_path / "out" / "resume.state").exists()


def test_held_out_scenes_are_not_trained_on(monkeypatch):
    trained_names, load_samples = set(), PairedDataset.load_samples

    def record_names(dataset, indices):
        samples = load_samples(dataset, indices)
        trained_names.update(sample["name"] for sample in samples)
        return samples

    monkeypatch.setattr(PairedDataset, "load_samples", record_names)
    held_out_names = set(run_finetune(root="pairs/low pairs/high")["chosen_on"])
    assert (len(trained_names), len(held_out_names), len(trained_names | held_out_names)) == (8, 2, 10)


def test_worse_weights_are_not_returned(tmp_path, capsys):
    save_network(tmp_path, {"type": "GainNetwork", "gain": 3.99})
    scores = run_finetune("--learning-rate", "1")
    assert scores["history"][-1]["psnr"] < scores["before"]["psnr"] == scores["after"]["psnr"]
    assert "has the initial weights" in capsys.readouterr().out
    torch.testing.assert_close(read_state("out/model.pth"), read_state("initial.pth"), rtol=0, atol=0)


def make_textured_pair(seed, shift=(0, 0), degrees=0, gain=1 / 4):
    """Return a noisy input, and a reference that is shifted by (rows, columns) and rotated."""
    rng = np.random.default_rng(seed)
    texture = sum(std * ndimage.gaussian_filter(rng.normal(size=(128, 128)), std) for std in (1, 4))
    scene = (120 + 30 * texture / texture.std())[..., None].repeat(3, 2)
    transform = cv2.getRotationMatrix2D((64, 64), degrees, 1)
    transform[:, 2] += shift[::-1]
    high = cv2.warpAffine(scene, transform, (128, 128), None, cv2.INTER_LANCZOS4, cv2.BORDER_REFLECT)
    low = gain * scene + rng.normal(size=scene.shape)
    return [image.round().clip(0, 255).astype(np.uint8) for image in (low, high)]


@given(st.integers(0, 99), st.floats(-12, 12), st.floats(-12, 12))
def test_shift_is_measured_to_a_fraction_of_a_pixel(seed, rows, columns):
    assert measure_shift(*make_textured_pair(seed, (rows, columns))) == pytest.approx((rows, columns), abs=0.35)


@pytest.mark.parametrize("seed", range(5))
def test_dark_pair_is_aligned_and_a_rotated_or_unrelated_one_is_not(seed):
    assert measure_shift(*make_textured_pair(seed, gain=1 / 80)) == pytest.approx((0, 0), abs=0.5)
    assert measure_shift(*make_textured_pair(seed, degrees=4)) is None
    assert measure_shift(make_textured_pair(seed)[0], make_textured_pair(seed + 9)[1]) is None


def write_textured_pairs(root, motions):
    for index, motion in enumerate(motions):
        for side, image in zip(("low", "high"), make_textured_pair(index, *motion), strict=True):
            (root / side).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / side / f"{index}.png")


@pytest.mark.parametrize("config", [{"type": "GainNetwork", "gain": 4.0}, RESTORER], ids=["gain", "restorer"])
def test_shifted_pairs_are_corrected_and_others_are_left_out(tmp_path, config):
    save_network(tmp_path, config)
    write_textured_pairs(tmp_path / "held", [[(3, -5)], [(-4.5, 6)], [(5, 3.5)], [(0, 0), 4]])
    scores = run_finetune("--steps", "1", root="held")
    assert scores["before"]["psnr"] > 34  # the noise alone gives 36 dB, and the shifts 20 dB
    assert scores["caveats"][-1].endswith("left out: 3.")


def test_too_few_aligned_pairs_are_refused(tmp_path):
    write_textured_pairs(tmp_path / "held", [[(0, 0), 4], [(0, 0), -4]])
    with pytest.raises(SystemExit, match="no shift aligns 0, 1"):
        run_finetune(root="held")


def test_higher_psnr_does_not_outweigh_lower_ssim():
    scores = [(20, 0.8), (float("nan"), 0.9), (21, 0.798), (25, 0.7), (21, 0.9)]
    history = [{"step": step, "psnr": psnr, "ssim": ssim} for step, (psnr, ssim) in enumerate(scores)]
    assert find_best_validation(history)["step"] == 2


def test_diverged_run_keeps_the_initial_weights(monkeypatch, capsys):
    monkeypatch.setattr(GainNetwork, "forward", lambda self, image: self.gain * image / (not self.training))
    assert run_finetune()["after"]["step"] == 0
    assert "diverged at step 4" in capsys.readouterr().out


def test_interrupted_run_resumes_exactly(monkeypatch):
    expected, update, batches = run_finetune("--learning-rate", "0.1", output="whole"), TrainingStep.update, []

    def interrupt_third_update(step, batch):
        batches.append(batch)
        if len(batches) == 3:
            signal.raise_signal(signal.SIGINT)
        return update(step, batch)

    monkeypatch.setattr(TrainingStep, "update", interrupt_third_update)
    with pytest.raises(SystemExit, match="130"):
        run_finetune("--learning-rate", "0.1")
    torch.testing.assert_close(read_state("out/model.pth"), read_state("initial.pth"))
    with pytest.raises(SystemExit, match="unfinished run that differs in --learning-rate"):
        run_finetune()
    assert run_finetune("--learning-rate", "0.1", "--overwrite") == expected
    assert len(batches) == 6
    torch.testing.assert_close(read_state("out/model.pth"), read_state("whole/model.pth"), rtol=0, atol=0)


@pytest.mark.parametrize("config", [RESTORER, METERED], ids=["restorer", "metered"])
@pytest.mark.parametrize("root", ["pairs", "pairs/high"])
def test_plus_networks_train_on_pairs_and_on_clean_photos(tmp_path, config, root):
    save_network(tmp_path, config)
    scores = run_finetune("--steps", "2", "--hold-out", "1", "--learning-rate", "0.01", root=root)
    assert scores["history"][1]["psnr"] != scores["before"]["psnr"]
    assert any("synthesized" in caveat for caveat in scores["caveats"]) == (root == "pairs/high")
    if config is RESTORER and root == "pairs":  # untrained, it is the identity, and these inputs have no noise
        assert scores["before"]["psnr"] == 60


def test_defend_trains_only_the_defence(tmp_path, monkeypatch, capsys):
    layers = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 3, 1)
    monkeypatch.setitem(registry._user_factories, "Layers", lambda: copy.deepcopy(nn.Sequential(*layers)))
    save_network(tmp_path, {"type": "Layers"})
    scores = run_finetune("--defend", "--hold-out", "1", "--learning-rate", "0.01")
    initial, trained = read_state("initial.pth"), read_state("out/model.pth")
    torch.testing.assert_close({name: trained[name] for name in initial}, initial, rtol=0, atol=0)
    assert trained["defence.blocks.0.gaussian.conv2.weight"].any()
    assert trained["defence.blocks.1.poisson.conv2.weight"].any()
    assert scores["chosen_on"][1::2] == [f"{name} (attacked)" for name in scores["chosen_on"][::2]]
    assert "bottleneck=['0'], sites=['1']" in capsys.readouterr().err
    assert torch.load("out/model.pth")["adllie"]["network"]["sites"] == ["1"]


def test_scenes_that_the_initial_weights_saw_are_reported():
    run_finetune("--hold-out", "1", output="first")
    shutil.copy("first/model.pth", "initial.pth")
    assert not run_finetune("--hold-out", "1", output="second")["caveats"]
    assert "initial weights were trained on" in run_finetune("--hold-out", "2")["caveats"][0]


def test_existing_result_needs_overwrite(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.pth").write_text("mine")
    with pytest.raises(SystemExit, match="already exists"):
        run_finetune()
    assert (tmp_path / "out" / "model.pth").read_text() == "mine"
    run_finetune("--overwrite")
    with pytest.raises(SystemExit, match="would replace --weights"):
        main(["finetune", "pairs", "-o", "out", "--weights", "out/model.pth", "--overwrite"])


def test_directory_in_use_is_refused(tmp_path):
    with OutputDirectory(tmp_path / "out", False).open_run({}), pytest.raises(SystemExit, match="another process"):
        run_finetune("--overwrite")


@pytest.mark.parametrize(
    ("root", "arguments", "message"),
    [
        ("missing", [], "there is no directory"),
        ("pairs/high pairs/low", [], "look swapped.*--allow-brighter"),
        ("pairs/high pairs/high", [], "are both"),
        ("dark", [], "its photos are dark"),
        ("single", [], "only one scene"),
        (".", [], "inside the data directory"),
        ("pairs", ["--hold-out", "10"], "has only 10 scenes"),
        ("pairs", ["--learning-rate", "0"], "must be above 0"),
        ("pairs", ["--crop-size", "99999"], "exceeds 32 megapixels"),
    ],
)
def test_bad_input_is_refused_before_any_write(tmp_path, root, arguments, message):
    write_pairs(tmp_path / "single", ["0.png"])
    (tmp_path / "dark").mkdir()
    Image.new("RGB", (20, 20), (9, 9, 9)).save("dark/0.png")
    with pytest.raises(SystemExit, match=message):
        run_finetune(*arguments, root=root)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("steps", [1, 20, 300, 100_000])
def test_schedule_fits_the_run(steps):
    config = choose_training_config(FinetuneSettings(steps, 4, 128), registry.build_network(RESTORER))
    assert config.warmup_iter <= steps / 10
    assert config.ema_decay**steps < (0.51 if steps == 1 else 1e-4)  # the initial weights' part of the last EMA
    assert list_validation_steps(steps)[-1] == steps


def test_noise_ranges_are_those_of_the_default_recipe():
    block = yaml.safe_load((ROOT / "options" / "train_default.yml").read_text())["datasets"]["train"]["pds"]
    assert build_from_options(PDS, block, "pds") == RESTORATION_PDS
