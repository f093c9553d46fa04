import math

import numpy as np
import pytest
import torch
from basicsr.metrics import calculate_metric, calculate_psnr, calculate_ssim
from hypothesis import given
from hypothesis import strategies as st

from adllie_model.evaluation.scoring import apply_self_ensemble, match_mean
from adllie_model.metrics import fidelity
from adllie_model.metrics.fidelity import PSNR, SSIM, LumaSSIM, compute_luma
from adllie_model.metrics.metric import NotComputableError
from adllie_model.plugin.metrics import to_bgr


@st.composite
def generate_image_pairs(draw):
    """From full-range noise to nearly flat and white, where float32 variances are least accurate."""
    size = (2, 3, draw(st.integers(17, 120)), draw(st.integers(17, 40)))
    spread = draw(st.sampled_from([2, 30, 256]))
    lowest = draw(st.sampled_from([0, 256 - spread]))
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(lowest, lowest + spread, size, np.uint8)
    values[:, :, : draw(st.sampled_from([0, 8]))] = 0
    return torch.from_numpy(values)


@given(generate_image_pairs(), st.integers(0, 3), st.booleans(), st.booleans())
def test_psnr_and_ssim_match_basicsr(pair, border, y_channel, rounded):
    pair = pair if rounded else pair * 0.999
    options = {"crop_border": border, "test_y_channel": y_channel}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fidelity, "_CPU_STRIP_PIXELS", 1)  # the maximum number of strips
        psnr_tolerance = 1e-3 if y_channel else 1e-5  # Y is float32 on both sides, which shows above 50 dB
        for metric_class, basicsr_function, tolerance in (
            (PSNR, calculate_psnr, psnr_tolerance),
            (SSIM, calculate_ssim, 1e-5),
        ):
            assert float(metric_class(**options)(*pair)) == pytest.approx(
                basicsr_function(*map(to_bgr, pair), **options), abs=tolerance
            )


def test_luma_ssim_matches_recorded_pyiqa_values(photo, degraded):
    assert float(LumaSSIM()(degraded, photo)) == pytest.approx(0.355027, abs=2e-5)
    assert float(LumaSSIM()(255 - photo, photo)) == pytest.approx(0.124288, abs=2e-5)  # this pair exercises the clamp


def test_registered_function_takes_bgr_arrays(photo, degraded):
    options = {"type": "calculate_ssim_luma", "crop_border": 2, "better": "higher"}
    score = calculate_metric({"img": to_bgr(degraded), "img2": to_bgr(photo)}, options)
    assert score == float(LumaSSIM()(degraded[:, 2:-2, 2:-2], photo[:, 2:-2, 2:-2]))
    assert math.isnan(calculate_metric({"img": to_bgr(degraded)[:9], "img2": to_bgr(photo)[:9]}, options))


@given(generate_image_pairs())
def test_scores_are_symmetric_and_maximal_for_equal_images(pair):
    for metric, perfect in ((PSNR(), math.inf), (SSIM(), 1), (LumaSSIM(), 1)):
        assert metric(pair[0], pair[1]) == metric(pair[1], pair[0]) < metric(pair[0], pair[0]) == perfect


@pytest.mark.parametrize(("metric", "min_side"), [(PSNR(), 1), (PSNR(2), 5), (SSIM(), 11), (LumaSSIM(1), 13)])
def test_minimum_image_size(metric, min_side, photo, degraded):
    assert metric(photo[:, :min_side], degraded[:, :min_side]).isfinite()
    with pytest.raises(NotComputableError, match=f"{min_side}x{min_side}"):
        metric(photo[:, : min_side - 1], degraded[:, : min_side - 1])


def test_mean_matching_inverts_a_gain_and_keeps_black(photo, degraded):
    assert torch.equal(match_mean(photo // 4, photo // 4 * 3), photo // 4 * 3)
    assert compute_luma(match_mean(degraded, photo // 3)).mean() == pytest.approx(
        compute_luma(photo // 3).mean().item(), abs=0.1
    )
    assert not match_mean(0 * photo, photo).any()
    assert match_mean(degraded, torch.full_like(photo, 255)).ge(degraded).all()  # clipped, not wrapped


def test_self_ensemble_commutes_with_flips_and_rotations():
    network, image = torch.nn.Conv2d(3, 3, 3, padding=1), torch.rand(1, 3, 6, 9)
    torch.testing.assert_close(apply_self_ensemble(lambda batch: 2 * batch, image), 2 * image)
    for transform in (lambda batch: batch.flip(2), lambda batch: batch.mT):
        torch.testing.assert_close(
            apply_self_ensemble(network, transform(image)), transform(apply_self_ensemble(network, image))
        )
