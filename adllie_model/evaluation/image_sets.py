"""Streams image pairs from directories or LMDBs into a scorer."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone
from adllie_model.data.pairing import PairedImages
from adllie_model.evaluation.scoring import Scorer, apply_self_ensemble, convert_to_8bit_range
from adllie_model.image_io.images import to_tensor
from adllie_model.inference.batch_runner import RunOptions
from adllie_model.inference.batching import count_pixels
from adllie_model.inference.engine import Engine, Item
from adllie_model.inference.forward import check_finite
from adllie_model.inference.noise_estimates import compute_noise_row
from adllie_model.inference.threads import PoolSize, choose_reader_pool, count_cores, prefetch_items
from adllie_model.inference.tone import DEFAULT_TONE
from adllie_model.inference.transfer import Image, upload_tensor
from adllie_model.metrics.fidelity import PixelwiseMetric
from adllie_model.runtime.progress import track_progress


class _Sample(NamedTuple):
    name: str
    image: np.ndarray
    reference: np.ndarray

    def __str__(self) -> str:
        return self.name


def _choose_pool(device: torch.device) -> PoolSize:
    """Decoding costs as much as PSNR and SSIM do, so a CPU gets several readers too."""
    thread_count = min(count_cores(), 4)
    return PoolSize(thread_count, thread_count) if device.type == "cpu" else choose_reader_pool(device)


def upload_8bit_image(image: np.ndarray, device: torch.device) -> Tensor:
    if image.dtype == np.uint8:
        return upload_tensor(torch.from_numpy(image), device).permute(2, 0, 1).contiguous()
    return upload_tensor(convert_to_8bit_range(to_tensor(image)), device)


def prefetch_pairs(
    images: PairedImages, device: torch.device
) -> contextlib.AbstractContextManager[Iterator[tuple[np.ndarray, np.ndarray]]]:
    """Provide each pair's input and reference in order, decoded ahead in threads."""
    return prefetch_items(images.load, images.pairs, _choose_pool(device), lambda pair: 2 * count_pixels(pair[0]))


def enhance_for_scoring(
    engine: Engine, inputs: Iterable[tuple[Item, Image]], image_count: int, ensemble: bool = False
) -> Iterator[tuple[Item, Tensor, Tensor | None]]:
    """Yield each item with its 8-bit result, and with its `compute_noise_row`. An error names `str(item)`."""
    options = RunOptions(
        ensemble=apply_self_ensemble if ensemble else None,
        keep_estimates=engine.network.predicts_noise,
        tone=DEFAULT_TONE,
    )
    for item, result in engine.run_images(inputs, image_count, options):
        check_finite(result.is_finite, str(item))
        yield item, convert_to_8bit_range(result.image), compute_noise_row(engine.network, result.estimates)


@contextlib.contextmanager
def _use_single_thread() -> Iterator[None]:
    """SSIM's operations are too small to parallelize, and torch's idle threads would spin on the readers' cores."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@torch.no_grad()
def score_images(
    scorer: Scorer,
    images: PairedImages,
    paired: bool,
    device: torch.device,
    network: Backbone | None = None,
    ensemble: bool = False,
    batch_pixels: int | None = None,
) -> None:
    """Score the low images, enhanced by `network` if given. The high images are references only if `paired`."""
    is_pixelwise_only = network is None and all(
        isinstance(metric, PixelwiseMetric) for metric in scorer.metrics.values()
    )
    with (
        track_progress(None, "Scoring", len(images.pairs)) as progress,
        _use_single_thread() if is_pixelwise_only else contextlib.nullcontext(),
        prefetch_pairs(images, device) as loaded,
    ):
        inputs = ((_Sample(pair.name, low, high), low) for pair, (low, high) in zip(images.pairs, loaded, strict=True))
        if network:
            engine = Engine(network, device, batch_pixels=batch_pixels)
            results = enhance_for_scoring(engine, inputs, len(images.pairs), ensemble)
        else:
            results = ((sample, upload_8bit_image(low, device), None) for sample, low in inputs)
        for (name, image, reference), result, noise_row in results:
            scorer.add(name, result, upload_8bit_image(reference, device) if paired else None, noise_row)
            if network:
                scorer.record_checksum("inputs", image)
            if paired:
                scorer.record_checksum("references", reference)
            progress.update()
