"""Small networks and images for the engine's tests on every device."""

import contextlib

import numpy as np
import torch

from adllie.options import EnhanceOptions
from adllie.pipeline import Pipeline
from adllie_arch import RetinexFormerPlus
from adllie_arch.backbone import Backbone
from adllie_model.evaluation.validator import RunInfo, ValidationOptions, Validator
from adllie_model.inference.batch_runner import RunOptions
from adllie_model.inference.engine import Engine
from adllie_model.metrics.registry import build_metrics
from tests.conftest import TINY_RETINEXFORMER

PLAIN_PIPELINE = Pipeline(EnhanceOptions(), False, torch.device("cpu"))  # for a network without tone mapping


class RecordingGain(Backbone):
    """Multiplies by `gain`. A white pixel gives NaN, and more than `max_pixels` in a batch run out of memory."""

    def __init__(self, gain=2.0, max_pixels=10**9):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))
        self.max_pixels, self.batch_sizes = max_pixels, []

    def restore(self, image):
        if image[:, 0].numel() > self.max_pixels:
            raise torch.OutOfMemoryError("out of memory")
        self.batch_sizes.append(len(image))
        return {"image": (self.gain * image).masked_fill(image == 1, torch.nan)}


def build_small_network():
    network = RetinexFormerPlus(**TINY_RETINEXFORMER, meter=True).eval().requires_grad_(False)
    for parameter in network.parameters():  # zero-initialized layers would hide the noise estimate
        parameter.add_(0.02 * torch.randn_like(parameter))
    return network


def make_images(count, height=12, width=16, dtype=np.uint8):
    """Each has its own brightness, below half of white."""
    random = np.random.default_rng(0)
    white = 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    return [(random.random((height, width, 3)) * white * (index % 9 + 1) / 20).astype(dtype) for index in range(count)]


def build_runner(network, images, batch_pixels=None, **options):
    options = RunOptions(get_output_dtype=lambda image: image.dtype, **options)
    return Engine(network, next(network.parameters()).device, batch_pixels=batch_pixels).create_runner(
        len(images), options
    )


def collect_outcomes(runner, images):
    with contextlib.closing(runner):
        indices, outcomes = zip(*runner.run_images(enumerate(images)), strict=True)
    assert indices == tuple(range(len(images)))
    return outcomes


def force_compiling(runner):
    """Make `runner` compile after its first batch."""
    runner.may_compile = True
    runner.policy.should_compile = lambda shape: runner.policy.finished_count > 0
    return runner


def assert_doubled(outcomes, images):
    for outcome, image in zip(outcomes, images, strict=True):
        assert outcome.is_finite
        np.testing.assert_array_equal(outcome.pixels, 2 * image)


def make_loader_items(images):
    """Return a validation loader's items, with references of twice the inputs."""
    tensors = [torch.from_numpy(image).permute(2, 0, 1)[None] / 255 for image in images]
    return [{"lq_path": [f"{index}.png"], "lq": tensor, "gt": 2 * tensor} for index, tensor in enumerate(tensors)]


def build_psnr_validator(batch_pixels=None):
    return Validator(ValidationOptions(), build_metrics(["psnr"], {}), RunInfo(), print, batch_pixels)
