"""Tone mapping after the network, and its controls."""

import dataclasses
import json
import math
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

import adllie
from adllie.options import EnhanceOptions
from adllie.photos.enhance import OptionKeywords
from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError
from adllie_arch.tone_mapping import ToneControls, tone_map
from adllie_model.inference import engine
from tests.photos.conftest import build_gain_network, get_error_lines, make_dark_image, run_cli


class RedAttenuator(Backbone):
    """Preserves the exposure, like a denoiser, and counts its calls."""

    needs_tone_mapping = True
    call_count = 0

    def restore(self, image):
        self.call_count += 1
        return {"image": image * image.new_tensor([0.5, 1, 1]).view(3, 1, 1)}


def compute_expected(pixels, denoise=1, **controls):
    """Return the result on [0, 1], from one whole-frame call."""
    image = torch.from_numpy(pixels / (1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max)).float()
    image[..., 0] *= 1 - denoise / 2
    return tone_map(image.permute(2, 0, 1)[None], ToneControls(**controls))[0].permute(1, 2, 0).numpy()


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", ["untiled", "tiled", "restored"])
@pytest.mark.parametrize(
    ("dtype", "controls"),
    [
        (np.uint8, {}),
        (np.uint16, {"exposure": -1, "denoise": 0.5}),
        (np.float32, {"exposure": 1, "shadows": 2}),
        (np.uint8, {"denoise": 0}),
        (np.uint8, {"contrast": 0.5, "saturation": -0.3, "auto_white_balance": True, "temperature": 0.2, "tint": -0.1}),
    ],
)
def test_every_path_equals_whole_frame_tone_mapping(path, dtype, controls):
    pixels = make_dark_image(330, 400, dtype=dtype)
    if path == "restored":
        result = adllie.restore(pixels, RedAttenuator()).render(**controls)
    else:
        result = adllie.enhance(pixels, RedAttenuator(), memory=0 if path == "tiled" else None, **controls)
    white, tolerance = {np.uint8: (255, 0.55 / 255), np.uint16: (65535, 2e-4), np.float32: (1, 1e-5)}[dtype]
    assert result.dtype == dtype
    np.testing.assert_allclose(result / white, compute_expected(pixels, **controls), atol=tolerance)


def test_strength_blends_the_final_result_and_alpha_is_kept():
    pixels = make_dark_image(channels=4, dtype=np.float32)
    result = adllie.enhance(pixels, RedAttenuator(), strength=0.25, exposure=1)
    expected = 0.75 * pixels[..., :3] + 0.25 * compute_expected(pixels[..., :3], exposure=1)
    np.testing.assert_allclose(result, np.dstack([expected, pixels[..., 3]]), atol=1e-5)


def test_batch_has_one_exposure_per_image_unless_locked(monkeypatch):
    monkeypatch.setattr(engine, "choose_batch_pixels", lambda *_: 10**4)
    monkeypatch.setattr("adllie.pipeline._CPU_STRIP_PIXELS", 200)
    first = make_dark_image(dtype=np.float32)
    second = first * np.where(np.arange(26) < 10, 1, 3).astype(np.float32)[:, None]  # its left part is the same
    network = RedAttenuator()
    results = adllie.enhance([first, second], network)
    assert network.call_count == 1
    np.testing.assert_allclose(results, [compute_expected(first), compute_expected(second)], atol=1e-5)
    assert results[1][:, :4].mean() < 0.9 * results[0][:, :4].mean()
    locked = adllie.enhance([first, second], network, lock_exposure=True)
    np.testing.assert_allclose(locked[1][:, :4], locked[0][:, :4], atol=1e-3)
    np.testing.assert_allclose(adllie.enhance(second, network, lock_exposure=first), locked[1], atol=1e-5)


def test_render_neither_runs_the_network_nor_reads_the_input_again():
    network, pixels = RedAttenuator(), make_dark_image()
    restored, call_count = adllie.restore(pixels, network), network.call_count
    first = restored.render(denoise=0.5)
    pixels[:] = 0
    assert restored.render(exposure=1).mean() > restored.render().mean() > restored.render(exposure=-1).mean()
    np.testing.assert_array_equal(restored.render(denoise=0.5), first)
    np.testing.assert_array_equal(restored.render(strength=0), make_dark_image())
    assert network.call_count == call_count


@pytest.mark.parametrize("controls", [{"exposure": 1}, {"shadows": 0}, {"denoise": 0.5}, {"lock_exposure": True}])
def test_controls_are_rejected_for_a_network_that_sets_the_exposure(controls):
    with pytest.raises(UserError, match="set the exposure themselves"):
        adllie.enhance(make_dark_image(), build_gain_network(3), **controls)
    restored = adllie.restore(make_dark_image(), build_gain_network(3))
    np.testing.assert_array_equal(restored.render(), 3 * make_dark_image())
    with pytest.raises(UserError, match="set the exposure themselves"):
        restored.render(**controls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--exposure nan", "exposure must be"),
        ("--shadows 3", "shadows must be"),
        ("--denoise 2", "from 0 to 1"),
        ("--weights lol --lock-exposure", "set the exposure themselves"),
    ],
)
def test_invalid_control_is_one_line(capsys, options, message):
    Image.fromarray(make_dark_image()).save("a.png")
    (line,) = get_error_lines(capsys, "enhance", "a.png", "-o", "out", *options.split())
    assert message in line
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["exposure", "shadows", "denoise", "strength"])
@pytest.mark.parametrize("value", [-5.1, 5.1, math.nan, math.inf, "1", None])
def test_invalid_keyword_is_refused(name, value):
    with pytest.raises(UserError, match=f"{name} must be a number from"):
        adllie.enhance(make_dark_image(), **{name: value})


def test_every_option_is_a_typed_keyword_and_no_other_is_accepted():
    assert list(OptionKeywords.__annotations__) == [field.name for field in dataclasses.fields(EnhanceOptions)]
    with pytest.raises(TypeError, match="unexpected keyword argument 'exposre'"):
        adllie.enhance(make_dark_image(), exposre=1)


def test_command_equals_the_python_call_and_records_its_controls(capsys):
    images = [make_dark_image(), 2 * make_dark_image()]
    for name, image in zip(("a.png", "b.png"), images, strict=True):
        Image.fromarray(image).save(name)
    options = "-o", "out", "--exposure", -1, "--shadows", 0.5, "--denoise", 0.5, "--lock-exposure"
    run_cli("enhance", "a.png", "b.png", *options)
    expected = adllie.enhance(images, "default", exposure=-1, shadows=0.5, denoise=0.5, lock_exposure=True)
    np.testing.assert_array_equal([Image.open("out/a.png"), Image.open("out/b.png")], expected)
    run_cli("enhance", "a.png", "b.png", *options)
    assert "b.png exists" in get_error_lines(capsys, "enhance", "b.png", *options)[-1]  # another reference
    assert "a.png exists" in get_error_lines(capsys, "enhance", "a.png", *options, "--exposure", 0)[-1]


def test_result_of_another_tone_mapping_is_not_up_to_date(capsys, monkeypatch):
    Image.fromarray(make_dark_image()).save("a.png")
    arguments = "enhance", "a.png", "-o", "out", "--denoise", 0
    run_cli(*arguments)
    Path("changed.py").write_text("_MAX_GAIN = 2")
    monkeypatch.setattr("adllie_arch.tone_mapping.__file__", "changed.py")
    assert "a.png exists" in get_error_lines(capsys, *arguments)[-1]


def test_evaluate_scores_what_enhance_writes(capsys):
    Image.fromarray(make_dark_image()).save("a.png")
    run_cli("enhance", "a.png", "-o", "out")
    assert np.mean(Image.open("out/a.png")) > 1.5 * make_dark_image().mean()
    capsys.readouterr()
    run_cli("evaluate", "a.png", "out/a.png", "--weights", "default", "--metrics", "psnr", "--json")
    assert float(json.loads(capsys.readouterr().out)["mean"]["psnr"]) > 70


@pytest.mark.parametrize("name", ["b.png", "b.jpg"])
def test_attack_compresses_once_at_the_jpeg_quality(name):
    noise = np.random.default_rng(0).integers(0, 60, (530, 40, 3), np.uint8)  # spans two strips
    Image.fromarray(make_dark_image(530, 40) + noise).save("a.png")
    Image.open("a.png").save("expected.jpg", quality=30)
    run_cli("attack", "a.png", "-o", name, "--shot", 0, "--read", 0, "--noise-only", "--jpeg", 30)
    result, expected, source = (imagecodecs.imread(path).astype(float) for path in (name, "expected.jpg", "a.png"))
    error = np.abs(result - expected)
    assert error.mean() <= (0 if name == "b.jpg" else 0.15 * np.abs(source - expected).mean())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("memory", [None, 0])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_cuda_equals_cpu(dtype, memory):
    images = [make_dark_image(330, 400, dtype=dtype) * factor for factor in (1, 2)]
    controls = {"denoise": 0.5, "lock_exposure": True}
    expected = np.array(adllie.enhance(images, RedAttenuator(), device="cpu", **controls), int)
    results = adllie.enhance(images, RedAttenuator(), device="cuda", memory=memory, **controls)
    rendered = adllie.restore(images, RedAttenuator(), device="cuda", memory=memory).render(**controls)
    np.testing.assert_allclose([results, rendered], [expected] * 2, atol=np.iinfo(dtype).max / 255)
