import pytest
import torch

from adllie_arch.errors import UserError
from adllie_arch.networks.restormer import BiasFreeNorm, Restormer
from tests.arch.fill import fill_weights

SMALL_OPTIONS = {"dim": 6, "num_blocks": [1, 2, 1, 1], "num_refinement_blocks": 1, "heads": [1, 3, 2, 4]}


def test_bias_free_norm_divides_by_standard_deviation_without_centring():
    pixel = torch.tensor([2.0, 6.0]).view(1, 2, 1, 1)
    assert BiasFreeNorm(2)(pixel).flatten().tolist() == pytest.approx([1, 3], abs=1e-5)


@torch.no_grad()
@pytest.mark.parametrize(
    "options",
    [
        {"inp_channels": 1, "out_channels": 1, "LayerNorm_type": "BiasFree", "ffn_expansion_factor": 2},
        {"inp_channels": 6, "out_channels": 3, "dual_pixel_task": True, "bias": True, "ffn_expansion_factor": 1.49},
    ],
)
def test_options_are_inferred_from_state_dict(options):
    network = Restormer(**SMALL_OPTIONS, **options)
    fill_weights(network, 0.8)
    rebuilt = Restormer(**Restormer.options_from(network.state_dict()))
    rebuilt.load_state_dict(network.state_dict())
    image = torch.rand(1, options["inp_channels"], 9, 16)
    assert network(image).shape == (1, options["out_channels"], 9, 16)
    assert torch.equal(rebuilt(image), network(image))


@pytest.mark.parametrize("options", [{"dim": 7}, {"heads": [4, 1, 1, 1]}, {"num_blocks": [1]}, {"inp_channels": 6}])
def test_invalid_option_error_names_the_option(options):
    with pytest.raises(UserError, match=next(iter(options))):
        Restormer(**{**SMALL_OPTIONS, **options})
