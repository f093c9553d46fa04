"""The paired dataset. Each sample is a pure function of the seed and the sample index."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from adllie_arch.errors import UserError
from adllie_arch.exposure import sample_pixels
from adllie_model.data.options import DatasetOptions
from adllie_model.data.pairing import ArrayOrTiledImage, PairedImages
from adllie_model.data.source import SAMPLE_STREAM, Source, find_source_images
from adllie_model.data.targets import match_exposure, sample_photo_crop
from adllie_model.image_io.images import to_tensor
from adllie_model.image_io.pixels import get_max_value
from adllie_model.options import build_from_options
from adllie_model.pds import AttackParameters
from adllie_model.runtime.progress import track_progress

_FRAME_SIZE = 48
_MAX_THREAD_COUNT = 4  # each holds a decoded pair, which may take a gigabyte


class _Selection(NamedTuple):
    """The pair of a sample, and the generator of its remaining random choices."""

    source: Source
    pair_index: int
    rng: np.random.Generator


def _crop_square(image: ArrayOrTiledImage, size: int, position: np.ndarray, scale: int) -> np.ndarray:
    """Crop size * scale pixels at `position`, a (y, x) in [0, 1). A smaller image is padded by reflection."""
    crop_size = size * scale
    if min(image.shape[:2]) < crop_size:
        padding = [(0, max(crop_size - length, 0)) for length in image.shape[:2]]
        image = np.pad(image[:, :], [*padding, (0, 0)], "symmetric")
    top, left = (
        int(fraction * (length // scale - size + 1)) * scale
        for fraction, length in zip(position, image.shape, strict=False)
    )
    return image[top : top + crop_size, left : left + crop_size]


class PairedDataset(Dataset[dict[str, Any]]):
    """`len` is the pair count of all sources. In training any larger index is valid too.

    An item has `lq` and `gt` (float RGB in [0, 1]), their paths, its `name`, and `draws`, its attack parameters.
    A set without references has no `gt`. With `frames`, `lq_frame` and `gt_frame` subsample the uncropped images.
    `preload` fills the cache and checks the files. `images` replaces the pairs under the block's own roots.
    """

    def __init__(self, options: DatasetOptions, preload: bool = True, images: PairedImages | None = None) -> None:
        self.options, self._given_images = options, images
        self.is_training = self.options.phase == "train"
        blocks = options.list_sources()
        weights = np.array([block.weight for block in blocks])
        if not weights.any():
            raise UserError(f"datasets.{options.phase} has no source with a weight above 0: add one, or raise a weight")
        cumulative_weights = np.cumsum(weights / weights.max())
        self._source_thresholds = cumulative_weights[:-1] / cumulative_weights[-1]
        self.sources = [
            Source(
                block, self.find_images() if options.dataroot_gt and block is blocks[-1] else find_source_images(block)
            )
            for block in blocks
        ]
        self._synthesizes_targets = any(block.synthesizes_targets for block in blocks)
        if preload:
            for source in self.sources:
                if source.options.weight:
                    source.cache.fill()
            self.check_integrity()

    @property
    def images(self) -> PairedImages:
        """The pairs of a dataset with one source, as every val and test set is."""
        return self.sources[-1].images

    def find_images(self) -> PairedImages:
        """Return the pairs under the block's own roots, including any held-out scenes."""
        return self._given_images or find_source_images(self.options)

    def check_integrity(self, override_hint: str = "set `allow_brighter: true`") -> None:
        """Raise UserError now for a data error that training would reach hours later."""
        sizes = set().union(*(source.check_integrity(override_hint) for source in self.sources))
        if self.is_training and not self.options.gt_size and self.options.batch_size_per_gpu > 1 and len(sizes) > 1:
            raise UserError("images of several sizes cannot share a batch: set datasets.train.gt_size")

    def __len__(self) -> int:
        return sum(len(source.images.pairs) for source in self.sources)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[sample_index] for sample_index in range(len(self)))  # the default iterator would be infinite

    def __getitem__(self, sample_index: int) -> dict[str, Any]:
        selection = self._select_pair(sample_index)
        return self._make_item(selection, *selection.source.cache[selection.pair_index])

    def load_samples(self, sample_indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return `self[index]` for each index, decoding each pair only once, even if it does not fit the cache."""
        groups: dict[tuple[Source, int], dict[int, _Selection]] = defaultdict(dict)
        for sample_index in sample_indices:
            selection = self._select_pair(sample_index)
            groups[selection.source, selection.pair_index][sample_index] = selection

        def load_group(key: tuple[Source, int]) -> dict[int, dict[str, Any]]:
            low, high = key[0].cache[key[1]]
            return {index: self._make_item(selection, low, high) for index, selection in groups[key].items()}

        with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREAD_COUNT)) as pool:
            loaded = track_progress(pool.map(load_group, groups), "Loading images", len(groups))
            items = {index: item for group in loaded for index, item in group.items()}
        return [items[sample_index] for sample_index in sample_indices]

    def make_sample(self, sample_index: int, low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
        """Return `self[sample_index]` for the caller's pixels, such as a crop, instead of the decoded pair."""
        selection = self._select_pair(sample_index)
        return self._make_item(selection, low, match_exposure(low, high) if selection.source.matches_targets else high)

    def _select_pair(self, sample_index: int) -> _Selection:
        rng = np.random.default_rng([self.options.seed, SAMPLE_STREAM, sample_index])
        source_index = np.searchsorted(self._source_thresholds, rng.random(), "right") if len(self.sources) > 1 else 0
        source = self.sources[source_index]
        return _Selection(source, source.select_pair_index(sample_index, rng), rng)

    def _make_item(self, selection: _Selection, low: ArrayOrTiledImage, high: ArrayOrTiledImage) -> dict[str, Any]:
        source, pair_index, rng = selection
        options, pds = source.options, self.options.pds
        if options.synthesizes_targets and options.resample_clean and self.is_training:
            low = high = sample_photo_crop(high, options.gt_size or 0, rng)
        item = self._make_tensors(source, low, high, rng)
        is_synthetic = options.synthesizes_targets if self._synthesizes_targets else None
        item |= pds.sample_draws(rng, get_max_value(low.dtype), is_synthetic)
        if "lq" not in item:  # separate parameters, so that dark supervision gets a second example
            darken_image = self._unpack_draws(pds.sample_draws(rng, get_max_value(high.dtype))).darken_image
            item |= {"lq" + key[2:]: darken_image(item[key][None])[0] for key in ("gt", "gt_frame") if key in item}
        if (options.input_attack or self._synthesizes_targets) and not (self.is_training and options.attack_on_device):
            self._degrade_item(item)
        if options.mean:
            mean, std = (torch.tensor(values)[:, None, None] for values in (options.mean, options.std))
            item.update({key: (item[key] - mean) / std for key in ("lq", "gt") if key in item})
        images = source.images
        pair = images.pairs[pair_index]
        paths = {"lq_path": str(images.low.root / pair.low)}
        if "gt" in item:
            paths["gt_path"] = str(images.high.root / pair.high)
        return {**item, **paths, "name": pair.name}

    def _unpack_draws(self, item: Mapping[str, Tensor]) -> AttackParameters:
        return AttackParameters.from_batch({key: item[key][None] for key in item}, self.options.pds.physical)

    def _degrade_item(self, item: dict[str, Tensor]) -> None:
        """Do on the host what ADLLIEModel does on the device."""
        image, reference = self._unpack_draws(item).degrade_pair(
            item["lq"][None], item.get("gt", item["lq"])[None], self.options.input_attack or 0
        )
        item["lq"], item["attacked"] = image[0], torch.tensor(True)  # so that the model does not attack it again
        if "gt" in item:
            item["gt"] = reference[0]

    def _make_tensors(
        self, source: Source, low: ArrayOrTiledImage, high: ArrayOrTiledImage, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """Return the item's images, randomly cropped and flipped in training."""
        options = source.options
        size, position, (hflip, vflip, transpose) = None, np.zeros(2), (False, False, False)
        if self.is_training:
            size, position = options.gt_size, rng.random(2)
            enabled = (
                options.use_hflip,
                options.use_rot or options.use_vflip,
                options.use_rot and bool(size or low.shape[0] == low.shape[1]),
            )
            hflip, vflip, transpose = (rng.random(3) < 0.5) & enabled

        def crop_and_flip(image: ArrayOrTiledImage, scale: int) -> Tensor:
            pixels = _crop_square(image, size // options.scale, position, scale) if size else image[:, :]
            pixels = pixels[:: -1 if vflip else 1, :: -1 if hflip else 1]
            return to_tensor(pixels.swapaxes(0, 1) if transpose else pixels)

        item = {"lq": crop_and_flip(low, 1)} if options.dataroot_lq or options.synthesizes_targets else {}
        if options.dataroot_gt:
            item["gt"] = item["lq"].clone() if item and high is low else crop_and_flip(high, options.scale)
        if options.frames:
            for key, image in (("lq", low), ("gt", high)):
                if key in item:
                    item[f"{key}_frame"] = to_tensor(sample_pixels(image[:, :], _FRAME_SIZE))
        if options.other_references and self.is_training:
            others = rng.integers(len(source.images.pairs), size=options.other_references)
            item["others"] = torch.stack(
                [crop_and_flip(source.cache[int(index)][1], options.scale) for index in others]
            )
        return item


class PDSPairedDataset(PairedDataset):
    """`PairedDataset` with BasicSR's calling convention: it takes a dataset block, and exposes it as `opt`."""

    def __init__(self, opt: Mapping[str, Any], preload: bool = True) -> None:
        self.opt = opt
        block_name = f"datasets.{opt.get('phase', 'train')}"
        roots = dict.fromkeys(("dataroot_lq", "dataroot_gt")) if opt.get("sources") and "dataroot_gt" not in opt else {}
        options = self.translate_options({**roots, **opt})
        super().__init__(build_from_options(DatasetOptions, options, block_name), preload)

    def translate_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """A subclass overrides this to map another project's keys to those of `DatasetOptions`."""
        return options


def check_split_overlap(datasets: Mapping[str, PairedDataset]) -> None:
    """Raise UserError if a run's datasets, which are built independently, disagree on the held-out scenes."""
    if (train := datasets.get("train")) is None:
        return
    for key, other in datasets.items():
        if other is train:
            continue
        if other.options.hold_out and all(other.sources[0].held_out_names != s.held_out_names for s in train.sources):
            counts = " or ".join(sorted({str(source.options.hold_out) for source in train.sources}))
            remedy = f"use the roots and the hold_out ({counts}) of datasets.train"
            raise UserError(f"datasets.{key} holds out different scenes than training: {remedy}")
        reference_paths = other.images.list_reference_paths()
        for source in train.sources:
            if source.held_out_names and reference_paths & source.images.list_reference_paths():
                remedy = f"add `hold_out: {source.options.hold_out}` to it"
                raise UserError(f"datasets.{key} contains training images: {remedy}")
