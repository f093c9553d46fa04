"""The engine's untiled path: batches a stream of images, and overlaps the device with the consumer."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs, pad_to_multiple
from adllie_arch.errors import UserError
from adllie_model.inference.batching import count_pixels, group_images
from adllie_model.inference.compile_policy import CompilePolicy, estimate_compile_seconds
from adllie_model.inference.compiled_forward import CompiledForward
from adllie_model.inference.forward import compute_finite_flags, use_precision
from adllie_model.inference.smoothing import Smooth, Smoother
from adllie_model.inference.tone import ToneOptions, tone_map_batch
from adllie_model.inference.transfer import Image, quantize_images, start_download, upload_images
from adllie_model.runtime.acceleration import disable_cudnn_benchmark

Item = TypeVar("Item")


class Result(NamedTuple):
    image: Tensor  # (3, H, W) on the device, unclamped unless it is tone-mapped
    is_finite: Tensor  # already on the host if the device is CUDA
    pixels: np.ndarray | None  # (H, W, 3), with `get_output_dtype`
    estimates: list[Tensor]  # (1, 2) for each forward pass, with `keep_estimates`


Outcome = Result | UserError | torch.OutOfMemoryError | None


@dataclass(frozen=True)
class RunOptions:
    pad_multiple: int = 1
    ensemble: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] | None = None  # such as the self-ensemble
    get_output_dtype: Callable[[Any], np.dtype] | None = None  # from an input image
    keep_estimates: bool = False
    tone: ToneOptions | None = None  # applies only to a network with `needs_tone_mapping`
    get_frame_weight: Callable[[Any], float] | None = None  # from an item: for a video's `Smoother`


@dataclass
class _Batch:
    """Its host tensors are valid after `event`."""

    items: list[Any]
    outcomes: list[Outcome]
    shape: tuple[int, ...] = ()  # empty if the network did not run
    launch_seconds: float = 0
    event: torch.cuda.Event | None = None


class BatchRunner:
    """The state of one run over `image_count` images. `network` must be on `device` and in eval mode."""

    def __init__(
        self, network: Backbone, device: torch.device, batch_pixels: int, image_count: int, options: RunOptions
    ) -> None:
        self.network, self.device, self.options = network, device, options
        # A third-party network may mix the samples of a batch, or be unsafe to capture in a CUDA graph.
        self.batch_pixels = 0 if network.is_third_party else batch_pixels
        # An ensemble alternates between two shapes.
        self.may_compile = device.type == "cuda" and not network.is_third_party and not options.ensemble
        self.policy = CompilePolicy(image_count, estimate_compile_seconds(network))
        self.compiled = CompiledForward(network)
        self.smoother = Smoother(options.get_frame_weight)
        self.last_finish_time = time.perf_counter()

    def run_images(self, inputs: Iterable[tuple[Item, Image | None]]) -> Iterator[tuple[Item, Outcome]]:
        """Yield each item in order, with its result, with the error that it alone caused, or with None for no image."""
        pending: deque[_Batch] = deque()
        queue_length = int(self.device.type == "cuda")  # the device runs one batch while the caller consumes another
        try:
            for group in group_images(inputs, lambda: self.batch_pixels):
                pending.extend(self._launch_with_retry(group))
                while len(pending) > queue_length:
                    yield from self._finish_batch(pending.popleft())
            while pending:
                yield from self._finish_batch(pending.popleft())
        finally:
            self.compiled.release_memory()

    def _launch_with_retry(self, group: list[tuple[Any, Any]]) -> list[_Batch]:
        """Halve a batch that fails, until the failure belongs to one image."""
        items, images = [item for item, _ in group], [image for _, image in group]
        if images[0] is None:
            return [_Batch(items, [None])]
        half = len(group) // 2
        try:
            with self.smoother.open_batch(items) as smooth:
                return [self._launch_batch(items, images, smooth)]
        except (torch.OutOfMemoryError, UserError) as error:
            if not half:  # a copy, as the traceback holds the activations
                return [_Batch(items, [type(error)(*error.args)])]
            if isinstance(error, torch.OutOfMemoryError):
                self.batch_pixels = min(self.batch_pixels, half * count_pixels(images[0]))
        return self._launch_with_retry(group[:half]) + self._launch_with_retry(group[half:])

    @torch.no_grad()
    def _launch_batch(self, items: list[Any], images: list[Image], smooth: Smooth) -> _Batch:
        start_time, options = time.perf_counter(), self.options
        inputs = upload_images(images, self.device)
        may_compile = self.may_compile and self.policy.should_compile(inputs.shape)
        estimates: list[Tensor] = []

        def run_view(view: Tensor) -> Tensor:
            conditioning = smooth(self.network.compute_conditioning(view)) if options.get_frame_weight else {}
            padded = pad_to_multiple(view, options.pad_multiple)
            output = self._run_network(padded, conditioning, may_compile, estimates)
            return output[..., : self.network.scale * view.shape[2], : self.network.scale * view.shape[3]]

        with disable_cudnn_benchmark(), use_precision(self.device):
            outputs = options.ensemble(run_view, inputs) if options.ensemble else run_view(inputs)
            is_finite = start_download(compute_finite_flags(outputs))
            if options.tone and self.network.needs_tone_mapping:
                outputs = tone_map_batch(inputs, outputs, options.tone, smooth)
        pixels: Any = [None] * len(items)
        if options.get_output_dtype:
            pixels = start_download(quantize_images(outputs, options.get_output_dtype(images[0]))).numpy()
        event = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        results: list[Outcome] = [
            Result(outputs[index], is_finite[index], pixels[index], [rows[index : index + 1] for rows in estimates])
            for index in range(len(items))
        ]
        return _Batch(items, results, tuple(inputs.shape), time.perf_counter() - start_time, event)

    def _run_network(self, images: Tensor, conditioning: Outputs, may_compile: bool, estimates: list[Tensor]) -> Tensor:
        keep_estimates = self.options.keep_estimates
        if (output := self.compiled.run_batch(images, conditioning, may_compile)) is not None:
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
        self.policy.record_batch(batch.shape or (1,), network_seconds, other_seconds)
        self.last_finish_time = finish_time
        return zip(batch.items, batch.outcomes, strict=True)
