"""Dark images under bf16 autocast. Each threshold fails without the network's float32 layers."""

import pytest
import torch

from adllie_arch import CWNetPlus, DMFourLLIEPlus, RestormerPlus, load_network
from tests.arch.fill import make_dark_batch

CASES = {
    "FourLLIE": (lambda: load_network("fourllie-plus-lolv1"), 59),
    "CWNet": (lambda: CWNetPlus(4, [1] * 5, [1] * 5), 45),
    "DMFourLLIE": (lambda: DMFourLLIEPlus(4, 4, 8), 60),
    "Restormer": (lambda: RestormerPlus(dim=8, num_blocks=[2, 1, 1, 1], num_refinement_blocks=1), 50),
}


@torch.no_grad()
@pytest.mark.parametrize(("create_network", "min_psnr"), CASES.values(), ids=CASES)
def test_bf16_result_matches_float32(create_network, min_psnr):
    torch.manual_seed(0)
    network, image = create_network().train(), make_dark_batch(2, 32, 32) / 4
    with torch.autocast("cpu", torch.bfloat16):
        actual = network(image)
    assert -10 * (actual - network(image)).square().mean().log10() > min_psnr
