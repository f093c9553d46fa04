"""The engine's untiled path: batches a stream of images, and overlaps the device with the consumer."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs, pad_to_multiple
from adllie_arch.errors import UserError
from adllie_model.inference.compiled_forward import CompiledForward, CompilePolicy, estimate_compile_seconds
from adllie_model.inference.transfer import Image, quantize_images, start_download, upload_images
from adllie_model.runtime.device import disable_cudnn_benchmark, use_precision

Item = TypeVar("Item")

_MAX_BATCH_SIZE = 32


class Result(NamedTuple):
    image: Tensor  # (3, H, W) on the device, unclamped
    is_finite: Tensor  # already on the host if the device is CUDA
    pixels: np.ndarray | None  # (H, W, 3), with `get_output_dtype`
    estimates: list[Tensor]  # (1, 2) for each forward pass, with `keep_estimates`


Outcome = Result | UserError | torch.OutOfMemoryError


@dataclass(frozen=True)
class RunOptions:
    pad_multiple: int = 1
    ensemble: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] | None = None  # such as the self-ensemble
    get_output_dtype: Callable[[Any], np.dtype] | None = None  # from an input image
    keep_estimates: bool = False
    get_frame_weight: Callable[[Any], float] | None = None  # from an item: for a video's `Smoother`


@dataclass
class _Batch:
    """Its host tensors are valid after `event`."""

    items: list[Any]
    outcomes: list[Outcome]
    shape: tuple[int, ...] = ()  # empty if the network did not run
    launch_seconds: float = 0
    event: torch.cuda.Event | None = None


def count_pixels(image: Image) -> int:
    height, width = image.shape[1:] if isinstance(image, Tensor) else image.shape[:2]
    return height * width


def check_finite(is_finite: Tensor, image_name: str | None = None, remedy: str = "check the weights") -> None:
    """Raise UserError unless the flag is set. Quantization would turn NaN into a black image."""
    if not is_finite:
        subject = "the network's result" if image_name is None else f"the result for {image_name}"
        raise UserError(f"{subject} is not finite: {remedy}")


class Smoother:
    """A moving average of statistics over a video's frames. It does not synchronize with the device.

    `get_weight` returns an item's weight against the average of the earlier items; 1 resets the average. Without it,
    statistics pass unchanged.
    """

    def __init__(self, get_weight: Callable[[Any], float] | None = None) -> None:
        self.get_weight = get_weight
        self.averages: Outputs = {}

    def smooth_statistics(self, items: Sequence[Any], statistics: Outputs) -> Outputs:
        """Return the averages at the next `items`, whose own statistics are (B, ...)."""
        if self.get_weight is None:
            return statistics
        rows: list[Outputs] = []
        for index, weight in enumerate(map(self.get_weight, items)):
            self.averages = {
                name: self.averages.get(name, values[index]).lerp(values[index], weight)
                for name, values in statistics.items()
            }
            rows.append(self.averages)
        return {name: torch.stack([row[name] for row in rows]) for name in statistics}


class BatchRunner:
    """The state of one run over `image_count` images. `network` must be on `device` and in eval mode."""

    def __init__(
        self, network: Backbone, device: torch.device, batch_pixels: int, image_count: int, options: RunOptions
    ) -> None:
        self.network, self.device, self.image_count, self.options = network, device, image_count, options
        # A third-party network may mix the samples of a batch, or be unsafe to capture in a CUDA graph.
        self.batch_pixels = 0 if network.is_third_party else batch_pixels
        # An ensemble alternates between two shapes.
        self.may_compile = device.type == "cuda" and not network.is_third_party and not options.ensemble
        self.smoother = Smoother(options.get_frame_weight)
        self.last_finish_time = time.perf_counter()

    @functools.cached_property
    def policy(self) -> CompilePolicy:
        return CompilePolicy(self.image_count, estimate_compile_seconds(self.network))

    @functools.cached_property
    def compiled(self) -> CompiledForward:
        return CompiledForward(self.network)

    def run_images(self, inputs: Iterable[tuple[Item, Image]]) -> Iterator[tuple[Item, Outcome]]:
        """Yield each item in order, with its result or with the error that it alone caused."""
        pending: deque[_Batch] = deque()
        queue_length = int(self.device.type == "cuda")  # the device runs one batch while the caller consumes another
        for group in self._group_images(inputs):
            pending.extend(self._launch_with_retry(group))
            while len(pending) > queue_length:
                yield from self._finish_batch(pending.popleft())
        while pending:
            yield from self._finish_batch(pending.popleft())

    def close(self) -> None:
        if self.may_compile:
            self.compiled.release_memory()

    def _group_images(self, inputs: Iterable[tuple[Item, Image]]) -> Iterator[list[tuple[Item, Image]]]:
        """Yield consecutive images of one shape and dtype, within `batch_pixels`."""
        for _, run in itertools.groupby(inputs, lambda entry: (entry[1].shape, str(entry[1].dtype))):
            for first in (entries := iter(run)):
                batch_size = min(self.batch_pixels // count_pixels(first[1]), _MAX_BATCH_SIZE)
                yield [first, *itertools.islice(entries, max(batch_size - 1, 0))]

    def _launch_with_retry(self, group: list[tuple[Any, Any]]) -> list[_Batch]:
        """Halve a batch that fails, until the failure belongs to one image."""
        items, images = [item for item, _ in group], [image for _, image in group]
        half, averages = len(group) // 2, self.smoother.averages
        try:
            return [self._launch_batch(items, images)]
        except (torch.OutOfMemoryError, UserError) as error:
            self.smoother.averages = averages
            if not half:  # a copy, as the traceback holds the activations
                return [_Batch(items, [type(error)(*error.args)])]
            if isinstance(error, torch.OutOfMemoryError):
                self.batch_pixels = min(self.batch_pixels, half * count_pixels(images[0]))
        return self._launch_with_retry(group[:half]) + self._launch_with_retry(group[half:])

    @torch.no_grad()
    def _launch_batch(self, items: list[Any], images: list[Image]) -> _Batch:
        start_time, options = time.perf_counter(), self.options
        inputs = upload_images(images, self.device)
        should_compile = self.may_compile and self.policy.should_compile(inputs.shape)
        estimates: list[Tensor] = []

        def run_view(view: Tensor) -> Tensor:
            statistics = self.network.compute_conditioning(view) if options.get_frame_weight else {}
            conditioning = self.smoother.smooth_statistics(items, statistics)
            padded = pad_to_multiple(view, options.pad_multiple)
            output = self._run_network(padded, conditioning, should_compile, estimates)
            return output[..., : self.network.scale * view.shape[2], : self.network.scale * view.shape[3]]

        with disable_cudnn_benchmark(), use_precision(self.device):
            outputs = options.ensemble(run_view, inputs) if options.ensemble else run_view(inputs)
            is_finite = start_download(outputs.sum((1, 2, 3)).isfinite())  # 40 times faster than testing each value
        pixels: Any = [None] * len(items)
        if options.get_output_dtype:
            pixels = start_download(quantize_images(outputs, options.get_output_dtype(images[0]))).numpy()
        event = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        results: list[Outcome] = [
            Result(outputs[index], is_finite[index], pixels[index], [rows[index : index + 1] for rows in estimates])
            for index in range(len(items))
        ]
        return _Batch(items, results, tuple(inputs.shape), time.perf_counter() - start_time, event)

    def _run_network(
        self, images: Tensor, conditioning: Outputs, should_compile: bool, estimates: list[Tensor]
    ) -> Tensor:
        keep_estimates = self.options.keep_estimates
        if self.may_compile and (output := self.compiled.run_batch(images, conditioning, should_compile)) is not None:
            if keep_estimates and self.network.predicts_noise:  # `Accelerated` returns only the image
                estimates.append(self.network.estimate_noise(images))
            return output
        if not keep_estimates:
            return self.network(images, **conditioning).contiguous()
        outputs = self.network.outputs(images, **conditioning)
        if "estimate" in outputs:
            estimates.append(outputs["estimate"])
        return outputs["image"].contiguous()  # as `forward` returns it

    def _finish_batch(self, batch: _Batch) -> Iterator[tuple[Any, Outcome]]:
        start_time = time.perf_counter()
        if batch.event is not None:
            batch.event.synchronize()
        finish_time = time.perf_counter()
        network_seconds = batch.launch_seconds + finish_time - start_time
        other_seconds = max(finish_time - self.last_finish_time - network_seconds, 0)
        if self.may_compile:
            self.policy.record_batch(batch.shape or (1,), network_seconds, other_seconds)
        self.last_finish_time = finish_time
        return zip(batch.items, batch.outcomes, strict=True)
