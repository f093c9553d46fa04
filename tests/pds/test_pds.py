import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adllie_arch.errors import UserError
from adllie_model.pds import PDS, AttackParameters, apply_attack
from adllie_model.pds.cameras import CAMERAS, srgb_to_camera
from adllie_model.pds.pipeline import demosaic, expand_gamma, mosaic, sample_sensor_noise, to_raw
from adllie_model.pds.random import sample_normal

side_lengths = st.integers(1, 13)


def attack_image(image, shot, read, seed=0, **options):
    return apply_attack(image, PDS().attack(image, shot, read, seed), **options)


@pytest.mark.parametrize(("shot", "read"), [(1e-2, 0.0), (0.0, 5e-3), (1e-3, 1e-2)])
def test_raw_variance_is_k_times_raw_plus_sigma_squared(shot, read):
    levels = torch.tensor([0.01, 0.1, 0.8])
    raw = levels[:, None, None, None].expand(3, 1, 256, 256)
    noise = sample_sensor_noise(raw, PDS().attack(raw, shot, read, seed=0))
    torch.testing.assert_close(noise.var((1, 2, 3)), shot * levels + read**2, rtol=0.02, atol=0)
    assert (noise.mean((1, 2, 3)).abs() < 0.02 * noise.std((1, 2, 3))).all()


@pytest.mark.parametrize("noise_only", [False, True])
def test_raw_variance_is_recoverable_from_srgb_result(noise_only):
    gray = torch.full((1, 3, 256, 256), 0.5)
    attack = PDS().attack(gray, 1e-4, 2e-3, seed=3)
    clean, noisy = (to_raw(expand_gamma(image), attack) for image in (gray, apply_attack(gray, attack, noise_only)))
    assert ((noisy - clean) / (1e-4 * clean + 2e-3**2).sqrt()).var().item() == pytest.approx(1, rel=0.02)


@given(side_lengths, side_lengths, st.integers(0, 99))
def test_noise_only_is_identity_at_zero_noise(height, width, seed):
    image = torch.randint(256, (2, 3, height, width), generator=torch.Generator().manual_seed(seed)) / 255
    torch.testing.assert_close(attack_image(image, 0, 0, seed, noise_only=True), image, rtol=0, atol=1e-6)
    assert torch.equal(attack_image(image, 0, 0, seed, noise_only=True, levels=255), image)


@given(side_lengths, side_lengths, st.sampled_from([(1.0, 1.0, 1.0), (0.2, 0.5, 0.7)]), st.integers(0, 99))
def test_constant_color_is_unchanged_at_zero_noise(height, width, color, seed):
    image = torch.tensor(color)[None, :, None, None].expand(1, 3, height, width)
    torch.testing.assert_close(attack_image(image, 0, 0, seed), image, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", CAMERAS)
def test_camera_matrix_maps_white_to_white(name):
    np.testing.assert_allclose(srgb_to_camera(name) @ np.ones(3), 1)


def test_mosaic_is_rggb_and_demosaic_is_exact_on_ramp():
    colors = torch.tensor([1.0, 2.0, 3.0])[None, :, None, None]
    assert mosaic(colors.expand(1, 3, 2, 2)).tolist() == [[[[1, 2], [2, 3]]]]
    ramp = colors * (torch.arange(7.0)[:, None] + 2 * torch.arange(8.0))
    torch.testing.assert_close(demosaic(mosaic(ramp))[..., 1:-1, 1:-1], ramp[..., 1:-1, 1:-1])


def test_demosaic_matches_opencv_bilinear():
    raw = np.random.default_rng(0).integers(2**16, size=(9, 12), dtype=np.uint16)
    actual = demosaic(torch.from_numpy(raw.astype(np.float32))[None, None])[0].permute(1, 2, 0)
    np.testing.assert_allclose(actual[1:-1, 1:-1], cv2.cvtColor(raw, cv2.COLOR_BayerRGGB2RGB)[1:-1, 1:-1], atol=1)


@pytest.mark.parametrize("level", [0.0, 1e-5, 0.3, 1.0])
@pytest.mark.parametrize("noise", [0.0, 1e-3])
@pytest.mark.parametrize("noise_only", [False, True])
def test_gradients_are_finite_at_black_and_white(level, noise, noise_only):
    image, shot = torch.full((1, 3, 5, 6), level, requires_grad=True), torch.tensor(noise, requires_grad=True)
    attack_image(image, shot, noise, noise_only=noise_only, levels=255).sum().backward()
    assert image.grad.isfinite().all()
    assert shot.grad.isfinite()
    assert level != 0.3 or image.grad.abs().sum() > 1


def test_noise_depends_only_on_sample_seed():
    images = torch.rand(3, 3, 8, 8)
    attack = PDS().attack(images, seed=0)
    last = type(attack)(*(field[2:] for field in attack))
    assert torch.equal(apply_attack(images, attack)[2:], apply_attack(images[2:], last))


def test_noise_is_gaussian_white_and_independent_across_seeds():
    fields = sample_normal(torch.arange(8), 200, 200)
    shifted = torch.cat([fields, fields.roll(1, 1), fields.roll(1, 2), fields.roll(2, 2)]).flatten(1)
    assert (shifted.corrcoef() - torch.eye(32)).abs().max() < 0.025
    assert fields.pow(4).mean().item() == pytest.approx(3, abs=0.05)


def test_result_is_unchanged_under_autocast():
    image = torch.rand(1, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = attack_image(image, 1e-3, 1e-3)
    assert torch.equal(under_autocast, attack_image(image, 1e-3, 1e-3))


def test_sampled_parameters_follow_their_distributions():
    rng, pds = np.random.default_rng(0), PDS()
    draws = AttackParameters(torch.stack([pds.sample_parameters(rng) for _ in range(2000)]))
    for values, (low, high) in [
        (draws.negative.noise[:, 0], (1e-3, 1e-2)),
        (draws.negative.noise[:, 1], (1e-4, 5e-3)),
        (draws.input.noise[:, 0], (1e-6, 1e-3)),
        (draws.dark.noise[:, 1], (1e-5, 1e-3)),
        (draws.perturbation.noise[:, 1], (1e-5, 1e-3)),
        (draws.dark_scale, (0.05, 0.5)),
    ]:
        quantiles = ((values / low).log() / np.log(high / low)).quantile(torch.tensor([0, 0.5, 1]))
        torch.testing.assert_close(quantiles, torch.tensor([0, 0.5, 1]), rtol=0, atol=0.04)
    assert not draws.perturbation.noise[:, 0].any()
    assert len(draws.negative.rgb2cam.unique(dim=0)) == 3
    torch.testing.assert_close(draws.negative.gains.mean(0), torch.tensor([2.15, 1, 1.7]), rtol=0.01, atol=0)


def test_custom_camera_is_used_and_invalid_one_is_rejected():
    xyz_to_srgb = [
        [3.2404542, -1.5371385, -0.4985314],
        [-0.969266, 1.8760108, 0.041556],
        [0.0556434, -0.2040259, 1.0572252],
    ]
    attack = PDS(cameras=(xyz_to_srgb,)).attack(torch.zeros(1, 3, 2, 2))
    torch.testing.assert_close(attack.rgb2cam[0], torch.eye(3))
    for camera, message in [("Nikon D70", "Nikon D700"), ([1, 2, 3], "nine numbers"), ([1] * 9, "is singular")]:
        with pytest.raises(UserError, match=message):
            PDS(cameras=(camera,))
