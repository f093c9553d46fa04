"""Streams image pairs from directories or LMDBs into a scorer."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError
from adllie_arch.tone_mapping import tone_map_output
from adllie_model.data.layouts import StorePair
from adllie_model.data.pairing import Pair, PairedImages, find_pairs, match_pairs
from adllie_model.data.storage import DirectoryStore, open_store
from adllie_model.evaluation.scoring import Scorer, apply_self_ensemble, convert_to_8bit_range
from adllie_model.image_io.images import to_tensor
from adllie_model.inference.batch_runner import RunOptions, check_finite, count_pixels
from adllie_model.inference.engine import Engine, Item, compute_noise_row
from adllie_model.inference.threads import PoolSize, choose_reader_pool, count_cores, prefetch_items
from adllie_model.inference.transfer import Image, upload_tensor
from adllie_model.metrics.fidelity import PixelwiseMetric
from adllie_model.runtime.progress import track_progress


def find_images(outputs: Path, references: Path | None, suffix: str = "") -> PairedImages:
    """Pair two directories, LMDBs or files. Without `references`, each image is paired with itself."""
    if not outputs.is_file():
        if references:
            return find_pairs(outputs, references, "{}" + suffix)
        return match_pairs(StorePair(store := open_store(outputs), store))  # regardless of subdirectory names
    if not (reference := references or outputs).is_file():
        raise UserError(f"{outputs} is a file but {reference} is not: pass two files or two directories")
    low, high = (DirectoryStore(file.parent).make_subset([(file.stem, file.name)]) for file in (outputs, reference))
    return PairedImages(low, high, [Pair(outputs.stem, outputs.name, reference.name)])


def upload_8bit_image(image: np.ndarray, device: torch.device) -> Tensor:
    if image.dtype == np.uint8:
        return upload_tensor(torch.from_numpy(image), device).permute(2, 0, 1).contiguous()
    return upload_tensor(convert_to_8bit_range(to_tensor(image)), device)


def prefetch_pairs(
    images: PairedImages, device: torch.device
) -> contextlib.AbstractContextManager[Iterator[tuple[np.ndarray, np.ndarray]]]:
    """Provide each pair's input and reference in order, decoded ahead in threads."""
    thread_count = min(count_cores(), 4)  # decoding costs as much as PSNR and SSIM do, so a CPU gets several too
    pool_size = PoolSize(thread_count, thread_count) if device.type == "cpu" else choose_reader_pool(device)
    return prefetch_items(images.load, images.pairs, pool_size, lambda pair: 2 * count_pixels(pair[0]))


def enhance_for_scoring(
    engine: Engine, inputs: Iterable[tuple[Item, Image]], image_count: int, ensemble: bool = False
) -> Iterator[tuple[Item, Tensor, Tensor | None]]:
    """Yield each item with its 8-bit result, and with its `compute_noise_row`. An error names `str(item)`."""
    options = RunOptions(
        ensemble=apply_self_ensemble if ensemble else None, keep_estimates=engine.network.predicts_noise
    )
    for item, result in engine.run_images(inputs, image_count, options):
        check_finite(result.is_finite, str(item))
        image = convert_to_8bit_range(tone_map_output(engine.network, result.image))
        yield item, image, compute_noise_row(engine.network, result.estimates)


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
    is_pixelwise = all(isinstance(metric, PixelwiseMetric) for metric in scorer.metrics.values())
    thread_scope = _use_single_thread() if is_pixelwise and not network else contextlib.nullcontext()
    references: deque[np.ndarray] = deque()  # of the images that the engine has taken

    def iterate_inputs(arrays: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        for pair, (low, high) in zip(images.pairs, arrays, strict=True):
            references.append(high)
            if network:
                scorer.record_checksum("inputs", low)
            if paired:
                scorer.record_checksum("references", high)
            yield pair.name, low

    with thread_scope, prefetch_pairs(images, device) as arrays:
        if network:
            engine = Engine(network, device, batch_pixels=batch_pixels)
            results = enhance_for_scoring(engine, iterate_inputs(arrays), len(images.pairs), ensemble)
        else:
            results = ((name, upload_8bit_image(low, device), None) for name, low in iterate_inputs(arrays))
        for name, result, noise_row in track_progress(results, "Scoring", len(images.pairs)):
            reference = references.popleft()
            scorer.add(name, result, upload_8bit_image(reference, device) if paired else None, noise_row)
