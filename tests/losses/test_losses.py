import colorsys
import itertools
import math

import numpy as np
import pytest
import safetensors.torch
import skimage.metrics
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from adllie_arch.defence.predictor import noise_to_unit, unit_to_noise
from adllie_arch.errors import UserError
from adllie_model.losses import (
    AMDLoss,
    AmplitudeLoss,
    CausalContrastLoss,
    ChromaLoss,
    FFTLoss,
    NoiseConsistencyLoss,
    PSNRLoss,
    SSIMLoss,
    VGGLoss,
)
from adllie_model.losses.amd import compute_margin_ratio
from adllie_model.losses.contrast import apply_guided_filter, darken_illumination, distort_colours, shift_hsv
from adllie_model.losses.vgg import FIRST_RELUS, WIDTHS, VGGFeatures
from adllie_model.pds import PDS


class StubVGG(torch.nn.Module):
    """Replaces VGG, so that distances have a closed form."""

    def forward(self, image):
        return [image, 2 * image]


def make_constant_batch(*levels):
    return torch.tensor(levels)[:, None, None, None].expand(-1, 3, 4, 4).clone()


def build_loss_with_stub_vgg(loss_class, vgg_files, **options):
    loss = loss_class(network="vgg16", weights=vgg_files["vgg16"], **options)
    loss.vgg = StubVGG()
    return loss


def test_amd_matches_analytic_value(vgg_files):
    loss = build_loss_with_stub_vgg(AMDLoss, vgg_files, loss_weight=0.5, eta=2.0)
    noise = torch.tensor([[0.03, 0.04], [0.0, 0.0]])  # margins of 0.1 and 0
    first, second = 0.1 / (0.3 - 0.1) + 0.2 / (0.6 - 0.1), 0.2 / 0.1 + 0.4 / 0.2
    value = loss(make_constant_batch(0.5, 0.5), make_constant_batch(0.6, 0.7), make_constant_batch(0.2, 0.4), noise)
    assert value.item() == pytest.approx(0.5 * (first + second) / 2, rel=1e-5)


def test_amd_is_capped_inside_margin_with_gradient_towards_reference(vgg_files):
    loss, output = (
        build_loss_with_stub_vgg(AMDLoss, vgg_files, loss_weight=1.0, eta=100.0),
        make_constant_batch(0.5).requires_grad_(),
    )
    value = loss(output, make_constant_batch(0.6), make_constant_batch(0.5), torch.tensor([[0.01, 0.0]]))
    value.backward()
    assert value.item() == pytest.approx(20)
    assert output.grad.sum().item() == pytest.approx(-2 * 10 / 0.1, rel=1e-5)


@given(st.floats(0, 10), st.floats(0, 10), st.floats(0, 10))
def test_margin_ratio_matches_eq_13_capped_at_ten(positive, negative, margin):
    ratio = compute_margin_ratio(*torch.tensor([positive, negative, margin], dtype=torch.float64)).item()
    assert ratio == pytest.approx(min(positive / (max(negative - margin, 0) + 1e-7), 10))


def test_learnable_eta_decreases_and_stays_positive(vgg_files):
    loss = build_loss_with_stub_vgg(AMDLoss, vgg_files, learnable_eta=True)
    optimizer = torch.optim.Adam([loss.log_eta], lr=1.0)
    for _ in range(10):
        optimizer.zero_grad()
        loss(
            make_constant_batch(0.5), make_constant_batch(0.6), make_constant_batch(0.2), torch.tensor([[0.1, 0.1]])
        ).backward()
        optimizer.step()
    assert 0 < loss.eta < 0.01


def test_unit_scale_is_logarithmic():
    noise, unit = torch.tensor([[1e-7, 1e-1], [1e-4, 1e-4]]), torch.tensor([[0, 1], [0.5, 0.4]])
    torch.testing.assert_close(noise_to_unit(noise), unit)
    torch.testing.assert_close(unit_to_noise(unit), noise, rtol=1e-5, atol=0)


@pytest.mark.parametrize("disabled_term", [None, "normal", "low", "dark"])
def test_consistency_matches_analytic_value(disabled_term):
    middle = torch.tensor([[0.5, 0.4]], requires_grad=True)  # k = sigma = 1e-4
    unperturbed = middle.detach().requires_grad_()
    injected = {"normal": [[1e-1, 1e-4]], "low": [[0.0, math.sqrt(99) * 1e-4]], "dark": [[1e-4, 1e-6]]}
    terms = {"normal": 0.5**2 / 2, "low": 0.2**2 / 2, "dark": 0.4**2 / 2}  # Eq. 6 gives 1e-3, which is 0.6
    loss = NoiseConsistencyLoss(0.5, **({disabled_term: False} if disabled_term else {}))
    value = loss(
        dict.fromkeys(terms, middle) | {"input": unperturbed}, {k: torch.tensor(v) for k, v in injected.items()}
    )
    value.backward()
    assert value.item() == pytest.approx(
        0.5 * sum(term for name, term in terms.items() if name != disabled_term), rel=1e-5
    )
    assert unperturbed.grad is None


@pytest.mark.parametrize(("network", "indices"), [("vgg19", [1, 6, 11, 20, 29]), ("vgg16", [1, 6, 11, 18, 25])])
def test_vgg_features_match_torchvision(vgg_files, network, indices):
    configuration = torchvision.models.vgg.cfgs["E" if network == "vgg19" else "D"]
    assert tuple(width for width, following in itertools.pairwise(configuration) if following == "M") == WIDTHS
    layers = torchvision.models.vgg.make_layers([entry if entry == "M" else 8 for entry in configuration])
    torch.nn.ModuleDict({"features": layers}).load_state_dict(safetensors.torch.load_file(vgg_files[network]))
    image = torch.rand(1, 3, 20, 24)
    normalised = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(image)
    for features, index in zip(VGGFeatures(network, FIRST_RELUS, vgg_files[network])(image), indices, strict=True):
        torch.testing.assert_close(features, layers[: index + 1](normalised), rtol=1e-4, atol=1e-4)


def test_missing_vgg16_layer_resolves_to_last_of_block(vgg_files):
    missing, last = VGGFeatures("vgg16", ["conv3_4", "conv3_3"], vgg_files["vgg16"])(torch.rand(1, 3, 8, 8))
    assert torch.equal(missing, last)
    assert missing.min() < 0  # before the ReLU


@pytest.mark.parametrize(("network", "file_network"), [("vgg19", "vgg16"), ("vgg16", "vgg19")])
def test_mismatched_vgg_weights_raise_user_error(vgg_files, network, file_network):
    with pytest.raises(UserError, match=f"does not hold {network}"):
        AMDLoss(network=network, weights=vgg_files[file_network])


def test_vgg_loss_matches_analytic_value(vgg_files):
    layers = {"relu1_1": 1.0, "relu2_1": 0.25}
    assert build_loss_with_stub_vgg(VGGLoss, vgg_files, layer_weights=layers, loss_weight=2)(
        make_constant_batch(0.5), make_constant_batch(0.6)
    ) == pytest.approx(0.3)
    assert build_loss_with_stub_vgg(VGGLoss, vgg_files, layer_weights=layers, range_norm=True)(
        make_constant_batch(0.5), make_constant_batch(0.6)
    ) == pytest.approx(0.075)
    summed = VGGLoss({"relu2_1": 1}, network="vgg16", weights=vgg_files["vgg16"], reduction="per_image_element")
    first, second = torch.rand(2, 2, 3, 8, 8)
    expected = (summed.vgg(first)[0] - summed.vgg(second)[0]).abs().sum() / first.numel()
    torch.testing.assert_close(summed(first, second), expected)


def test_vgg_loss_brightens_only_the_first_samples(vgg_files):
    options = {"network": "vgg16", "weights": vgg_files["vgg16"]}
    output, target = 0.1 * torch.rand(2, 3, 8, 8), torch.full((2, 3, 8, 8), 0.07)  # a gain of 0.45 / (0.07 + 0.02)
    loss = VGGLoss({"relu2_1": 1}, max_samples=1, brighten=True, **options)(output, target)
    torch.testing.assert_close(loss, VGGLoss({"relu2_1": 1}, **options)(5 * output[:1], 5 * target[:1]))


def test_spectral_and_psnr_losses_match_analytic_values():
    # Flat 4 x 4 images differ by 16 * 0.1 in the real part of one of their 12 bins.
    assert FFTLoss(0.5)(make_constant_batch(0.5), make_constant_batch(0.6)).item() == pytest.approx(0.5 * 1.6 / 24)
    assert AmplitudeLoss()(make_constant_batch(0.5), make_constant_batch(-0.6)).item() == pytest.approx(
        1.6**2 / 12, rel=1e-5
    )
    assert PSNRLoss()(make_constant_batch(0.5), make_constant_batch(0.6)).item() == pytest.approx(-20, abs=1e-4)


def test_ssim_matches_scikit_image_on_zero_padded_images():
    first = torch.rand(1, 3, 20, 24)
    second = (first + 0.2 * torch.randn_like(first)).clamp(0, 1)
    padded = [np.pad(image[0].numpy(), ((0, 0), (5, 5), (5, 5))) for image in (first, second)]
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}
    assert SSIMLoss()(first, second).item() == pytest.approx(
        1 - skimage.metrics.structural_similarity(*padded, **options), abs=1e-5
    )


@given(st.tuples(*[st.integers(0, 255)] * 3), st.floats(-0.5, 0.5), st.floats(-0.3, 0.3))
def test_hsv_shift_matches_colorsys(colour, turns, shift):
    rgb = [level / 255 for level in colour]
    hue, saturation, value = colorsys.rgb_to_hsv(*rgb)
    expected = colorsys.hsv_to_rgb((hue + turns) % 1, min(max(saturation + shift, 0), 1), value)
    result = shift_hsv(torch.tensor(rgb)[None, :, None, None], torch.tensor(turns), torch.tensor(shift))
    assert result.flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_contrast_negatives_are_darker_or_colour_shifted():
    grey, seed = torch.full((200, 3, 8, 8), 0.7), torch.arange(200)
    torch.testing.assert_close(apply_guided_filter(grey, torch.rand_like(grey)), grey, rtol=0, atol=1e-4)
    assert darken_illumination(grey, seed).mean((1, 2, 3)).aminmax() == pytest.approx((0.7**5, 0.7**2), abs=0.02)
    assert (distort_colours(grey, seed).mean((2, 3)).std(0) > 0.15).all()


def test_contrast_loss_matches_analytic_value(vgg_files, monkeypatch):
    monkeypatch.setattr("adllie_model.losses.contrast.distort_colours", lambda image, seed: image)
    monkeypatch.setattr("adllie_model.losses.contrast.darken_illumination", lambda image, seed: 0 * image)
    loss = CausalContrastLoss(weights=vgg_files["vgg16"])
    loss.vgg.forward = lambda image: [image]
    value = loss(
        make_constant_batch(0.5),
        make_constant_batch(0.6),
        make_constant_batch(0.1),
        make_constant_batch(0.7, 0.9)[None],
        PDS().sample_parameters(np.random.default_rng(0))[None],
    )
    assert value.item() == pytest.approx(0.01 * 0.1 / ((0.4 + 0.2 + 0.5 + 0.4 + 0.5) / 5), rel=1e-5)


def test_chroma_loss_ignores_brightness():
    image = torch.rand(2, 3, 4, 5)
    assert ChromaLoss()(image + torch.rand(2, 1, 4, 5), image) == pytest.approx(0, abs=1e-6)
    assert ChromaLoss()(image + torch.tensor([0.0, 0.3, 0.0])[:, None, None], image) == pytest.approx(0.02)
