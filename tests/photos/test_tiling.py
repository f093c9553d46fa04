import itertools
import re

import numpy as np
import pytest
import skimage.data
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import adllie
import adllie_arch
from adllie.photos.network_loading import open_network
from adllie_arch import RetinexFormerPlus
from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError
from adllie_arch.frame import whole_frame
from adllie_model.image_io.color import get_intermediate_dtype
from adllie_model.inference import memory_budget, tiling
from adllie_model.inference.batch_runner import RunOptions
from adllie_model.inference.engine import Engine
from adllie_model.inference.memory_budget import MemoryEstimator
from tests.experiments.small_networks import SMALL_NETWORK_OPTIONS
from tests.photos.conftest import build_gain_network, make_dark_image


def compute_psnr(first, second):
    return -10 * np.log10(np.square(first / 65535 - second / 65535).mean())


def run_untiled(engine, image):
    """Return the result in the dtype of `Engine.run_tiled`."""
    ((_, result),) = engine.run_images([("image", image)], 1, RunOptions(get_output_dtype=get_intermediate_dtype))
    return result.pixels


def add_noise(image):
    return (image + np.random.default_rng(0).normal(0, 1.5, image.shape)).round().clip(0, 255).astype(np.uint8)


class FunctionNetwork(Backbone):
    def __init__(self, function):
        super().__init__()
        self.function, self.input_shapes = function, []

    def restore(self, image):
        self.input_shapes.append(tuple(image.shape[2:]))
        return {"image": self.function(image)}


def normalize_exposure(image):
    return 0.3 * image / image.mean()


def add_shifted_copy(image, rows, columns):
    padded = F.pad(image, (200,) * 4).roll((rows, columns), (2, 3))
    return image + padded[..., 200:-200, 200:-200]


def make_noise_image(height, width):
    return np.random.default_rng(0).integers(0, 64, (height, width, 3), np.uint8)


class EdgeMeter(Backbone):
    """Scales by a ratio of two sums. Tile borders change the first, and subsampling changes both."""

    def restore(self, image):
        edges = image - F.avg_pool2d(image, 3, 1, 1)
        sums = whole_frame(torch.stack([edges.abs().sum(), image.sum()]), additive=True)
        return {"image": image * 200 * sums[0] / sums[1]}


@pytest.fixture(scope="module")
def packaged_engine():
    return Engine(open_network(), "cpu")


@given(st.integers(1, 700), st.integers(1, 700), st.integers(128**2, 320**2), st.sampled_from([16, 64, 144]))
def test_tiles_cover_any_size_within_pixel_limit(height, width, pixels, overlap):
    image, pass_pixels, fractions = np.random.default_rng(0).random((height, width, 3), np.float32), [], []

    def run_identity(part):
        pass_pixels.append(part.size // 3)
        return torch.from_numpy(part.copy()).permute(2, 0, 1)[None]

    result = tiling.run_in_tiles(run_identity, image, pixels, tiling.TileLayout(64, overlap), fractions.append)
    np.testing.assert_allclose(result, image, atol=1e-5)
    assert max(pass_pixels) <= max(pixels, (2 * overlap) ** 2)
    assert sum(fractions) == pytest.approx(1)


def test_packaged_model_tiled_matches_untiled(packaged_engine):
    night = add_noise(skimage.data.rocket()[:, 100:580] * 0.3)
    assert (
        compute_psnr(packaged_engine.run_tiled(night, tiling.MIN_TILE_PIXELS), run_untiled(packaged_engine, night)) > 50
    )


def test_smooth_gradient_has_no_seam(packaged_engine):
    sky = add_noise(np.linspace(4, 40, 900)[None, :, None] * np.full((160, 1, 3), (0.6, 0.7, 1)))
    ratio = packaged_engine.run_tiled(sky, tiling.MIN_TILE_PIXELS).mean((0, 2)) / run_untiled(
        packaged_engine, sky
    ).mean((0, 2))
    assert np.abs(ratio - 1).max() < 0.004  # half of an 8-bit level, once tone mapping has raised it to mid-grey


def test_local_network_runs_each_tile_once():
    network, image = FunctionNetwork(lambda image: F.avg_pool2d(image, 3, 1, 1)), make_noise_image(640, 640)
    engine = Engine(network, "cpu")
    assert engine.tile_layout == (64, 32)
    network.input_shapes.clear()
    engine.run_tiled(image, 400**2)
    assert sum(height * width for height, width in network.input_shapes) < 1.15 * 640**2


@pytest.mark.parametrize(("rows", "columns"), [(0, 100), (-40, 0), (0, -200)])
def test_overlap_covers_wide_receptive_field(rows, columns):
    engine = Engine(FunctionNetwork(lambda image: add_shifted_copy(image, rows, columns)), "cpu")
    image = make_noise_image(*(900, 320) if rows else (200, 3600))
    np.testing.assert_allclose(engine.run_tiled(image, tiling.MIN_TILE_PIXELS), run_untiled(engine, image), atol=2)


GLOBAL_FUNCTIONS = {
    "mean": normalize_exposure,
    "weak mean": lambda image: image + 1e-4 * image.mean(),
    "column mean": lambda image: image + image.mean(2, keepdim=True),
    "mean above a threshold": lambda image: image + (image.mean() - 0.6).relu(),
    "forward scan": lambda image: image + 1e-5 * image.cumsum(3),
    "backward scan": lambda image: image + 1e-5 * image.flip(2).cumsum(2).flip(2),
    "position": lambda image: image * torch.linspace(1, 2, image.shape[3]),
}


@pytest.mark.parametrize("name", GLOBAL_FUNCTIONS)
def test_global_context_is_detected(name):
    with pytest.raises(tiling.GlobalContextError):
        Engine(FunctionNetwork(GLOBAL_FUNCTIONS[name]), "cpu").run_tiled(make_noise_image(8, 8), tiling.MIN_TILE_PIXELS)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("FourLLIE", "LEDNet", "RetinexFormer")))
        for name in SMALL_NETWORK_OPTIONS
        if name not in ("DarkIR", "NightUNet", "SNRAware", "ZeroDCE")
    ],
)
def test_only_channel_attention_backbones_are_tiled(name):
    torch.manual_seed(0)
    layout = Engine(getattr(adllie_arch, name)(**SMALL_NETWORK_OPTIONS[name]), "cpu").tile_layout
    assert (layout is not None) == (name in ("RetinexFormer", "Restormer"))


def test_global_network_is_refused_with_a_sufficient_memory_value():
    network, image = FunctionNetwork(normalize_exposure), make_dark_image(500, 900)
    with pytest.raises(UserError, match=r"global context.*--memory [\d.]+") as error:
        adllie.enhance(image, network, memory=0.001)
    memory = float(re.search(r"--memory ([\d.]+)", str(error.value))[1])
    np.testing.assert_allclose(
        adllie.enhance(image, network, memory=memory), 255 * normalize_exposure(image), atol=0.51
    )


def test_global_network_exceeds_default_budget_only_if_memory_is_free(monkeypatch):
    network, image = FunctionNetwork(normalize_exposure), make_dark_image(500, 900)
    monkeypatch.setattr(memory_budget, "_CPU_BUDGET", 1e6)
    monkeypatch.setattr(memory_budget, "get_free_bytes", lambda device: 1e9)
    np.testing.assert_allclose(adllie.enhance(image, network), 255 * normalize_exposure(image), atol=0.51)
    monkeypatch.setattr(memory_budget, "get_free_bytes", lambda device: 1e7)
    with pytest.raises(UserError, match=r"free memory allows 0\.009 GB: pass --memory 0\.1 "):
        adllie.enhance(image, network)


def test_subsampled_statistic_is_used_only_if_it_is_accurate():
    image = make_dark_image(500, 900)
    engine = Engine(FunctionNetwork(lambda image: 0.3 * image / whole_frame(image.mean())), "cpu")
    assert compute_psnr(engine.run_tiled(image, tiling.MIN_TILE_PIXELS), run_untiled(engine, image)) > 50
    image[1, 1] = 255  # every stride above 1 skips this pixel
    engine = Engine(FunctionNetwork(lambda image: image / whole_frame(image.max())), "cpu")
    with pytest.raises(tiling.GlobalContextError):
        engine.run_tiled(image, tiling.MIN_TILE_PIXELS)


def test_additive_statistics_equal_untiled_sums():
    engine, image = Engine(EdgeMeter(), "cpu"), make_dark_image(500, 900, dtype=np.float32)
    untiled = run_untiled(engine, image)
    assert 0.01 < untiled.mean() < 0.5
    np.testing.assert_allclose(engine.run_tiled(image, tiling.MIN_TILE_PIXELS), untiled, rtol=1e-3)


def test_tiles_share_exposure_and_noise_conditioning():
    network = RetinexFormerPlus(n_feat=4, num_blocks=[0, 0, 0], meter=True, predictor="cells")
    engine, image = Engine(network, "cpu"), add_noise(np.linspace(3, 60, 1029)[None, :, None] * np.ones((131, 1, 3)))
    assert compute_psnr(engine.run_tiled(image, tiling.MIN_TILE_PIXELS), run_untiled(engine, image)) > 70
    torch.testing.assert_close(
        engine._compute_conditioning(image), network.compute_conditioning(engine._upload_array(image))
    )


def test_only_image_over_memory_budget_is_tiled():
    network, image, shapes = build_gain_network(3), make_dark_image(400, 640), []
    network.register_forward_pre_hook(lambda module, inputs: shapes.append(inputs[0].shape[2:]))
    for memory, untiled in ((0.5, True), (0.01, False)):
        shapes.clear()
        np.testing.assert_array_equal(adllie.enhance(image, network, memory=memory), 3 * image)
        assert (image.shape[:2] in shapes) == untiled


def test_memory_estimate_follows_peak_live_tensors():
    def compute_used_bytes(copy_count):
        def network(image):
            for _ in range(3):
                sum([image + number for number in range(copy_count)])

        return MemoryEstimator(network, torch.device("cpu"), 1e8).count_fitting_pixels(10**9) * copy_count * 12

    assert 0.6e8 < compute_used_bytes(30) < 1e8
    assert 0.6e8 < compute_used_bytes(120) < 1e8


def test_required_memory_grows_quadratically_for_spatial_attention():
    def compute_pair_products(image):
        return image.flatten(2).mT @ image.flatten(2)

    estimator = MemoryEstimator(compute_pair_products, torch.device("meta"), 1e9)
    assert estimator.estimate_required_bytes(10**6) == pytest.approx(1.5 * 4 * 10**12, rel=0.01)


def test_gpu_tensors_stay_under_32_bit_index_limit():
    channel_count = 3000
    engine = Engine(FunctionNetwork(lambda image: image.repeat(1, channel_count // 3, 1, 1)), "cpu", 1e4, 2**21)
    engine.memory_estimator.device = torch.device("meta")  # like a GPU, but allocates nothing
    image = np.broadcast_to(np.uint8(0), (1000, 1000, 3))
    assert 2**30 < channel_count * engine._choose_tile_pixels(image) < 2**31
    assert 2**30 < channel_count * engine.create_runner(100, RunOptions()).batch_pixels < 2**31
    with pytest.raises(UserError, match=r"2\^31 elements.*0\.6 megapixels"):
        engine.run_image(image)
    with pytest.raises(UserError, match=r"2\^31 elements"):
        engine.memory_estimator.check_untiled_pass(10**6, may_exceed_budget=False)


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(320**2, 2000**2), st.sampled_from([16, 64, 144]))
def test_grid_covers_the_image_within_the_tile_budget(height, width, tile_pixels, overlap):
    grid = tiling._choose_grid(height, width, tile_pixels, tiling.TileLayout(64, overlap))
    for spans, length in zip(grid, (height, width), strict=True):
        assert (spans[0].start, spans[-1].stop) == (0, length)
        assert all(span.start % 64 == 0 for span in spans)
        assert all(first.stop - second.start == overlap for first, second in itertools.pairwise(spans))
    assert grid[0][0].stop * grid[1][0].stop <= tile_pixels


def test_grid_uses_oblong_tiles_if_they_repeat_fewer_pixels():
    rows, columns = tiling._choose_grid(4000, 6000, 3_400_000, tiling.TileLayout(64, 192))
    assert (len(rows), len(columns)) == (3, 3)  # squares would need 3 x 4
