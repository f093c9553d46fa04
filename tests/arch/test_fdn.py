import pytest
import torch

from adllie_arch.errors import UserError
from adllie_arch.networks.fdn import FDN, FDNPlus
from tests.arch.fill import fill_weights, make_dark_batch

SMALL_OPTIONS = {"dim": 4, "num_blocks": [1, 1, 1], "num_refinement_blocks": 1}
GUIDES = {"guide1", "guide2", "guide3"}
TRAIN_PARTS = {  # the top-level modules that are trained, and the side outputs
    "mar": ({"net_a"}, GUIDES),
    "fdformer": ({"net_p", "norm1", "norm2", "norm3"}, set()),
    "lpnet": ({"lpnet"}, {"brightness"}),
    "all": ({"net_a", "net_p", "norm1", "norm2", "norm3", "lpnet"}, GUIDES | {"brightness"}),
}


def build_small_network(**options):
    network = FDN(**SMALL_OPTIONS, **options)
    fill_weights(network, 0.3)
    return network


def make_gray_image(level):
    return torch.full((1, 3, 32, 32), level)


@pytest.mark.parametrize(("part", "variant"), [*((part, "lolv1") for part in TRAIN_PARTS), ("all", "lolblur")])
def test_step_updates_only_train_part_with_complete_gradients(part, variant):
    network = build_small_network(train_part=part, variant=variant).train()
    before = {key: value.clone() for key, value in network.state_dict().items()}
    image, reference = make_dark_batch(2, 30, 32), 3 * make_dark_batch(2, 30, 32)
    outputs = network.outputs(image, **network.hints(image, reference))
    outputs["image"].mean().backward()
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    assert all(parameter.grad is not None for parameter in trainable)
    torch.optim.SGD(trainable, lr=1e-3, weight_decay=1).step()

    trained_modules, side_outputs = TRAIN_PARTS[part]
    assert {
        key.split(".")[0] for key, value in network.state_dict().items() if (value != before[key]).any()
    } == trained_modules
    assert set(outputs) == {"image", *side_outputs}
    shapes = {name: target.shape for name, target in network.targets(image, reference).items()}
    assert {name: output.shape for name, output in outputs.items()} == shapes


@torch.no_grad()
@pytest.mark.parametrize("part", TRAIN_PARTS)
def test_reference_ratio_is_used_only_in_training_without_lpnet(part):
    network, image = build_small_network(train_part=part), make_dark_batch(1, 32, 32)
    hints = network.hints(image, 4 * image)
    torch.testing.assert_close(hints, {"ratio": torch.tensor([[0.25]])} if part in ("mar", "fdformer") else {})
    assert network.eval().hints(image, 4 * image) == {}
    assert torch.equal(network(image, ratio=torch.tensor([[9.0]])), network(image))


@torch.no_grad()
@pytest.mark.parametrize("variant", ["lolv1", "lolblur"])
def test_lpnet_target_yields_reference_ratio(variant):
    end_to_end, mar_only = (build_small_network(variant=variant, train_part=part) for part in ("all", "mar"))
    image = make_dark_batch(1, 32, 32)
    target = end_to_end.targets(image, 4 * image)["brightness"]
    end_to_end.lpnet.register_forward_hook(lambda *_: target)
    guide = end_to_end.outputs(image)["guide1"]
    assert torch.equal(mar_only(image, **mar_only.hints(image, 4 * image)), guide)
    assert not torch.equal(mar_only(image), guide)


@pytest.mark.parametrize("part", ["mar", "all"])
def test_black_and_overexposed_pairs_give_finite_results_and_gradients(part):
    network = FDN(**SMALL_OPTIONS, train_part=part)
    for image in map(make_gray_image, (0.0, 1.0, 1.05)):
        output = network(image, **network.hints(image, make_gray_image(0.0)))
        output.mean().backward()
        assert output.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("variant", "total_count", "frozen_count"), [("lolv1", 5_323_616, 4_614), ("lolblur", 8_444_300, 17_522)]
)
def test_variant_has_published_parameter_count_and_is_inferred(variant, total_count, frozen_count):
    with torch.device("meta"):
        network = FDN(variant=variant)
    assert sum(parameter.numel() for parameter in network.parameters()) == total_count
    assert sum(parameter.numel() for parameter in network.parameters() if not parameter.requires_grad) == frozen_count
    assert FDN.options_from(network.state_dict())["variant"] == variant


@pytest.mark.parametrize(
    "options",
    [{"train_part": "mar"}, {"train_part": "lpnet"}, {"train_part": "MAR"}, {"variant": "sid"}, {"num_blocks": [1]}],
)
def test_plus_invalid_option_error_names_the_option(options):
    with pytest.raises(UserError, match=next(iter(options))):
        FDNPlus(**{**SMALL_OPTIONS, **options})
