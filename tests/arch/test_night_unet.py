import pytest
import torch
import torch.nn.functional as F

from adllie_arch import NightUNet, NightUNetPlus, load_network
from adllie_arch.cpu import patches
from adllie_arch.errors import UserError
from adllie_arch.weights import get_packaged_path, resolve_weights_path
from adllie_model.pds import PDS, apply_attack, compress_jpeg
from tests.arch.fill import fill_weights, make_dark_batch

SMALL_OPTIONS = {"widths": (4, 6, 8), "blocks": (1, 2, 1)}


def build_filled_network(network_class=NightUNetPlus, **options):
    network = network_class(**SMALL_OPTIONS | options).eval()
    fill_weights(network, 0.5)
    return network


def make_scene(level):
    coarse = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return level * (0.7 + 0.6 * F.interpolate(coarse, (96, 96), mode="bicubic"))


@torch.no_grad()
@pytest.mark.parametrize("size", [(1, 1), (2, 19), (33, 7)])
def test_plus_starts_equal_to_plain_at_any_size(size):
    plain, plus = build_filled_network(NightUNet), NightUNetPlus(**SMALL_OPTIONS).eval()
    plus.load_state_dict(plain.state_dict(), strict=False)
    image = make_dark_batch(2, *size)
    assert plain(image).shape == image.shape
    assert torch.equal(plus(image), plain(image))


@pytest.mark.parametrize("options", [{}, {"widths": (4, 128), "blocks": (1, 1)}])
def test_cpu_inference_matches_full_computation(options, monkeypatch):
    if not options:
        monkeypatch.setattr(patches, "PATCH_ELEMENTS", 1)
        monkeypatch.setattr(patches, "_SIDE_PER_HALO", 5)
        monkeypatch.setattr(patches, "_MIN_PATCH_SIDE", 10)
    network, image = build_filled_network(**options).requires_grad_(False), make_dark_batch(1, 200, 210)
    expected = network(image)
    with torch.no_grad():
        torch.testing.assert_close(network(image), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("network_class", [NightUNet, NightUNetPlus])
def test_network_is_rebuilt_from_state_dict(network_class, tmp_path):
    network, image = build_filled_network(network_class), make_dark_batch(1, 16, 24)
    torch.save(network.state_dict(), tmp_path / "net.pth")
    rebuilt = load_network(tmp_path / "net.pth")
    assert type(rebuilt) is network_class
    assert torch.equal(rebuilt(image), network(image))


@torch.no_grad()
def test_correction_does_not_clip_highlights():
    network, image = NightUNet(**SMALL_OPTIONS).eval(), torch.full((1, 3, 8, 8), 253 / 255)
    network.tail.bias.fill_(1)
    assert torch.equal(network(image), image)


@pytest.mark.parametrize("options", [{"widths": (8, 8)}, {"widths": (8,), "blocks": (1,)}, {"blocks": (1, 0, 1, 1)}])
def test_invalid_sizes_are_rejected(options):
    with pytest.raises(UserError, match="widths and blocks"):
        NightUNet(**options)


@torch.no_grad()
@pytest.mark.parametrize("level", [0.08, 0.4])
def test_packaged_model_denoises_jpeg_and_keeps_exposure(level):
    network, clean = load_network(get_packaged_path()), make_scene(level)
    noisy = compress_jpeg(apply_attack(clean, PDS().attack(clean, 3e-4, 1e-4, seed=0), noise_only=True), 90)
    restored = network(noisy)
    assert network.needs_tone_mapping
    assert (restored - clean).std() < 0.75 * (noisy - clean).std()
    assert restored.mean().item() == pytest.approx(clean.mean().item(), rel=0.03)


def test_model_name_resolves_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_network(resolve_weights_path("lol")).meters_exposure
    assert resolve_weights_path("other").as_posix() == "other"
    (tmp_path / "lol").touch()
    assert resolve_weights_path("lol").as_posix() == "lol"
