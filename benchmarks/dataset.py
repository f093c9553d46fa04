"""Training samples per second on one core, compared with stock PairedImageDataset: python benchmarks/dataset.py ROOT

ROOT is LOL-v1 as it unpacks, or what `adllie lmdb` wrote from it. Images of LOL-Blur's size are mosaics of
its pairs, unscaled, so that they compress as photos do. About 1 GB goes into the temporary directory.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from basicsr.data import build_dataset
from torch.utils.data import DataLoader

from adllie_model.data.convert import ConversionJob, Converter
from adllie_model.data.pairing import PairedImages, find_pairs, find_split
from adllie_model.image_io.images import write_image

LARGE_PAIR_COUNT, HEIGHT, WIDTH = 96, 640, 1120
BATCH_SIZE, SECONDS = 8, 2


def write_large_pairs(images: PairedImages, directory: Path) -> PairedImages:
    for index in range(LARGE_PAIR_COUNT):
        quadrants = [
            images.load(images.pairs[(index + step * LARGE_PAIR_COUNT) % len(images.pairs)]) for step in range(4)
        ]
        for side, (top_left, top_right, *bottom) in zip(("low", "high"), zip(*quadrants, strict=True), strict=True):
            mosaic = np.vstack([np.hstack([top_left, top_right]), np.hstack(bottom)])
            write_image(directory / side / f"{index}.png", mosaic[:HEIGHT, :WIDTH])
    return find_pairs(directory / "low", directory / "high")


def evict_page_cache(directory: Path) -> None:
    """Evict the tiles from Linux's page cache, as happens with a data set that is larger than memory."""
    for path in directory.glob("*/tiles.bin"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_throughput(
    directory: Path, size: int, worker_count: int = 0, cold_cache: bool = False, **options: Any
) -> float:
    options |= {f"dataroot_{side}": str(directory / f"{side}.lmdb") for side in ("lq", "gt")}
    options |= {"name": "timed", "phase": "train", "scale": 1, "gt_size": size, "use_hflip": True, "use_rot": True}
    dataset = build_dataset({"type": "PDSPairedDataset", "io_backend": {"type": "lmdb"}, **options})
    indices = range(10**6) if "type" not in options else [index % len(dataset) for index in range(10**4)]
    batches = iter(DataLoader(dataset, BATCH_SIZE, sampler=indices, num_workers=worker_count))
    next(batches)
    sample_count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        if cold_cache:
            evict_page_cache(directory)
        sample_count += len(next(batches)["lq"])
    return sample_count / elapsed


def main(root: str, scratch: Path) -> None:
    lol = find_split(root, root, "train")
    large = write_large_pairs(lol, scratch)
    for name, images in (("lol", lol), ("png", large), ("tiled", large)):
        Converter(tiled=name == "tiled")({Path(name): ConversionJob(images)}, scratch)
    stock, uncached = {"type": "PairedImageDataset"}, {"cache_mb": 0}
    rows: dict[str, tuple[str, dict[str, Any]]] = {
        "LOL-v1, stock": ("lol", stock),
        "LOL-v1, from the cache": ("lol", {}),
        "1120 x 640, stock": ("png", stock),
        "1120 x 640, PNG, no cache": ("png", uncached),
        "1120 x 640, tiled, no cache": ("tiled", uncached),
        "  through one worker": ("tiled", uncached | {"worker_count": 1}),
    }
    if hasattr(os, "posix_fadvise"):
        rows["  from the disk"] = "tiled", uncached | {"cold_cache": True}
    print(f"{'samples per second':30}{'crop 128':>10}{'crop 256':>10}{'MB per pair':>13}")
    for label, (name, options) in rows.items():
        size_mb = sum(path.stat().st_size for path in (scratch / name).glob("*/*")) / 1e6
        rates = "".join(f"{measure_throughput(scratch / name, size, **options):10.0f}" for size in (128, 256))
        print(f"{label:30}{rates}{size_mb / (len(lol.pairs) if name == 'lol' else LARGE_PAIR_COUNT):13.2f}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
