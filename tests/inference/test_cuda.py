import numpy as np
import pytest
import torch

import adllie
from adllie_model.data.pairing import find_pairs
from adllie_model.evaluation.image_sets import score_images
from adllie_model.evaluation.scoring import Scorer
from adllie_model.image_io.images import decode_image
from adllie_model.image_io.pixels import from_unit_range, to_unit_range
from adllie_model.inference import tiling, transfer
from adllie_model.inference.engine import Engine
from adllie_model.metrics.registry import build_metrics
from adllie_model.runtime import acceleration
from tests.inference.fixtures import (
    RecordingGain,
    assert_doubled,
    build_psnr_validator,
    build_runner,
    build_small_network,
    collect_outcomes,
    force_compiling,
    make_images,
    make_loader_items,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = torch.device("cuda")
PIXELS = 12 * 16


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_conversions_equal_the_cpu(dtype):
    images = make_images(2, 64, 64, dtype)
    values = transfer.upload_images(images, CUDA)
    np.testing.assert_array_equal(values.permute(0, 2, 3, 1).cpu(), to_unit_range(np.stack(images)))
    values = 20 * values - 0.5
    expected = from_unit_range(values.permute(0, 2, 3, 1).cpu().numpy(), np.dtype(dtype))
    np.testing.assert_array_equal(transfer.quantize_images(values, np.dtype(dtype)).cpu().numpy(), expected)


@pytest.mark.parametrize("max_pinned_bytes", [0, 2**26])
def test_results_are_complete_when_yielded_by_a_slow_device(monkeypatch, max_pinned_bytes):
    monkeypatch.setattr(transfer, "_MAX_PINNED_BYTES", max_pinned_bytes)
    network, images = RecordingGain().to(CUDA), make_images(20)
    network.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    for index, result in build_runner(network, images, batch_pixels=3 * PIXELS).run_images(enumerate(images)):
        assert_doubled([result], [images[index]])
    assert network.batch_sizes == [3] * 6 + [2]


def test_the_engine_waits_only_for_its_events():
    network, images = RecordingGain().to(CUDA), make_images(40)
    runner = build_runner(network, images)
    network.batch_sizes.clear()  # of the probe that measures the largest tensor
    torch.cuda.set_sync_debug_mode("error")  # raises on blocking copies and on reading a value
    try:
        assert_doubled(collect_outcomes(runner, images), images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert network.batch_sizes == [32, 8]


def test_batched_results_equal_single_results():
    network, images = build_small_network().to(CUDA), make_images(5, dtype=np.float32)
    images[1][:] = np.nan
    single, batched = (collect_outcomes(build_runner(network, images, batch_pixels=size), images) for size in (0, None))
    assert [bool(result.is_finite) for result in batched] == [True, False, True, True, True]
    for index in (0, 2, 3, 4):
        np.testing.assert_allclose(batched[index].pixels, single[index].pixels, atol=1e-4)


def test_tiles_and_tensors_stay_correct():
    network, (image,) = RecordingGain().to(CUDA), make_images(1, 330, 640, np.float32)
    engine = Engine(network, CUDA)
    np.testing.assert_allclose(engine.run_tiled(image, tiling.MIN_TILE_PIXELS), 2 * image, atol=1e-4)
    batch = 0.4 * torch.rand(5, 3, 12, 16, device=CUDA)
    torch.testing.assert_close(adllie.enhance(batch, network), 2 * batch)
    assert network.batch_sizes[-1] == 5


def test_evaluate_scores_equal_the_cpu(pairs):
    images, means = find_pairs(pairs / "low", pairs / "high", "{}"), []
    for device in (torch.device("cpu"), CUDA):
        scorer = Scorer(build_metrics(["psnr", "ssim"], {}))
        score_images(scorer, images, True, device, RecordingGain(3.0).to(device))
        means.append(scorer.finish().mean)
    assert means[1] == pytest.approx(means[0], abs=1e-4)


def test_validation_batches_and_saves(tmp_path):
    network, images = RecordingGain().to(CUDA), make_images(5)
    accumulator = build_psnr_validator().score_loader(network, make_loader_items(images), tmp_path)
    assert [row["psnr"] for row in accumulator.scorer.finish().images.values()] == [np.inf] * 5
    assert network.batch_sizes == [1, 5]  # the probe, then one batch
    np.testing.assert_array_equal(decode_image((tmp_path / "4.png").read_bytes(), "4.png"), 2 * images[4])


@pytest.mark.filterwarnings("error:compiling the network failed")
@pytest.mark.parametrize("use_inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cuda_graph_equals_eager_float32(monkeypatch, use_inductor):
    if not use_inductor:
        monkeypatch.setattr(acceleration, "can_build_kernels", lambda device: False)
    network, images = build_small_network().to(CUDA), make_images(15, dtype=np.float32)
    eager, runner = (build_runner(network, images, batch_pixels=2 * PIXELS) for _ in range(2))
    graphed = collect_outcomes(force_compiling(runner), images)
    assert runner.compiled.shape == (2, 3, 12, 16)
    for actual, expected in zip(graphed, collect_outcomes(eager, images), strict=True):
        np.testing.assert_allclose(actual.pixels, expected.pixels, atol=1e-4)
