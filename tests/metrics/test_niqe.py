import pytest
import skimage.data
import torch
from basicsr.metrics import calculate_niqe

from adllie_model.metrics.metric import NotComputableError
from adllie_model.metrics.niqe import NIQE
from adllie_model.plugin.metrics import to_bgr


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # BasicSR warns for each flat block
@pytest.mark.parametrize("options", [{"convert_to": "gray", "crop_border": 0}, {"convert_to": "y", "crop_border": 4}])
@pytest.mark.parametrize("variant", ["original", "dark", "black_block"])
def test_niqe_matches_basicsr(variant, options):
    image = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)
    if variant == "dark":
        image //= 12
    elif variant == "black_block":
        image[:, :110, :110] = 0
    assert float(NIQE(**options)(image, None)) == pytest.approx(calculate_niqe(to_bgr(image), **options), abs=5e-3)


def test_niqe_requires_two_textured_blocks(photo):
    assert NIQE()(photo[:, :96, :192], None).isfinite()
    with pytest.raises(NotComputableError, match="two blocks of 96x96"):
        NIQE(crop_border=1)(photo[:, :97, :194], None)
    with pytest.raises(NotComputableError, match="too little texture"):
        NIQE()(torch.full_like(photo, 90), None)
