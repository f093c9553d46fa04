"""The camera profile's file, and PDS with a profile."""

import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from adllie_arch.errors import UserError
from adllie_model.pds import PDS, AttackParameters, CameraProfile, OutputStage, load_camera_profile
from adllie_model.pds.cameras import CAMERAS, IsoNoise, format_camera_profile, srgb_to_camera
from adllie_model.pds.pipeline import expand_gamma, to_raw
from adllie_model.pds.transform import RandomPDS
from tests.conftest import ROOT

NOISE = (IsoNoise(100, 1e-5, 1e-4), IsoNoise(1600, 16e-5, 4e-4))
PROFILE = CameraProfile(NOISE, "Test", CAMERAS["Sony A7"], (2.5, 2.5), (1.2, 1.3))
MINIMAL = "format: 1\nnoise:\n- {iso: 800, shot: 2e-4, read: 3e-4}\n"


def sample_batch(pds, count=32, is_synthetic=None):
    rng = np.random.default_rng(1)
    return AttackParameters.from_batch(
        default_collate([pds.sample_draws(rng, 255, is_synthetic) for _ in range(count)])
    )


@given(st.text(), st.floats(0, 0.99), st.floats(0, 0.99))
def test_file_round_trip(tmp_path_factory, name, shot, read):
    profile = CameraProfile((IsoNoise(64, shot, read, "burst", 2),), name, ((1, 0, 0), (0, 1, 0), (0, 0, 1)), (1, 2))
    path = tmp_path_factory.mktemp("profile") / "camera.yml"
    path.write_text(format_camera_profile(profile))
    assert load_camera_profile(path) == profile


def test_documented_format_1_loads_as_windows_saves_it(tmp_path):
    text = re.search(r"```yaml\n(format: 1.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL)[1]
    (tmp_path / "camera.yml").write_text(text, "utf-16", newline="\r\n")
    assert PDS(camera=tmp_path / "camera.yml").noise_by_iso == {3200: (5.1e-4, 1.5e-3)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a camera profile"),
        ("name: run\ndatasets: {}", "not a camera profile"),
        (MINIMAL.replace("format: 1", "format: 2"), "upgrade adllie"),
        (MINIMAL.replace("shot", "shoot"), r"noise\[0\].shoot is not a known key: did you mean 'shot'"),
        (MINIMAL.replace(", read: 3e-4", ""), r"noise\[0\].read is missing"),
        (MINIMAL.replace("3e-4", "2.7"), r"noise\[0\].read cannot be 2.7"),
        (MINIMAL.replace("3e-4", ".nan"), r"noise\[0\].read cannot be nan"),
        (MINIMAL + "- {iso: 800, shot: 0, read: 0}", "ISO 800 twice"),
        ("format: 1\nnoise: []", "noise is empty"),
        ("format: 1\nnoise: {800: [1, 2]}", "noise must be a list"),
        (MINIMAL + "red_gain: [2, 1]", "smaller bound first"),
        (MINIMAL + "red_gain: [576, 586]", "relative to green"),
        (MINIMAL + "xyz_to_camera: [1, 2, 3]", "nine numbers"),
        (MINIMAL + "name: !!python/name:os.getcwd", "not supported"),
    ],
)
def test_invalid_edit_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "camera.yml").write_text(text)
    with pytest.raises(UserError, match=f"camera.yml.*{message}"):
        load_camera_profile(tmp_path / "camera.yml")


def test_iso_is_interpolated_but_not_extrapolated():
    assert PDS(camera=PROFILE, iso=400).noise_by_iso[400] == pytest.approx((4e-5, 2e-4))
    for keywords, message in (({"camera": PROFILE, "iso": 3200}, "100 to 1600"), ({"iso": 100}, "needs a camera")):
        with pytest.raises(UserError, match=message):
            PDS(**keywords)


def test_attacks_without_a_profile_are_those_of_release_0_3():
    row = PDS().sample_parameters(np.random.default_rng(1))
    expected = [2.1559107303619385, 1.8801854848861694, 0.008884836919605732, 0.00033868211903609335, 2418596.0]
    assert row[[0, 2, 21, 22, 23, 30]].tolist() == [*expected, 1.2096990076315706e-06]


def test_profile_sets_the_sensor_and_keeps_k_and_sigma_paired():
    parameters = sample_batch(PDS(camera=PROFILE))
    for attack in (parameters.negative, parameters.input, parameters.dark):
        np.testing.assert_allclose(attack.noise.unique(dim=0), [(1e-5, 1e-4), (16e-5, 4e-4)], rtol=1e-6)
    assert (parameters.perturbation.noise[:, 0] == 0).all()
    assert (parameters.input.gains[:, 0] == 2.5).all() and (parameters.input.gains[:, 2] <= 1.3).all()
    np.testing.assert_allclose(parameters.input.rgb2cam, [srgb_to_camera("Sony A7")] * 32, rtol=1e-6)


def test_file_is_read_once(tmp_path):
    (path := tmp_path / "camera.yml").write_text(MINIMAL)
    content = pickle.dumps(PDS(camera=str(path)))
    path.unlink()
    assert pickle.loads(content).attack(torch.empty(1)).noise[0].tolist() == pytest.approx([2e-4, 3e-4])


@pytest.mark.parametrize("level", [0.1, 0.7])
def test_transform_gives_the_sensor_variance_of_the_profile(level):
    image = torch.full((1, 3, 128, 128), level)
    profile = CameraProfile(NOISE, None, CAMERAS["Sony A7"], (2, 2), (1.5, 1.5))
    sensor = PDS(camera=profile).attack(image)
    clean, noisy = (to_raw(expand_gamma(x), sensor) for x in (image, RandomPDS(1, camera=profile, iso=1600)(image)))
    assert (noisy - clean).var().item() == pytest.approx(16e-5 * clean.mean().item() + 4e-4**2, rel=0.05)
    with pytest.raises(UserError, match="omit camera"):
        RandomPDS(camera=profile, shot=1e-3)


def test_synthesized_pairs_have_the_noise_of_the_profile():
    photo, variances = torch.full((8, 3, 32, 32), 0.4), []
    for iso in (100, 1600):
        pds = PDS(camera=PROFILE, iso=iso, output=OutputStage(quantization=0))
        noisy, target = sample_batch(pds, 8, is_synthetic=True).degrade_pair(photo, photo, 0)
        variances.append((noisy - target).var())
    assert variances[1] / variances[0] == pytest.approx(16, rel=0.03)
