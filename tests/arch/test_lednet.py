import pytest
import torch
import torch.nn.functional as F

from adllie_arch import load_network
from adllie_arch.errors import UserError
from adllie_arch.networks.lednet import DynamicFilter, GridPool, LEDNet, _resize_grid
from adllie_model.training.weights import InitialWeightsConfig, load_initial_weights
from tests.arch.fill import fill_weights, make_dark_batch

SMALL_CHANNELS = [3, 4, 8, 12]


@pytest.mark.parametrize("cell_count", [1, 2, 3, 6])
@pytest.mark.parametrize("size", [(1, 1), (2, 5), (12, 31)])
def test_pyramid_matrix_products_equal_pooling_and_resizing(cell_count, size):
    features = torch.rand(2, 3, *size, dtype=torch.float64)
    grid = GridPool(cell_count)(features)
    torch.testing.assert_close(grid, F.adaptive_avg_pool2d(features, cell_count))
    torch.testing.assert_close(
        _resize_grid(grid, *size), F.interpolate(grid, size, mode="bilinear", align_corners=True)
    )


def test_connection_adds_encoder_features_after_activation():
    plain, connected = DynamicFilter(2, connection=False), DynamicFilter(2, connection=True)
    connected.load_state_dict(plain.state_dict())
    features, encoded = torch.randn(2, 1, 2, 4, 3)
    assert torch.equal(connected(features, encoded), plain(features, encoded) + encoded)


def test_signed_value_range_rescales_input_and_outputs():
    unit, signed = LEDNet(SMALL_CHANNELS), LEDNet(SMALL_CHANNELS, value_range="signed")
    fill_weights(unit, 1.0)
    signed.load_state_dict(unit.state_dict())
    image = make_dark_batch(1, 16, 24)
    raw = unit.outputs(2 * image - 1)
    torch.testing.assert_close(signed.outputs(image), {name: (raw[name] + 1) / 2 for name in ("image", "side")})


def test_training_mode_adds_side_output_and_preserves_image():
    network, image = LEDNet(SMALL_CHANNELS), make_dark_batch(1, 16, 24)
    training, evaluating = network.train().outputs(image), network.eval().outputs(image)
    assert training["side"].shape == (1, 3, 2, 3)
    assert list(evaluating) == ["image"]
    assert torch.equal(training["image"], evaluating["image"])


@pytest.mark.parametrize("options", [{"channels": [4, 6, 8, 8]}, {"channels": [4, 8]}, {"value_range": "sined"}])
def test_invalid_option_error_names_the_option(options):
    with pytest.raises(UserError, match=next(iter(options))):
        LEDNet(**options)


def build_brightening_network(value_range):
    """Return an LEDNet whose weights multiply a dark image by 5, up to blur, under `value_range`."""
    network = LEDNet([3, 4, 4, 4], value_range=value_range).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.PReLU):
            module.weight.fill_(1)
        elif name.endswith((".bot.1", ".body2.0", ".fuse.0")) or name in ("E_block1.0", "D_block0.1"):
            torch.nn.init.dirac_(module.weight)
        elif name.endswith(".predict_a.4"):
            module.bias.fill_(-20)  # the curve is the identity
        elif name.startswith("conv_fac") and name.endswith(".6"):
            module.bias[12::25] = 1  # the centre tap
    if value_range == "signed":
        network.E_block1[0].weight.mul_(0.5)
        network.E_block1[0].bias.fill_(0.5)
        network.D_block0[1].bias.fill_(-1)
    network.D_block0[1].weight.mul_(10 if value_range == "signed" else 5)
    return network


@pytest.mark.filterwarnings("ignore:.*assuming connection=False$")
@pytest.mark.parametrize("value_range", ["unit", "signed"])
def test_value_range_is_inferred_from_the_weights(tmp_path, value_range):
    network, image = build_brightening_network(value_range), make_dark_batch(1, 16, 16)
    torch.save({"params": network.state_dict()}, tmp_path / "net.pth")
    assert torch.equal(load_network(tmp_path / "net.pth")(image), network(image))


def test_initial_weights_require_their_inferred_value_range(tmp_path):
    torch.save(build_brightening_network("signed").state_dict(), tmp_path / "net.pth")
    with pytest.raises(UserError, match="trained with value_range signed"):
        load_initial_weights(LEDNet([3, 4, 4, 4]), InitialWeightsConfig((str(tmp_path / "net.pth"),)))
