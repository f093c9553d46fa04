import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import adllie
from adllie_arch.errors import UserError
from tests.photos.conftest import build_gain_network, make_dark_image

TRIPLING_NETWORK = build_gain_network(3)


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.integers(1, 4),
    st.sampled_from([np.uint8, np.uint16, np.float16, np.float32, np.float64]),
    st.sampled_from([0, 0.5, 1]),
)
def test_array_keeps_shape_dtype_and_alpha(height, width, channels, dtype, strength):
    array = make_dark_image(height, width, channels, dtype)[::-1]
    array.flags.writeable = False
    gains = ([1 + int(2 * strength)] * (3 if channels > 2 else 1) + [1])[:channels]
    result = adllie.enhance(array, TRIPLING_NETWORK, strength=strength)
    np.testing.assert_allclose(result, array * np.array(gains, dtype), atol=1e-3, strict=True)


@pytest.mark.parametrize("shape", [(5, 7), (1, 5, 7), (3, 5, 7), (2, 3, 5, 7)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_tensor_keeps_shape_and_dtype(shape, dtype):
    tensor = (torch.rand(shape) * (80 if dtype == torch.uint8 else 0.3)).to(dtype)
    torch.testing.assert_close(
        adllie.enhance(tensor.requires_grad_(dtype.is_floating_point), TRIPLING_NETWORK), 3 * tensor
    )


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK"])
def test_pil_image_keeps_mode_and_info(mode):
    image = Image.fromarray(make_dark_image()).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.info["exif"] = exif.tobytes()
    result = adllie.enhance(image, TRIPLING_NETWORK)
    assert (result.mode, result.info) == (mode, image.info)
    np.testing.assert_allclose(result.convert("RGB"), 3 * np.asarray(image.convert("RGB"), int), atol=1)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((4, 4, 3), int), "no defined white level"),
        (np.full((4, 4, 3), 40.0), r"\[0, 1\]"),
        (np.full((4, 4, 3), np.nan), "nan"),
        (np.zeros((3, 8, 8), np.uint8), r"\(H, W, C\)"),
        (torch.zeros(8, 8, 3), r"\(C, H, W\)"),
        (np.zeros((0, 4, 3), np.uint8), "4 x 0"),
        ("absent.jpg", "No such file"),
        (None, "pass a path"),
    ],
)
def test_invalid_input_raises_user_error(image, message):
    with pytest.raises(UserError, match=message):
        adllie.enhance(image, TRIPLING_NETWORK)


def test_non_finite_result_raises_user_error():
    with pytest.raises(UserError, match="not finite"):
        adllie.enhance(make_dark_image(), build_gain_network(torch.nan))


def test_weights_reload_when_file_changes(tmp_path):
    for gain in (2, 3):
        torch.save(build_gain_network(gain).state_dict(), tmp_path / "w.pth")
        np.testing.assert_array_equal(adllie.enhance(make_dark_image(), tmp_path / "w.pth"), gain * make_dark_image())


class TwoLevelUNet(nn.Module):
    """Requires sides that are multiples of 4."""

    def forward(self, image):
        return 2 * image + 0 * F.interpolate(F.avg_pool2d(image, 4), scale_factor=4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_module_keeps_its_modes_and_dtype(dtype):
    network = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Dropout(), nn.BatchNorm2d(3).eval(), nn.Sigmoid())
    image = torch.from_numpy(make_dark_image(dtype=np.float32)).permute(2, 0, 1)[None]
    result = adllie.enhance(image, network.to(dtype))
    assert [module.training for module in network.modules()] == [True, True, True, True, False, True]
    assert network[0].weight.dtype == dtype
    assert network[0].weight.requires_grad
    assert network[1].num_batches_tracked == 0
    torch.testing.assert_close(result, network.float().eval()(image))


def test_backbone_keeps_its_mode_after_an_error():
    network = build_gain_network(torch.nan).train()
    with pytest.raises(UserError, match="not finite"):
        adllie.enhance(make_dark_image(), network)
    assert all(module.training for module in network.modules())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap", [nn.Sequential, nn.DataParallel, lambda net: torch.jit.trace(net, torch.ones(1, 3, 8, 8))]
)
def test_module_is_padded_to_its_size_multiple(wrap):
    np.testing.assert_array_equal(adllie.enhance(make_dark_image(), wrap(TwoLevelUNet())), 2 * make_dark_image())


@pytest.mark.parametrize("network", [nn.Conv2d(1, 3, 1), nn.Conv2d(3, 1, 1), nn.Upsample(scale_factor=2)])
def test_module_that_is_not_rgb_to_rgb_is_rejected(network):
    with pytest.raises(UserError, match="same shape"):
        adllie.enhance(make_dark_image(), network)
    assert network.training


@pytest.mark.parametrize("interface", ["path", "pillow", "command", "command_at_strength_0"])
def test_strip_metadata_keeps_only_the_orientation(tmp_path, enhanced, interface):
    exif, source, output = Image.Exif(), tmp_path / "a.jpg", tmp_path / "b.jpg"
    exif[0x0112], exif[0x013B] = 6, "private"
    exif.get_ifd(0x8825)[0x0012] = "private"
    Image.fromarray(make_dark_image()).save(source, exif=exif, xmp=b"<private/>", comment="private")
    if interface == "path":
        adllie.enhance(source, TRIPLING_NETWORK, strip_metadata=True).save(output)
    elif interface == "pillow":
        result = adllie.enhance(Image.open(source), TRIPLING_NETWORK, strip_metadata=True)
        result.save(output, **result.info)
    else:
        output = enhanced(source, "--strip-metadata", "--strength", int(interface == "command"))
    assert b"private" not in output.read_bytes()
    assert (dict(Image.open(output).getexif()), Image.open(output).size) == ({0x0112: 6}, (26, 18))


def test_module_with_a_minimum_size_and_a_cached_tensor_takes_a_tiny_image():
    class Pooling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 3, 1)
            self.cached = self.conv.weight * 2  # not a leaf, so `copy.deepcopy` rejects it

        def forward(self, image):
            return 2 * image + 0 * torch.nn.functional.max_pool2d(image, 8).mean()

    image = torch.full((3, 5, 1), 0.2)
    torch.testing.assert_close(adllie.enhance(image, Pooling().double()), 2 * image, rtol=0, atol=1e-4)
