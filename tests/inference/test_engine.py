import numpy as np
import pytest
import torch

from adllie_arch import Defended
from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError
from adllie_model.image_io.pixels import from_unit_range, to_unit_range
from adllie_model.inference import Accelerated, accelerated, batch_runner
from adllie_model.inference.compiled_forward import CompilePolicy
from adllie_model.inference.engine import Engine
from adllie_model.inference.memory_budget import choose_batch_pixels
from adllie_model.inference.transfer import quantize_images, upload_images
from adllie_model.runtime.acceleration import Tuning
from tests.inference.fixtures import (
    RecordingGain,
    assert_doubled,
    build_runner,
    build_small_network,
    collect_outcomes,
    force_compiling,
    make_images,
)

CPU = torch.device("cpu")
PIXELS = 12 * 16
SHAPE = (8, 3, 400, 600)


class _ResidualNetwork(Backbone):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def restore(self, image):
        return {"image": image + self.layers(image).sigmoid()}


def run_batches(network, images, **options):
    return collect_outcomes(build_runner(network, images, **options), images)


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "f2", "f4", "f8"])
def test_conversions_equal_numpy(dtype):
    images = [image[::-1] for image in make_images(2, 64, 64, dtype)]
    values = upload_images(images, CPU)
    np.testing.assert_array_equal(values.permute(0, 2, 3, 1), to_unit_range(np.stack(images)), strict=True)
    values = 20 * values - 0.5
    expected = from_unit_range(values.permute(0, 2, 3, 1).numpy(), np.dtype("f4" if "f" in dtype else dtype))
    np.testing.assert_array_equal(quantize_images(values, np.dtype(dtype)), expected)


def test_batched_results_equal_single_results():
    network, images = build_small_network(), make_images(5, dtype=np.float32)
    images[1][:] = np.nan
    single, batched = (run_batches(network, images, batch_pixels=size * PIXELS, keep_estimates=True) for size in (1, 3))
    assert [bool(result.is_finite) for result in batched] == [True, False, True, True, True]
    for actual, expected in zip(batched, single, strict=True):
        torch.testing.assert_close(actual.image, expected.image, equal_nan=True)
        torch.testing.assert_close(actual.estimates, expected.estimates, equal_nan=True)


def test_batches_are_consecutive_images_of_one_size_and_dtype():
    network = RecordingGain()
    images = make_images(4) + make_images(2, 16, 12) + make_images(1) + make_images(2, dtype=np.uint16)
    assert_doubled(run_batches(network, images, batch_pixels=3 * PIXELS), images)
    assert network.batch_sizes == [3, 1, 2, 1, 2]


def test_only_cuda_batches_by_default_and_within_its_memory():
    network = RecordingGain()
    run_batches(network, make_images(3))
    assert network.batch_sizes == [1, 1, 1]
    assert [choose_batch_pixels(torch.device("cuda"), size) // 240_000 for size in (1e9, 5e9, 1e12)] == [0, 2, 8]


def test_out_of_memory_halves_the_batch_and_fails_only_an_oversized_image():
    network, images = RecordingGain(max_pixels=2 * PIXELS), make_images(12) + make_images(1, 40, 40) + make_images(1)
    outcomes = list(run_batches(network, images, batch_pixels=8 * PIXELS))
    assert isinstance(outcomes.pop(12), torch.OutOfMemoryError)
    assert_doubled(outcomes, images[:12] + images[13:])
    assert network.batch_sizes == [2] * 6 + [1]


def test_a_third_party_network_is_neither_batched_nor_compiled():
    network = Defended(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Conv2d(4, 3, 1)), sites="0")
    options, cuda = batch_runner.RunOptions(), torch.device("cuda")
    third_party, own = (
        batch_runner.BatchRunner(model, cuda, 10**6, 100, options) for model in (network, RecordingGain())
    )
    assert (third_party.batch_pixels, third_party.may_compile) == (0, False)
    assert (own.batch_pixels, own.may_compile) == (10**6, True)


def test_cudnn_benchmark_is_off_only_during_the_forward_pass(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    network, flags = RecordingGain(), []
    network.register_forward_pre_hook(lambda *_: flags.append(torch.backends.cudnn.benchmark))
    run_batches(network, make_images(1))
    assert flags == [False] and torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("image_count", "batch_count", "other_seconds", "expected"),
    [
        (20_000, 100, 0.0, True),  # 240 s remain
        (10_000, 100, 0.0, False),  # 115 s remain
        (20_000, 2_000, 0.0, False),  # 50 s remain
        (10**6, 100, 0.1, False),  # I/O is the bottleneck
        (10**6, 10, 0.0, False),  # under 5 s were measured
    ],
)
def test_policy_compiles_only_if_the_remaining_time_exceeds_the_cost(image_count, batch_count, other_seconds, expected):
    policy = CompilePolicy(image_count, compile_seconds=60)
    policy.record_batch(SHAPE, 30, 0)  # warm-up
    for _ in range(batch_count):
        policy.record_batch(SHAPE, 0.1, other_seconds)
    assert policy.should_compile(SHAPE) == expected


def test_policy_weights_a_shape_by_its_frequency():
    policy = CompilePolicy(20_000, compile_seconds=60)
    for _ in range(100):
        policy.record_batch(SHAPE, 0.1, 0)
        policy.record_batch((8, 3, 600, 400), 0.1, 0)
    assert not policy.should_compile(SHAPE)


@pytest.mark.parametrize(("consumer_seconds", "expected_seconds"), [(0, 30), (4, 18)])
def test_engine_does_not_count_the_consumer_as_network_time(monkeypatch, consumer_seconds, expected_seconds):
    network, images, durations = RecordingGain(), make_images(4), []
    monkeypatch.setattr(batch_runner.time, "perf_counter", lambda: sum(durations))
    network.register_forward_pre_hook(lambda *_: durations.append(10))
    runner = build_runner(network, images)
    runner.may_compile = True
    for _ in runner.run_images(enumerate(images)):
        durations.append(consumer_seconds)
    assert runner.policy.bottleneck_seconds == {(1, 3, 12, 16): expected_seconds}


def test_one_shape_is_compiled_in_float32_and_short_batches_are_padded(monkeypatch):
    compiled_shapes = []

    def record_graph(graph, inputs):
        compiled_shapes.extend(tuple(tensor.shape) for tensor in inputs if tensor.ndim == 4)
        return graph

    def compile_network(network, _):
        return torch.compile(lambda image: network.gain * image, backend=record_graph)

    monkeypatch.setattr(accelerated, "choose_tuning", lambda *_, **__: Tuning(compiled=True, bf16=True))
    monkeypatch.setattr(accelerated, "CompiledModule", compile_network)
    network, images = RecordingGain(), make_images(7) + make_images(3, 16, 12) + make_images(5)
    assert Accelerated(network).tuning.bf16
    runner = force_compiling(build_runner(network, images, batch_pixels=3 * PIXELS))
    outcomes = []
    with torch.compiler.set_stance("force_eager"):  # as in validation
        for _, outcome in runner.run_images(enumerate(images)):
            outcomes.append(outcome)
            assert len(outcomes) <= 3 or not runner.compiled.accelerated.tuning.bf16
    assert_doubled(outcomes, images)
    assert compiled_shapes == [(3, 3, 12, 16)]
    assert network.batch_sizes == [3, 3]  # the first batch, and the other size
    runner.close()
    assert runner.compiled.accelerated is None


def test_compiled_batches_keep_their_noise_estimates():
    network, images = build_small_network(), make_images(5)
    options = {"batch_pixels": 2 * PIXELS, "keep_estimates": True, "pad_multiple": 10}
    compiled = collect_outcomes(force_compiling(build_runner(network, images, **options)), images)
    for actual, expected in zip(compiled, run_batches(network, images, **options), strict=True):
        torch.testing.assert_close((actual.image, actual.estimates), (expected.image, expected.estimates))


def test_a_failed_compilation_falls_back_to_eager_and_is_not_retried(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(Accelerated, "__call__", raise_error)
    images = make_images(4)
    with pytest.warns(UserWarning, match="no compiler") as warnings:
        assert_doubled(collect_outcomes(force_compiling(build_runner(RecordingGain(), images)), images), images)
    assert len(warnings) == 1


def test_every_path_runs_in_float32_inside_autocast():
    engine, (image,) = Engine(build_small_network(), "cpu"), make_images(1, dtype=np.float32)

    def run_paths():
        tiled = engine.run_tiled(image, PIXELS)
        return engine.run_image(image), tiled, engine.estimate_noise(image)

    expected = run_paths()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(run_paths(), expected, rtol=0, atol=0)


def test_untiled_and_tiled_paths_reject_non_finite_result():
    engine, image = Engine(RecordingGain(), "cpu"), np.full((8, 8, 3), 255, np.uint8)
    with pytest.raises(UserError, match="not finite"):
        engine.run_image(image)
    with pytest.raises(UserError, match="not finite"):
        engine.run_tiled(image, PIXELS)


@pytest.mark.slow
def test_accelerated_runs_inductor_code_and_does_not_modify_the_network():
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.Dropout(), torch.nn.Conv2d(4, 3, 1))
    network, images = _ResidualNetwork(layers), torch.rand(2, 2, 3, 8, 12)
    compiled = Accelerated(network, fast=True)
    first_result = compiled(images[0])
    with torch.profiler.profile() as profile, torch.compiler.set_stance("fail_on_recompile"):
        second_result = compiled(images[1])
    event_names = {event.name for event in profile.events()}
    assert any("CompiledFxGraph" in name for name in event_names)
    assert "aten::sigmoid" not in event_names  # fused into a generated kernel
    assert network.training and all(parameter.requires_grad for parameter in network.parameters())
    assert layers[0].weight.is_contiguous()
    torch.testing.assert_close([first_result, second_result], [network.eval()(batch) for batch in images])
