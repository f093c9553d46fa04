"""One source of a dataset: its pairs without the held-out scenes, their cache and their sampling order."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from adllie_model.data.integrity import check_pairs
from adllie_model.data.options import DatasetOptions
from adllie_model.data.pairing import ArrayOrTiledImage, PairedImages, find_split
from adllie_model.data.scenes import select_held_out_names
from adllie_model.data.targets import MatchedImages, compute_photo_probabilities

ORDER_STREAM, SAMPLE_STREAM = range(2)  # two independent random streams from one seed


class PairCache:
    """Stores the first pairs that fit and never evicts: with shuffled epochs no policy has a higher hit rate."""

    def __init__(self, images: PairedImages, max_bytes: int) -> None:
        self.images, self.max_bytes = images, max_bytes
        self.decoded_pairs: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.size_bytes = 0

    def fill(self) -> None:
        """Decode before training, so that corrupt files fail early and forked workers share one copy."""
        pairs, thread_count = self.images.pairs, min(torch.get_num_threads(), 16)
        chunk_size = 4 * thread_count
        with ThreadPoolExecutor(thread_count) as pool:
            for start in range(0, len(pairs), chunk_size):
                for index, arrays in enumerate(pool.map(self.images.load, pairs[start : start + chunk_size]), start):
                    if not self._store_if_fits(index, arrays):
                        return

    def _store_if_fits(self, index: int, images: tuple[ArrayOrTiledImage, ArrayOrTiledImage]) -> bool:
        worker, (low, high) = get_worker_info(), images
        size = self.size_bytes + low.nbytes + (0 if high is low else high.nbytes)
        if size > self.max_bytes // (worker.num_workers if worker else 1):
            return False
        low_array = low[:, :]
        self.decoded_pairs[index] = low_array, low_array if high is low else high[:, :]
        self.size_bytes = size
        return True

    def __getitem__(self, index: int) -> tuple[ArrayOrTiledImage, ArrayOrTiledImage]:
        if index not in self.decoded_pairs:
            images = self.images.open(self.images.pairs[index])
            if not self._store_if_fits(index, images):
                return images
        return self.decoded_pairs[index]

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker starts empty, and fills its part of `max_bytes` on demand."""
        return {**vars(self), "decoded_pairs": {}, "size_bytes": 0}


def find_source_images(options: DatasetOptions) -> PairedImages:
    """Return the pairs of the split that `options` select, including any held-out scenes."""
    scale = options.scale if options.dataroot_gt else 1
    return find_split(
        options.dataroot_lq, options.dataroot_gt, options.split, options.filename_tmpl, options.meta_info_file, scale
    )


class Source:
    """`options` has no `sources`, and `images` is its whole split. A val or test source keeps the held-out scenes."""

    def __init__(self, options: DatasetOptions, images: PairedImages) -> None:
        self.options, self.is_training = options, options.phase == "train"
        self.held_out_names = select_held_out_names(images, options.hold_out)
        pairs = [
            pair
            for pair in images.pairs
            if not self.held_out_names or (pair.name in self.held_out_names) != self.is_training
        ]
        self.images = dataclasses.replace(images, pairs=pairs)
        self.matches_targets = options.match_exposure and not options.synthesizes_targets
        targets = (
            MatchedImages(images.low, images.high, pairs, unmatched=images) if self.matches_targets else self.images
        )
        self.cache = PairCache(targets, int(options.cache_mb * 2**20) if self.is_training else 0)
        self._permutation = -1, np.empty(0, int)  # the most recent epoch, and its order

    def check_integrity(self, override_hint: str) -> set[tuple[int, ...]]:
        """Raise UserError for a missing, truncated, mismatched or swapped pair. Return the set of input sizes."""
        decoded_pairs = {} if self.matches_targets else self.cache.decoded_pairs  # matching hides a swap
        return check_pairs(self.images, decoded_pairs, self.options.allow_brighter, override_hint)

    @functools.cached_property
    def _photo_probabilities(self) -> np.ndarray:
        return compute_photo_probabilities(self.images)

    def select_pair_index(self, sample_index: int, rng: np.random.Generator) -> int:
        """Return the index in `images.pairs` for a sample of the dataset."""
        if not self.is_training:
            return sample_index
        pair_count = len(self.images.pairs)
        if self.options.synthesizes_targets:
            return int(rng.choice(pair_count, p=self._photo_probabilities))
        epoch, position = divmod(sample_index, pair_count)
        cached_epoch, order = self._permutation
        if cached_epoch != epoch:
            order = np.random.default_rng([self.options.seed, ORDER_STREAM, epoch]).permutation(pair_count)
            self._permutation = epoch, order
        return int(order[position])
