import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import default_collate

from adllie_arch.errors import UserError
from adllie_model.image_io.images import to_array, to_tensor
from adllie_model.options import build_from_options
from adllie_model.pds import PDS, AttackParameters, OutputStage, Scene, compress_jpeg
from adllie_model.pds.jpeg import compute_quantization_tables, split_luma_chroma
from adllie_model.pds.pipeline import demosaic, demosaic_adaptively, mosaic
from adllie_model.srgb import decode_srgb

CAMERA = PDS(scene=Scene(illumination=0.8), output=OutputStage(0.6, 0.4, 0.85, 0.6))


def make_photos(count, height=40, width=56):
    generator = torch.Generator().manual_seed(0)
    smooth = F.interpolate(torch.rand(count, 3, 4, 5, generator=generator), (height, width), mode="bilinear")
    return (220 * smooth + 30 * torch.rand(smooth.shape, generator=generator)).round() / 255


def sample_attacks(pds, seeds, is_synthetic=True):
    draws = [pds.sample_draws(np.random.default_rng(seed), is_synthetic=is_synthetic) for seed in seeds]
    return AttackParameters.from_batch(default_collate(draws))


def synthesize_pairs(pds, photos):
    return sample_attacks(pds, range(len(photos))).degrade_pair(photos, photos, 0)


def compute_neighbor_correlation(noise):
    return ((noise[..., 1:] * noise[..., :-1]).mean((1, 2, 3)) / noise.square().mean((1, 2, 3))).mean().item()


@pytest.mark.parametrize("quality", [20, 75, 90])
@pytest.mark.parametrize("size", [(48, 64), (37, 51)])
def test_jpeg_matches_libjpeg(quality, size):
    photo, file = make_photos(1, *size)[0], io.BytesIO()
    Image.fromarray(to_array(photo)).save(file, "JPEG", quality=quality)
    decoded = Image.open(file)
    assert compute_quantization_tables(quality).reshape(2, 64).tolist() == list(decoded.quantization.values())
    expected = to_tensor(np.array(decoded))
    assert (compress_jpeg(photo, quality) - expected).abs().mean() < 0.25 * (photo - expected).abs().mean()


def test_paper_settings_draw_no_extra_parameters():
    draws = PDS().sample_draws(np.random.default_rng(0))
    assert draws.keys() == {"draws"}
    assert torch.equal(CAMERA.sample_draws(np.random.default_rng(0))["draws"], draws["draws"])


def test_synthetic_pair_depends_only_on_sample_seed():
    photos = make_photos(6)
    alone = sample_attacks(CAMERA, [5]).degrade_pair(photos[5:], photos[5:], 0)
    with torch.autocast("cpu", torch.bfloat16):
        in_batch = synthesize_pairs(CAMERA, photos)
    torch.testing.assert_close(alone, tuple(images[5:] for images in in_batch), rtol=0, atol=1e-6)


def test_disabled_steps_leave_photo_unchanged():
    photos = make_photos(4)
    noisy, target = synthesize_pairs(PDS(scene=Scene(noise=0)), photos)
    assert torch.equal(noisy, photos)
    torch.testing.assert_close(target, photos)


def test_real_pair_is_not_synthesized():
    photos = make_photos(4)
    image, reference = sample_attacks(CAMERA, range(4), is_synthetic=False).degrade_pair(photos / 4, photos, 0)
    assert torch.equal(image, photos / 4)
    assert torch.equal(reference, photos)


def test_relit_input_and_target_have_the_sampled_exposure():
    pds = PDS(scene=Scene(illumination=1, mean_level=(20, 20), snr=(10, 10)))
    noisy, target = synthesize_pairs(pds, 0.85 * make_photos(16))
    level = decode_srgb(target).mean((1, 2, 3)).median()
    assert level.item() == pytest.approx(decode_srgb(torch.tensor(20 / 255)).item(), rel=0.01)
    torch.testing.assert_close(noisy.mean((1, 2, 3)), target.mean((1, 2, 3)), rtol=0.03, atol=0)
    assert (noisy - target).abs().mean() > 0.5 / 255


def test_noise_is_inversely_proportional_to_snr():
    gray = torch.full((4, 3, 32, 32), 0.3)
    low, high = (
        synthesize_pairs(PDS(scene=Scene(snr=(snr, snr)), output=OutputStage(quantization=0)), gray)[0]
        for snr in (20, 60)
    )
    assert ((low - gray).std() / (high - gray).std()).item() == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("axis", [2, 3])
def test_adaptive_demosaic_reproduces_gray_stripes(axis):
    stripes = (
        torch.rand(1, 1, 1, 12, generator=torch.Generator().manual_seed(0)).expand(1, 3, 12, 12).transpose(3, axis)
    )
    torch.testing.assert_close(demosaic_adaptively(mosaic(stripes)), stripes)
    assert (demosaic(mosaic(stripes)) - stripes).abs().mean() > 0.05


def test_raw_sample_skips_the_output_stage_and_has_no_fixed_bayer_phase():
    gray = torch.full((32, 3, 32, 32), 0.4)
    scene = Scene(raw=1, raw_snr=(10, 10), crushed_shadows=1)
    noisy, target = synthesize_pairs(PDS(scene=scene, output=OutputStage(1, 1, 1, 1)), gray)
    torch.testing.assert_close(target, gray)
    assert (255 * noisy - (255 * noisy).round()).abs().mean() > 0.2
    blue_variances = F.pixel_unshuffle((noisy - target)[:, 2:], 2).var((2, 3))
    assert set(blue_variances.argmax(1).tolist()) == {0, 1, 2, 3}


def test_blotches_are_smooth_chroma_noise():
    gray = torch.full((8, 3, 64, 64), 0.3)
    plain, blotched = (
        decode_srgb(synthesize_pairs(PDS(scene=scene, output=OutputStage(quantization=0)), gray)[0])
        for scene in (Scene(snr=(20, 20)), Scene(snr=(20, 20), chroma_blotches=1))
    )
    luma, chroma = split_luma_chroma(blotched - plain)
    assert luma.std() < 0.01 * chroma.std() and compute_neighbor_correlation(chroma) > 0.9


def test_crushed_shadows_clip_input_and_target_alike():
    photos = torch.linspace(0, 1, 256).expand(8, 3, 2, 256)
    noisy, target = synthesize_pairs(PDS(scene=Scene(noise=0, crushed_shadows=1)), photos)
    torch.testing.assert_close(noisy, target, rtol=0, atol=0.51 / 255)
    assert 3 < (target[:, 0, 0] == 0).sum(1).float().mean() < 16 and target[..., -1].min() > 0.999


def test_highlights_have_less_noise_than_midtones():
    photos = torch.full((16, 3, 32, 64), 0.5)
    photos[..., 32:] = 0.9
    noisy, target = synthesize_pairs(PDS(scene=Scene(snr=(30, 30)), output=OutputStage(quantization=0)), photos)
    midtone_noise, highlight_noise = (noisy - target).chunk(2, 3)
    assert highlight_noise.std() < 0.5 * midtone_noise.std()


def test_noise_reduction_leaves_more_noise_at_edges():
    photos = torch.full((16, 3, 16, 48), 0.3)
    photos[..., 24:] = 0.6
    gain = sample_attacks(PDS(output=OutputStage(correlated_noise=1)), range(16)).output.compute_edge_gain(photos)
    torch.testing.assert_close(gain[..., :16], torch.ones(16, 1, 16, 16), rtol=0, atol=1e-4)
    assert 1.3 < gain[..., 23:25].mean() < gain.max() <= 2


def test_noise_reduction_correlates_chroma_more_than_luma():
    noise = torch.randn(32, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    output = sample_attacks(PDS(output=OutputStage(correlated_noise=1)), range(32)).output
    luma, chroma = map(compute_neighbor_correlation, split_luma_chroma(output.correlate_noise(noise)))
    assert 0.2 < luma < chroma - 0.15


def test_tone_curve_darkens_input_and_target_alike():
    photos = make_photos(4)
    noisy, target = synthesize_pairs(PDS(scene=Scene(noise=0), output=OutputStage(tone_curve=1)), photos)
    assert (target <= photos + 1e-6).all()
    assert target.mean() < 0.98 * photos.mean()
    assert (noisy - target).abs().max() < 0.51 / 255


@pytest.mark.parametrize("method", ["make_negative", "darken_image"])
def test_predictor_examples_pass_through_jpeg(method):
    gray = torch.full((8, 3, 32, 32), 0.5)
    plain, compressed = (
        getattr(sample_attacks(pds, range(8), None), method)(gray).diff().abs().mean()
        for pds in (PDS(), PDS(output=OutputStage(jpeg=1, jpeg_quality=(10, 10))))
    )
    assert compressed < 0.5 * plain


def test_jpeg_grid_offset_does_not_shift_the_image():
    photos = make_photos(12)
    noisy, _ = synthesize_pairs(PDS(scene=Scene(noise=0), output=OutputStage(jpeg=1, jpeg_quality=(100, 100))), photos)
    assert split_luma_chroma(noisy - photos)[0].abs().mean((1, 2, 3)).max() < 0.5 / 255


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": {"jpg": 1}}, "pds.output.jpg is not a known key"),
        ({"output": {"jpeg": 90}}, "pds.output.jpeg cannot be 90"),
        ({"output": {"jpeg_quality": [50, 101]}}, "from 1 to 100"),
        ({"scene": {"snr": [9, 3]}}, "smaller bound first"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        build_from_options(PDS, options, "pds")
