"""Temporal denoising: its gain, moving subjects, cuts and clean footage."""

import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from adllie.video.merging import merge_frames
from adllie.video.smoothing import LEVEL, Frame
from adllie_model.inference.threads import PoolSize
from tests.photos.conftest import get_error_lines, run_cli
from tests.video.conftest import make_noisy_frames, read_pixels, write_clip

GAIN, FRAME_COUNT = 4, 14


def make_scene(seed=0):
    """Return a (96, 192, 3) texture in 8-bit levels."""
    values = np.random.default_rng(seed).normal(0, 1, (96, 192, 3))
    return 110 + 250 * cv2.GaussianBlur(values, (0, 0), 3)


def merge_scenes(scenes, noise_deviation=12, cut_indices=(0,), thread_count=1):
    """Return the results before and after merging, for a network that has a GAIN and leaves 25% of the noise."""
    random, results = np.random.default_rng(0), []
    for index, scene in enumerate(scenes):
        noise = cv2.GaussianBlur(random.normal(0, noise_deviation, scene.shape), (0, 0), 1)  # as after a codec
        noisy, enhanced = (
            (LEVEL * levels).clip(0, 65535).astype(np.uint16)
            for levels in (scene / GAIN + noise, scene + 0.25 * GAIN * noise)
        )
        results.append((Frame(noisy, index, 1, 1 if index in cut_indices else 0.1), enhanced))
    with merge_frames(results, PoolSize(thread_count, thread_count)) as merged:
        return [np.stack([pixels for _, pixels in frames]) / LEVEL for frames in (results, merged)]


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize("speed", [0, 3])
def test_noise_of_a_still_or_panning_shot_is_halved(speed):
    scenes = np.stack([make_scene()[:, speed * index :][:, :128] for index in range(FRAME_COUNT)])
    separate, merged = merge_scenes(scenes)
    interior = np.s_[-1, :, :100]  # the pan has just revealed the remainder
    assert compute_rms((merged - scenes)[interior]) < 0.5 * compute_rms((separate - scenes)[interior])


def test_fast_subject_leaves_no_trail():
    scenes = np.stack([make_scene()] * FRAME_COUNT)
    for index, scene in enumerate(scenes):
        scene[40:52, 13 * index : 13 * index + 6] += 60
    separate, merged = merge_scenes(scenes)
    for region in np.s_[-1, 40:52, 169:175], np.s_[-1, 40:52, 156:162]:  # the subject, and its previous position
        assert abs((merged - scenes)[region].mean()) < 2
        assert compute_rms((merged - scenes)[region]) < 1.1 * compute_rms((separate - scenes)[region])


def test_cut_restarts_the_average_and_an_undetected_cut_leaves_no_ghost():
    scenes = np.stack([make_scene()] * 4 + [make_scene(1)])
    separate, merged = merge_scenes(scenes, cut_indices=(0, 4))
    np.testing.assert_allclose(merged[4], separate[4], atol=1e-4)
    assert compute_rms(merge_scenes(scenes)[1][4] - scenes[4]) < 1.05 * compute_rms(separate[4] - scenes[4])


def test_average_follows_a_fade():
    scenes = np.stack([make_scene() * 0.98**index for index in range(FRAME_COUNT)])
    assert merge_scenes(scenes)[1][-1].mean() == pytest.approx(scenes[-1].mean(), abs=0.3)


def test_clean_footage_is_unchanged():
    scenes = [make_scene() + 0.1 * make_scene(index) for index in range(1, 5)]  # as water changes, with no flow
    separate, merged = merge_scenes(scenes, noise_deviation=0)
    assert np.abs(merged - separate).max() < 0.5


def test_result_does_not_depend_on_the_thread_count():
    scenes = [np.roll(make_scene(), index, 1) for index in range(6)]
    np.testing.assert_array_equal(merge_scenes(scenes, thread_count=3)[1], merge_scenes(scenes)[1])


def test_memory_does_not_grow_with_length():
    pixels = (LEVEL * make_scene()[:32, :32]).astype(np.uint16)
    results = ((Frame(pixels // GAIN, index, 1, 0.1), pixels.copy()) for index in range(80))
    tracemalloc.start()
    try:
        with merge_frames(results, PoolSize(1, 1)) as merged:
            byte_counts = [tracemalloc.get_traced_memory()[0] for _ in merged]
    finally:
        tracemalloc.stop()
    assert min(byte_counts[60:70]) < max(byte_counts[5:15]) + 10 * pixels.nbytes


@settings(max_examples=10)
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([0, 100, 255]))
@example(2, 4000, 100)
@example(4000, 2, 100)
def test_constant_frames_of_any_size_are_unchanged(height, width, level):
    np.testing.assert_allclose(merge_scenes([np.full((height, width, 3), level)] * 3, 0)[1], level, atol=0.01)


def test_command_merges_frames_unless_told_not_to(capsys):
    command = "enhance", write_clip(Path("a.mkv"), make_noisy_frames([1] * 10), codec="ffv1"), "-o", "out"

    def measure_temporal_noise(*options):
        run_cli(*command, *options)
        return np.diff(read_pixels("out/a.mkv")[-3:], axis=0).std()

    merged_noise = measure_temporal_noise()
    assert "add --overwrite" in get_error_lines(capsys, *command, "--no-temporal")[0]
    assert merged_noise < 0.5 * measure_temporal_noise("--no-temporal", "--overwrite")
