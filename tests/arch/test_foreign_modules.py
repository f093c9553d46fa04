"""Modules that are not a `Backbone`: their outputs and sizes, their bare weights, and spandrel's."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import adllie
from adllie_arch import Defended, FourLLIE, FourLLIEPlus, build_network, load_network, register_network
from adllie_arch.defence.defend import as_backbone
from adllie_arch.errors import UserError
from adllie_arch.loading import get_network_config
from tests.arch.fill import fill_weights, make_dark_batch

pytestmark = pytest.mark.usefixtures("isolated_imports")


class PackingNet(nn.Module):
    """Requires sides that are multiples of 4. Its result is twice its input."""

    def __init__(self, pack=lambda result, half: result, width=4):
        super().__init__()
        self.pack, self.stem, self.norm = pack, nn.Conv2d(3, width, 1), nn.BatchNorm2d(width)

    def forward(self, image):
        features = F.interpolate(F.avg_pool2d(self.norm(self.stem(image)), 4), scale_factor=4)
        return self.pack(2 * image + 0 * features[:, :1], F.avg_pool2d(image, 2))


@pytest.mark.parametrize(
    ("pack", "side_names"),
    [
        (lambda result, half: [half, result], ["output_0"]),
        (lambda result, half: (result, half.mean(), None), []),
        (lambda result, half: {"estimate": 0 * result, "enhanced": result}, ["output_estimate"]),
        (lambda result, half: {"pyramid": [half, half], "final": result}, ["output_pyramid_0", "output_pyramid_1"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_result_is_selected_and_side_outputs_have_targets(pack, side_names):
    image, module = make_dark_batch(1, 13, 18), PackingNet(pack)
    torch.testing.assert_close(adllie.enhance(image, module), 2 * image)
    for network in (as_backbone(module), Defended(module, sites="stem")):
        outputs, targets = network.outputs(image), network.targets(image, image)
        assert network.size_multiple == 4 and list(targets) == ["image", *side_names]
        torch.testing.assert_close(outputs["image"], 2 * image)
        assert all(outputs[name].shape == target.shape for name, target in targets.items())


def test_outputs_that_exist_only_in_training_are_found_without_changing_the_module():
    module = PackingNet()
    module.pack = lambda result, half: (result, half) if module.training else result
    expected_state = copy.deepcopy(module.state_dict())
    network, image = as_backbone(module), make_dark_batch(1, 8, 8)
    torch.testing.assert_close(module.state_dict(), expected_state, atol=0, rtol=0)
    assert module.training and module.norm.training
    torch.testing.assert_close(network.targets(image, image)["output_1"], network.outputs(image)["output_1"])
    torch.testing.assert_close(network.eval()(image), 2 * image)


def test_ambiguous_result_warns_unless_it_is_selected():
    module, image = PackingNet(lambda result, half: (0 * result, result)), make_dark_batch(1, 8, 8)
    with pytest.warns(UserWarning, match="main_output"):
        assert not as_backbone(module)(image).any()
    torch.testing.assert_close(Defended(copy.deepcopy(module), sites="stem", output=1)(image), 2 * image)
    module.main_output = -1
    torch.testing.assert_close(as_backbone(module)(image), 2 * image)
    module.main_output = 2
    with pytest.raises(UserError, match="no output 2: choose from 0, 1"):
        as_backbone(module)


def test_output_without_an_image_is_rejected():
    with pytest.raises(UserError, match=r"returns a dict with no \(B, 3, H, W\) tensor"):
        as_backbone(PackingNet(lambda result, half: {"loss": result.mean()}))


def test_bare_state_dict_loads_into_a_registered_network(tmp_path):
    torch.save(PackingNet(width=6).state_dict(), path := tmp_path / "bare.pth")
    register_network(PackingNet)
    assert get_network_config(load_network(path, width=6)) == {"type": "PackingNet", "width": 6}
    register_network(PackingNet, "Other")
    with pytest.raises(UserError, match=r"fits PackingNet, Other.*type="):
        load_network(path, width=6)
    plus = load_network(path, type="Other", width=6, plus=True, sites="stem")
    assert get_network_config(plus) == {"type": "Defended", "network": {"type": "Other", "width": 6}, "sites": "stem"}


def test_plus_form_of_plain_weights_has_the_same_result(tmp_path):
    plain, image = FourLLIE(4).eval(), make_dark_batch(1, 16, 16)
    fill_weights(plain, 1.0)
    torch.save(plain.state_dict(), tmp_path / "plain.pth")
    plus = load_network(tmp_path / "plain.pth", plus=True, without="gate")
    assert type(plus) is FourLLIEPlus and plus.defence.without == {"gate"}
    torch.testing.assert_close(plus(image), plain(image))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("NAFNet", {"width": 4, "enc_blk_nums": [1], "dec_blk_nums": [1]}),
        ("DRUNet", {"in_nc": 4, "out_nc": 3, "nc": [4, 4, 4, 4], "nb": 2}),  # its call adds a noise map
        pytest.param("HVICIDNet", {"channels": [8, 8, 16, 32]}, marks=pytest.mark.slow),
        pytest.param("SCUNet", {"config": [1] * 7}, marks=pytest.mark.slow),
    ],
)
def test_spandrel_network_matches_its_descriptor_and_trains(tmp_path, architecture, options):
    import spandrel

    state = build_network({"type": "Spandrel", "architecture": architecture, **options}).state_dict()
    torch.save(state, tmp_path / "bare.pth")
    network, image = load_network(tmp_path / "bare.pth"), make_dark_batch(1, 64, 64)
    expected = spandrel.ModelLoader().load_from_state_dict(state)(image)
    torch.testing.assert_close(network(image).clamp(0, 1), expected)
    rebuilt = build_network(json.loads(json.dumps(get_network_config(network))))
    rebuilt.load_state_dict(state)
    rebuilt(make_dark_batch(1, 9, 21)).mean().backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in rebuilt.parameters())


@pytest.mark.parametrize(("options", "message"), [({"architecture": "nafnet"}, "NAFNet"), ({"widht": 4}, "width")])
def test_misspelled_spandrel_option_gets_a_suggestion(options, message):
    with pytest.raises(UserError, match=f"did you mean '{message}'"):
        build_network({"type": "Spandrel", "architecture": "NAFNet", **options})
