"""k and sigma are recovered from synthetic files, and unusable files are named and left out."""

import shutil
import tracemalloc

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, TiffTags
from scipy import ndimage

from adllie.calibration.fit import fit_noise
from adllie.calibration.noise_points import NoisePoints
from adllie_arch.errors import UserError
from adllie_model.image_io.photo import Photo
from adllie_model.pds import PDS, apply_attack
from adllie_model.pds.cameras import srgb_to_camera
from tests.calibration.helpers import READ, SHOT, calibrate_paths, expose_scene, make_scene, write_burst, write_frame
from tests.image_io.dng import CAMERA_TO_SRGB, X_TRANS, Tag, to_integers, to_rationals


def assert_recovered(profile, shot=SHOT, read=READ, source="burst", tolerance=0.1):
    (entry,) = profile.noise
    assert (entry.shot, entry.read) == pytest.approx((shot, read), rel=tolerance)
    assert (entry.source, entry.note) == (source, None)


@settings(max_examples=10)
@given(st.floats(-4.7, -2.7), st.floats(1.5, 5), st.sampled_from([0, 1024]), st.integers(0, 99))
def test_burst_recovers_both_values(tmp_path_factory, log_shot, read_electrons, black_level, seed):
    """A black level of 0 clips the noise."""
    shot = 10**log_shot
    read, scene = max(read_electrons * shot, 1e-4), make_scene(seed=seed, texture=0.3)
    directory = write_burst(tmp_path_factory.mktemp("burst"), [scene] * 3, seed, shot, read, black_level=black_level)
    assert_recovered(calibrate_paths(directory), shot, read)


@pytest.mark.parametrize("pattern", [X_TRANS, None], ids=["x_trans", "monochrome"])
def test_burst_with_other_color_filter(tmp_path, pattern):
    assert_recovered(calibrate_paths(write_burst(tmp_path, [make_scene(texture=0.3)] * 2, pattern=pattern)))


@pytest.mark.parametrize("black_level", [0, 512])
@pytest.mark.parametrize("scene_name", ["gradient", "white_texture"])
def test_burst_without_a_dark_block(tmp_path, scene_name, black_level):
    scene = np.tile(np.linspace(0, 0.8, 256), (256, 1))
    if scene_name == "white_texture":
        scene = np.random.default_rng(0).permutation(scene.ravel()).reshape(scene.shape)
    write_burst(tmp_path, [scene] * 4, read=2e-3, black_level=black_level)
    assert_recovered(calibrate_paths(tmp_path), read=2e-3)


def test_still_scene_with_one_bright_region_has_not_moved(tmp_path):
    scene, notices = np.full((256, 256), 0.001), []
    scene[:, 96:160] = 0.5
    assert_recovered(calibrate_paths(write_burst(tmp_path, [scene] * 8), notices=notices), tolerance=0.05)
    assert notices == []


def test_frame_outside_every_burst_is_named(tmp_path):
    notices = []
    calibrate_paths(write_burst(tmp_path, [make_scene(), make_scene(), make_scene(seed=1)]), notices=notices)
    assert len(notices) == 1 and "2.dng matched no frame" in notices[0]


def test_burst_tolerates_flicker_and_defective_pixels(tmp_path):
    scene, rng = make_scene(texture=0.3), np.random.default_rng(0)
    is_hot = rng.random(scene.shape) < 0.003
    for index, gain in enumerate((1, 1.2, 0.95)):
        blinking = 0.2 * (rng.random(scene.shape) < 0.002)
        write_frame(tmp_path / f"{index}.dng", expose_scene(gain * scene, index) + blinking + is_hot)
    assert_recovered(profile := calibrate_paths(tmp_path), tolerance=0.05)
    assert profile.noise[0].file_count == 3


def test_single_frames_ignore_texture_and_hot_pixels(tmp_path):
    is_hot = np.random.default_rng(0).random((384, 384)) < 0.003
    scenes = [make_scene(seed=seed, texture=texture) + 0.3 * is_hot for seed, texture in enumerate((0, 0.3))]
    assert_recovered(calibrate_paths(write_burst(tmp_path, scenes)), source="single")


def test_exposure_bracket_is_not_a_burst(tmp_path):
    assert_recovered(calibrate_paths(write_burst(tmp_path, [make_scene(), make_scene() / 2])), source="single")


@pytest.mark.parametrize("shift", [0.5, 2, 30])
def test_moved_frame_is_named_and_left_out(tmp_path, shift):
    scene, notices = make_scene(texture=0.3), []
    write_burst(tmp_path, [scene, ndimage.shift(scene, (0, shift), order=1, mode="reflect"), scene])
    assert_recovered(profile := calibrate_paths(tmp_path, notices=notices))
    assert profile.noise[0].file_count == 2
    assert len(notices) == 1 and "1.dng moved relative to 0.dng" in notices[0]


@pytest.mark.parametrize("shift", [1, 4])
def test_shift_of_white_texture_is_detected(tmp_path, shift):
    scene, notices = np.random.default_rng(0).uniform(0, 0.5, (256, 256)), []
    with pytest.raises(UserError, match="no noise could be measured"):
        calibrate_paths(write_burst(tmp_path, [scene, np.roll(scene, shift, 0)]), notices=notices)
    assert ["moved" in notice for notice in notices] == [True, True]


@pytest.mark.parametrize(("gain", "offset"), [(30, 0), (1, -0.02)], ids=["white", "black"])
def test_clipped_burst_is_named_and_left_out(tmp_path, gain, offset):
    scene, notices = make_scene(), []
    write_burst(tmp_path / "good", [scene] * 2)
    for index in range(2):
        write_frame(tmp_path / f"bad/{index}.dng", expose_scene(gain * scene, 5 + index) + offset, black_level=0)
    assert_recovered(calibrate_paths(tmp_path, notices=notices))
    assert [f"{tmp_path}/bad/{index}.dng is clipped" in notice for index, notice in enumerate(notices)] == [True, True]


def test_copies_and_damaged_files_do_not_change_the_result(tmp_path):
    expected, notices = calibrate_paths(write_burst(tmp_path, [make_scene()] * 2)), []
    shutil.copy(tmp_path / "0.dng", tmp_path / "0 copy.dng")
    (tmp_path / "truncated.dng").write_bytes((tmp_path / "0.dng").read_bytes()[:5000])
    Image.new("RGB", (8, 8)).save(tmp_path / "0.jpg")
    assert calibrate_paths(tmp_path, tmp_path / "1.dng", notices=notices, iso=800) == expected
    assert [sum(name in notice for notice in notices) for name in ("0 copy", "truncated", "0.jpg")] == [1, 1, 1]


def test_flat_field_is_refused_and_missing_shadows_are_flagged(tmp_path):
    notices = []
    with pytest.raises(UserError, match="no noise could be measured"):
        calibrate_paths(write_burst(tmp_path / "flat", [np.full((256, 256), 0.22)] * 2), notices=notices)
    assert "dark and bright regions" in notices[0]
    (entry,) = calibrate_paths(write_burst(tmp_path / "bright", [make_scene().clip(0.05)] * 2)).noise
    assert entry.shot == pytest.approx(SHOT, rel=0.05) and "darker regions" in entry.note


def test_fit_ignores_outlying_points():
    levels = np.geomspace(1e-4, 0.5, 30)
    variances = (SHOT * levels + READ**2) * np.where(np.arange(30) % 6 == 3, 4, 1)
    fit = fit_noise(NoisePoints(levels, variances, np.zeros(30), np.full(30, 1e4)))
    assert (fit.shot, fit.read) == pytest.approx((SHOT, READ), rel=0.01)
    with pytest.raises(UserError, match="not linear in the level"):
        fit_noise(NoisePoints(levels, np.where(np.arange(30) % 2, 3, 1) * levels**2, np.zeros(30), np.full(30, 1e4)))


def test_tag_is_a_gain_and_a_variance(tmp_path):
    """The pixels are demosaiced and too few to measure."""
    pixels = np.full((32, 32, 3), 0.1)
    write_frame(tmp_path / "a.dng", pixels, iso=100, noise_profile=(1e-4, 4e-8))
    write_frame(tmp_path / "b.dng", pixels, iso=400, noise_profile=[(1e-4, 2e-6), (3e-4, 9e-6), (5e-4, 16e-6)])
    write_frame(tmp_path / "c.dng", pixels, iso=800, noise_profile=(-1, 4e-8))
    entries = calibrate_paths(tmp_path).noise
    assert [(entry.iso, entry.shot, entry.read) for entry in entries] == [(100, 1e-4, 2e-4), (400, 3e-4, 3e-3)]


def test_tag_is_used_if_libraw_cannot_decode_the_pixels(tmp_path):
    jpeg_xl = {Tag.Compression: to_integers(52546)}
    write_frame(tmp_path / "a.dng", make_scene(96), noise_profile=(SHOT, READ**2), raw_tags=jpeg_xl)
    assert_recovered(calibrate_paths(tmp_path, notices=(notices := [])), source="tag")
    assert len(notices) == 1 and "except for its NoiseProfile tag: cannot read" in notices[0]


@pytest.mark.parametrize(("source", "expected"), [(None, "burst"), ("single", "single"), ("tag", "tag")])
def test_source_selection(tmp_path, source, expected):
    write_burst(tmp_path, [make_scene()] * 2, noise_profile=(2 * SHOT, READ**2))
    assert_recovered(calibrate_paths(tmp_path, source=source), SHOT * (1 + (source == "tag")), source=expected)


def test_files_are_grouped_by_camera_and_iso(tmp_path):
    scene = make_scene()
    for index in range(4):  # the two bursts are interleaved
        iso, neutral = (400, 1600)[index % 2], (0.4 + 0.1 * (index % 2), 1, 0.625)
        frame = expose_scene(scene, index, iso * 1e-6, iso * 2e-6)
        write_frame(tmp_path / f"{index}.dng", frame, iso=iso, as_shot_neutral=neutral)
    write_frame(tmp_path / "other.dng", expose_scene(scene, 9), model="Model 10", iso=400)
    with pytest.raises(UserError, match=r"'Test Model 1' \(files: 4\), 'Test Model 10'.*--model"):
        calibrate_paths(tmp_path)
    profile = calibrate_paths(tmp_path, model="test model 1")
    assert [(entry.iso, entry.source) for entry in profile.noise] == [(400, "burst"), (1600, "burst")]
    np.testing.assert_allclose([(e.shot, e.read) for e in profile.noise], [(4e-4, 8e-4), (16e-4, 32e-4)], rtol=0.05)
    assert (profile.red_gain, profile.blue_gain) == ((2, 2.5), (1.6, 1.6))
    np.testing.assert_allclose(srgb_to_camera(profile.xyz_to_camera) @ CAMERA_TO_SRGB, np.eye(3), atol=2e-3)


@pytest.mark.parametrize(("size", "focal_length"), [(288, 6), (384, 15), (384, 2.2)])
def test_sensors_of_one_phone_are_not_averaged(tmp_path, size, focal_length):
    write_burst(tmp_path / "main", [make_scene()] * 2, exif_tags={Tag.FocalLength: to_rationals(6)})
    tags = {Tag.FocalLength: to_rationals(focal_length)}
    write_burst(tmp_path / "other", [make_scene(size)] * 2, 1, 4 * SHOT, exif_tags=tags)
    with pytest.raises(UserError, match=r"one sensor.*'Test Model 1, 384 x 384, 6 mm'.*--model"):
        calibrate_paths(tmp_path)
    assert_recovered(calibrate_paths(tmp_path, model="384, 6 mm"))


def test_zoom_lens_has_one_sensor(tmp_path):
    for seed, focal_length in enumerate((18, 55)):
        write_burst(
            tmp_path / str(seed), [make_scene()] * 2, seed, exif_tags={Tag.FocalLength: to_rationals(focal_length)}
        )
    assert calibrate_paths(tmp_path).noise[0].file_count == 4


def test_black_level_delta_is_subtracted(tmp_path):
    deltas = np.linspace(-60, 60, 384)
    tags = {Tag.BlackLevelDeltaV: to_rationals(deltas, TiffTags.SIGNED_RATIONAL)}
    for index in range(2):
        write_frame(
            tmp_path / f"{index}.dng", expose_scene(make_scene(), index) + deltas[:, None] / 15871, raw_tags=tags
        )
    assert_recovered(calibrate_paths(tmp_path), tolerance=0.05)


@pytest.mark.parametrize("shift", [0, 0.05, 0.1, 0.3])
def test_subpixel_shift_is_refused_or_harmless(tmp_path, shift):
    scene, notices = make_scene() * np.random.default_rng(0).uniform(0.8, 1.2, (384, 384)), []
    write_burst(tmp_path / "still", [scene] * 2, iso=100)
    write_burst(tmp_path / "shifted", [scene, ndimage.shift(scene, (0, shift), mode="reflect").clip(0)], 1)
    entries = calibrate_paths(tmp_path, notices=notices).noise
    assert [entry.shot for entry in entries] == pytest.approx([SHOT] * len(entries), rel=0.07)
    assert len(entries) == 2 or (shift and "moved" in notices[0])


@pytest.mark.parametrize("suffix", [".pgm", ".tif"])
def test_linear_levels_are_in_the_units_of_a_10_bit_file(tmp_path, suffix):
    for index in range(2):
        values = np.rint(64 + 959 * expose_scene(make_scene(), index)).clip(0, 1023).astype(np.uint16)
        if suffix == ".pgm":
            (tmp_path / f"{index}.pgm").write_bytes(b"P5\n384 384\n1023\n" + values.astype(">u2").tobytes())
        else:
            tifffile.imwrite(tmp_path / f"{index}.tif", values, bitspersample=10)
    assert_recovered(calibrate_paths(tmp_path, linear_range=(64, 1023), iso=800))


def test_linear_images_take_their_iso_from_the_path(tmp_path):
    for index in range(2):
        values = 256 + expose_scene(make_scene(texture=0.3), index) * (4095 - 256)
        Photo(values.round().clip(0, 4095).astype(np.uint16)[..., None], "L").save(tmp_path / f"ISO_640/{index}.png")
    assert_recovered(profile := calibrate_paths(tmp_path, linear_range=(256, 4095)))
    assert profile.iso_values == [640]


@pytest.mark.parametrize(("suffix", "dtype"), [(".tif", np.uint16), (".png", np.uint8), (".jpg", np.uint8)])
def test_attack_reproduces_the_noise_of_a_developed_burst(tmp_path, suffix, dtype):
    clean = torch.tensor(make_scene().clip(4e-3) ** (1 / 2.2)).float().expand(3, 3, -1, -1)
    frames = apply_attack(clean, PDS().attack(clean, 1e-3, 2e-3, seed=0), noise_only=True)
    for index, frame in enumerate(frames.permute(0, 2, 3, 1).numpy()):
        Photo((frame * np.iinfo(dtype).max).round().astype(dtype)).save(tmp_path / f"{index}{suffix}")
    profile = calibrate_paths(tmp_path, iso=800)
    assert (profile.noise[0].source, profile.xyz_to_camera) == ("developed", None)
    attacked = apply_attack(clean, PDS(camera=profile).attack(clean, seed=1), noise_only=True)
    assert 0.9 < (attacked - clean)[:, 1].std() / (frames - clean)[:, 1].std() < 1.1


def test_memory_does_not_grow_with_the_file_count(tmp_path):
    paths, peaks = sorted(write_burst(tmp_path, [make_scene()] * 20).iterdir()), []
    for count in (4, 20):
        tracemalloc.start()
        calibrate_paths(*paths[:count])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
