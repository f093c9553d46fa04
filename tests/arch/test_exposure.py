import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from adllie_arch import NETWORKS, Defended, RetinexFormerPlus, load_network
from adllie_arch.cpu import patches
from adllie_arch.defence.metering import Refinement
from adllie_arch.errors import UserError
from adllie_arch.exposure import Meter, apply_gain, sample_frame, solve_reading
from tests.arch.fill import fill_weights, make_dark_batch
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS

RAMP = torch.linspace(0, 1, 256).expand(1, 3, 1, -1)


def build_metered_network(name="RetinexFormer"):
    return NETWORKS[f"{name}Plus"](**SMALL_NETWORK_OPTIONS.get(name, {}), meter=True, predictor="cells").eval()


@given(st.floats(0, 6))
def test_tone_curve_is_monotonic_invertible_and_fixes_endpoints(log_gain):
    gain = torch.tensor([log_gain], dtype=torch.float64)
    brightened = apply_gain(RAMP.double(), gain)
    assert brightened[0, 0, 0, [0, -1]].tolist() == pytest.approx([0, 1])
    assert (brightened.diff() > 0).all()
    assert (brightened >= RAMP - 1e-12).all()
    torch.testing.assert_close(apply_gain(brightened, -gain), RAMP.double())


@given(st.floats(0.02, 0.3), st.floats(0.4, 0.7), st.floats(0, 0.15), st.floats(0, 0.15))
def test_reading_reaches_target_mean_despite_clipped_pixels(brightest, target_mean, black, white):
    frame = brightest * RAMP.clone()
    frame[..., : int(256 * black)], frame[..., 256 - int(256 * white) :] = 0, 1
    reading = solve_reading(frame, torch.tensor([target_mean]))
    assert apply_gain(frame, reading[:, 0]).mean() == pytest.approx(target_mean, abs=2e-3)
    assert reading[0, 1:].tolist() == pytest.approx([target_mean] * 3, abs=2e-3)


def test_log_gain_is_non_negative_and_finite_on_constant_frames():
    frames = torch.cat([RAMP, 0 * RAMP, 0 * RAMP + 1])
    assert solve_reading(frames, torch.full((3,), 0.3))[:, 0].tolist() == [0, 6, 0]
    assert Meter()(frames).isfinite().all()


@torch.no_grad()
def test_black_bars_do_not_change_conditioning():
    network, image = build_metered_network(), 0.02 + make_dark_batch(1, 96, 96) / 2
    letterboxed = torch.nn.functional.pad(image, (0, 0, 48, 48))
    torch.testing.assert_close(
        network.compute_conditioning(letterboxed), network.compute_conditioning(image), atol=1e-3, rtol=0
    )


@torch.no_grad()
def test_meter_limits_gain_for_night_scene_but_not_for_saturated_window():
    night, room = torch.full((2, 1, 3, 20, 20), 0.005)
    night[..., :4, :], room[..., :4, :] = 0.5, 1
    assert apply_gain(night, Meter()(night)[:, 0]).max() < 0.75
    assert apply_gain(room, Meter()(room)[:, 0]).min() > 0.1


def test_sample_frame_is_spatially_uniform():
    image = torch.linspace(0, 1, 1001)[:, None].expand(1, 3, -1, 5)
    assert sample_frame(image).mean() == pytest.approx(0.5, abs=1e-3)


@torch.no_grad()
def test_refinement_is_identity_at_unit_gain_and_invariant_to_patching(monkeypatch):
    refinement, (brightened, result), estimate = Refinement(), torch.rand(2, 2, 3, 20, 400), torch.rand(2, 2)
    fill_weights(refinement, 1.0)
    reading = torch.tensor([[0, 0.4, 0.5, 0.3], [3, 0.4, 0.5, 0.3]])
    expected = refinement(brightened, result, reading, estimate)
    assert torch.equal(expected[0], brightened[0])
    assert (expected[1] - brightened[1]).abs().mean() > 0.05
    monkeypatch.setattr(patches, "PATCH_ELEMENTS", 1)
    torch.testing.assert_close(refinement(brightened, result, reading, estimate), expected)


@pytest.mark.parametrize("name", [name for name in NETWORKS if not name.endswith("Plus")])
@torch.no_grad()
def test_every_backbone_supports_meter(name):
    image = make_dark_batch(2, 19, 27)
    network = build_metered_network(name)
    assert network.compute_conditioning(image)["reading"][:, 1:].mean() == pytest.approx(0.45, abs=0.04)
    assert torch.equal(network(image), network(image, **network.compute_conditioning(image)))
    assert torch.equal(network(image, reading=torch.zeros(2, 4)), image)


@torch.no_grad()
def test_metered_fourllie_bounds_its_amplitude_gain():
    network, image = build_metered_network("FourLLIE"), make_dark_batch(1, 16, 16)
    network.AmpNet[0].convout[1].bias.fill_(-10)  # a gain of about 20,000
    assert network(image).abs().max() < 1


def test_image_loss_trains_meter_without_exposure_loss():
    network = build_metered_network()
    network(make_dark_batch(2, 16, 16)).mean().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert network.defence.meter.judge[-1].bias.grad[1] > 0.01  # a higher target mean brightens the output


@torch.no_grad()
def test_meter_and_cell_predictor_are_inferred_from_state_dict(tmp_path):
    network, image = build_metered_network(), make_dark_batch(1, 9, 12)
    fill_weights(network.defence, 0.3)
    torch.save(network.state_dict(), tmp_path / "bare.pth")
    assert torch.equal(load_network(tmp_path / "bare.pth")(image), network(image))


@torch.no_grad()
def test_metered_network_survives_copying_and_leaves_its_class_unmetered():
    network, image = build_metered_network(), make_dark_batch(1, 8, 8)
    for duplicate in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert isinstance(duplicate, RetinexFormerPlus)
        assert torch.equal(duplicate(image), network(image))
    assert not RetinexFormerPlus(n_feat=4).meters_exposure


def test_invalid_plus_options_raise_user_error():
    with pytest.raises(UserError, match="cells"):
        RetinexFormerPlus(predictor="cell")
    with pytest.raises(UserError, match="remove meter"):
        Defended(nn.Sequential(nn.Conv2d(3, 12, 1), nn.PixelShuffle(2)), sites="0", meter=True)
