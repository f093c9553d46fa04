import numpy as np
import pytest
from PIL import Image
from torch import nn

import adllie
from adllie_model.image_io.color import to_visible_srgb
from adllie_model.image_io.photo import Photo
from tests.photos.conftest import make_dark_image, run_cli


class MeanNormalizer(nn.Module):
    def forward(self, image):
        return 0.4 * image / image.mean()


def make_cutout(hidden_value, channels=4, dtype=np.uint8):
    pixels = make_dark_image(40, 60, channels, dtype)
    rows, columns = np.mgrid[:40, :60]
    is_hidden = np.hypot(rows - 20, columns - 25) > 14
    white = 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    pixels[is_hidden] = hidden_value * white
    pixels[..., -1] = np.where(is_hidden, 0, white)
    return pixels, is_hidden


@pytest.mark.parametrize(("channels", "dtype"), [(4, np.uint8), (2, np.uint16), (4, np.float32)])
def test_hidden_pixels_affect_no_visible_pixel_and_are_kept(channels, dtype):
    (black, is_hidden), (white, _) = (make_cutout(value, channels, dtype) for value in (0, 1))
    black_result, white_result = (adllie.enhance(pixels, MeanNormalizer()) for pixels in (black, white))
    np.testing.assert_array_equal(black_result[~is_hidden], white_result[~is_hidden])
    np.testing.assert_array_equal(white_result[is_hidden], white[is_hidden])
    assert white_result[~is_hidden][:, :-1].mean() / white.max() == pytest.approx(0.4, abs=0.01)


def test_attack_ignores_hidden_pixels(tmp_path):
    results = []
    for value in (0, 1):
        pixels, is_hidden = make_cutout(value)
        Image.fromarray(pixels).save(path := tmp_path / f"{value}.png")
        run_cli("attack", path, "-o", tmp_path / "out", "--shot", 1e-3, "--read", 0, "--seed", 0)
        results.append(np.asarray(Image.open(tmp_path / "out" / path.name))[~is_hidden])
    np.testing.assert_array_equal(*results)


def test_fill_preserves_the_noise_level():
    pixels, is_hidden = make_cutout(0)
    pixels[..., :3] = np.random.default_rng(0).normal(50, 5, (40, 60, 3))
    assert to_visible_srgb(Photo(pixels))[is_hidden].std() == pytest.approx(5, rel=0.15)
