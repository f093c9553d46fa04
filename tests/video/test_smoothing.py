"""Flicker, the response to changes of light, and cuts."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adllie.options import EnhanceOptions
from adllie.pipeline import Pipeline
from adllie.video.smoothing import LEVEL, MAX_OFFSET, FrameWeights, PulseMeter, add_offset, compute_cells
from adllie_arch import NightUNetPlus
from adllie_model.inference import Accelerated
from adllie_model.inference.engine import Engine
from adllie_model.inference.tiling import MIN_TILE_PIXELS
from tests.inference.fixtures import build_runner, build_small_network, collect_outcomes, force_compiling, make_images
from tests.photos.conftest import run_cli
from tests.video.conftest import make_noisy_frames, read_pixels, write_clip

WEIGHTS = [1, 0.5, 0.1, 1, 0.5]


def build_small_unet():
    network = NightUNetPlus(widths=(4, 4), blocks=(1, 1)).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return network


def enhance_levels(frames, *options):
    run_cli("enhance", write_clip(Path("a.mp4"), frames), "-o", "out", "--overwrite", *options)
    return read_pixels("out/a.mp4").mean((1, 2, 3))


def compute_weights(frames, frame_rate=30):
    weights, cells = FrameWeights(), (compute_cells(frame * np.uint16(LEVEL)) for frame in frames)
    return np.array([weights.compute_weight(values, index / frame_rate) for index, values in enumerate(cells)])


@pytest.mark.parametrize("options", [(), pytest.param(("--weights", "lol"), marks=pytest.mark.slow)])
def test_still_scene_flickers_by_under_half_a_level(options):
    levels = enhance_levels(make_noisy_frames([1] * 20), *options)
    assert levels.mean() > 80
    assert levels.std() < 0.5


def test_exposure_follows_a_change_of_light_within_a_second_and_resets_at_a_cut():
    last_shot = make_noisy_frames([4], seed=1)
    levels = enhance_levels(make_noisy_frames([1] * 10 + [1.2] * 31) + last_shot, "--denoise", 0)
    assert levels[10] > levels[9] + 8
    assert levels[40] == pytest.approx(enhance_levels(make_noisy_frames([1.2] * 4), "--denoise", 0).mean(), abs=1.5)
    assert levels[41] == pytest.approx(enhance_levels(last_shot, "--denoise", 0)[0], abs=1)


def test_cuts_and_flashes_reset_the_average_but_noise_and_pans_do_not():
    frames = make_noisy_frames([1] * 12 + [3] + [1] * 12) + make_noisy_frames([1] * 3, seed=1)
    assert np.flatnonzero(compute_weights(frames) == 1).tolist() == [0, 12, 13, 25]
    assert compute_weights(frames)[11] < 0.01
    pan = [np.roll(frames[0], min(index * index // 4, 6 * index), 1) for index in range(40)]
    assert 0.1 < compute_weights(pan)[8:].min() <= compute_weights(pan)[1:].max() < 1


@pytest.mark.parametrize("frame_rate", [12, 30, 120])
def test_response_time_does_not_depend_on_the_frame_rate(frame_rate):
    (frame,) = make_noisy_frames([5])
    weights = compute_weights([frame] * 10 + [frame + frame // 10] * frame_rate, frame_rate)
    assert np.prod(1 - weights[10:]) == pytest.approx(np.exp(-4))


def test_pulsing_is_cancelled_despite_a_moving_object_and_black_bars():
    meter, corrected_levels = PulseMeter(), []
    for index in range(20):
        pixels = np.full((48, 48, 3), round((10 + 0.15 * (index % 2)) * LEVEL), np.uint16)
        pixels[:12], pixels[24:28, 2 * index : 2 * index + 4] = 0, 200 * LEVEL
        add_offset(pixels, meter.compute_offset(compute_cells(pixels), 0.01))
        assert not pixels[:12].any()
        corrected_levels.append(pixels[-1].mean() / LEVEL)
    assert np.ptp(corrected_levels) < 0.03


@given(st.lists(st.integers(0, 65535), min_size=1, max_size=20), st.integers(1, 15), st.integers(1, 15))
def test_offset_is_bounded_and_never_wraps(values, height, width):
    meter = PulseMeter()
    for value in values:
        pixels = np.full((height, width, 3), value, np.uint16)
        np.testing.assert_allclose(compute_cells(pixels), value / LEVEL)
        add_offset(pixels, meter.compute_offset(compute_cells(pixels), 0.1))
        assert np.abs(pixels.astype(int) - value).max() <= MAX_OFFSET * LEVEL


def test_retried_batch_updates_the_average_once():
    network, images = build_small_network(), make_images(5, dtype=np.float32)
    options = {"batch_pixels": 2 * 12 * 16, "get_frame_weight": lambda index: 0.5}
    expected = collect_outcomes(build_runner(network, images, **options), images)

    def refuse_batches(module, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    network.register_forward_pre_hook(refuse_batches)
    outcomes = collect_outcomes(build_runner(network, images, **options), images)
    torch.testing.assert_close([result.image for result in outcomes], [result.image for result in expected])


@pytest.mark.filterwarnings("error:compiling the network failed")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_network_receives_the_averaged_conditioning(is_compiled):
    network, images = build_small_network(), make_images(5, dtype=np.float32)
    runner = build_runner(network, images, 2 * 12 * 16, get_frame_weight=WEIGHTS.__getitem__)
    outcomes, average = collect_outcomes(force_compiling(runner) if is_compiled else runner, images), {}
    for image, weight, outcome in zip(images, WEIGHTS, outcomes, strict=True):
        batch = torch.from_numpy(image).permute(2, 0, 1)[None]
        own = network.compute_conditioning(batch)
        average = {name: weight * own[name] + (1 - weight) * average.get(name, 0) for name in ("estimate", "reading")}
        torch.testing.assert_close(outcome.image, network(batch, **average)[0], atol=1e-4, rtol=0)
        assert torch.allclose(outcome.image, network(batch)[0], atol=1e-4) == (weight == 1)


@pytest.mark.slow
def test_compiled_network_takes_new_conditioning_without_recompiling():
    network, images = build_small_unet(), torch.rand(1, 3, 16, 24)
    compiled = Accelerated(network, fast=True, bf16=False)
    first_result = compiled(images, estimate=torch.zeros(1, 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        second_result = compiled(images, estimate=torch.ones(1, 2))
    torch.testing.assert_close(second_result, network(images, estimate=torch.ones(1, 2)))
    assert not torch.equal(first_result, second_result)


def test_tiled_frames_are_smoothed_like_untiled_ones():
    network, side = build_small_unet(), math.isqrt(MIN_TILE_PIXELS) + 16
    random = np.random.default_rng(0)
    images = [gain * random.random((side, side, 3), np.float32) for gain in (0.05, 0.4)]

    def enhance_frames(memory, get_frame_weight):
        fractions = []  # only tiles report progress
        results = Pipeline(EnhanceOptions(), True, torch.device("cpu")).enhance_arrays(
            Engine(network, "cpu", memory), enumerate(images), 2, fractions.append, get_frame_weight
        )
        return np.stack([result for _, result in results]), len(fractions) > len(images)

    expected, is_tiled = enhance_frames(100, WEIGHTS.__getitem__)
    assert not is_tiled
    result, is_tiled = enhance_frames(1e-3, WEIGHTS.__getitem__)
    assert is_tiled
    np.testing.assert_allclose(result, expected, atol=1e-3)
    assert np.abs(enhance_frames(1e-3, None)[0] - expected).max() > 0.05
