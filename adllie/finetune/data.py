"""Detects pairs or clean photos under the user's directories, and splits them by scene."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from adllie.finetune.alignment import align_pairs
from adllie.finetune.recipe import RESTORATION_PDS, FinetuneSettings
from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.data.dataset import PairedDataset
from adllie_model.data.layouts import find_split_stores, reject_unknown_roles
from adllie_model.data.options import DatasetOptions
from adllie_model.data.pairing import PairedImages
from adllie_model.data.scenes import list_scenes
from adllie_model.data.source import find_source_images
from adllie_model.data.storage import open_store
from adllie_model.image_io.pixels import crop_center
from adllie_model.pds import PDS, AttackParameters
from adllie_model.pds.sampling import CameraSource, IsoSelection
from adllie_model.runtime.progress import track_progress

_MAX_HELD_OUT_SCENES, _SCENES_PER_HELD_OUT_SCENE = 12, 5
_MIN_CLEAN_LEVEL = 30  # of 255; the median of LOL-v1's inputs is 14, and that of its references 117
_SAMPLED_PHOTO_COUNT = 9
_MAX_IMAGE_COUNT, _MAX_SIDE = 16, 768  # they bound the time of a validation


@dataclass(frozen=True)
class DataRoots:
    """`root` is a data set, a directory of clean photos or, with `high`, a directory of inputs."""

    root: Path
    high: Path | None = None
    clean: bool = False  # use only the references, however dark they are
    allow_brighter: bool = False


class HeldOutImage(NamedTuple):
    """(3, H, W) tensors. `target` is what the network should return for `low`."""

    name: str
    low: Tensor
    target: Tensor


def _find_input_root(roots: DataRoots) -> str | None:
    """Return `dataroot_lq`, which is None for clean photos."""
    if roots.high:
        if roots.clean:
            raise UserError("--clean takes one directory of well-lit photos: omit HIGH, or omit --clean")
        return str(roots.root)
    if roots.clean:
        return None
    store = open_store(roots.root)
    if (sides := find_split_stores(store, "train")) is None:
        reject_unknown_roles(store)
    return str(roots.root) if sides and sides.low.list_entries() else None


def _reject_dark_photos(images: PairedImages) -> None:
    """Inputs without their references would otherwise be learnt as targets."""
    pairs = images.pairs[:: len(images.pairs) // _SAMPLED_PHOTO_COUNT + 1]
    if (level := np.median([images.high.read_thumbnail(pair.high).mean() for pair in pairs])) < _MIN_CLEAN_LEVEL:
        cause = f"{images.high.root} has no references, and its photos are dark (mean level {level:.0f} of 255)"
        raise UserError(f"{cause}: add the directory of references, or pass --clean if they are free of noise")


def _choose_hold_out(images: PairedImages, requested: int | None) -> int:
    limit = requested + 1 if requested else _MAX_HELD_OUT_SCENES * _SCENES_PER_HELD_OUT_SCENE
    scene_count = len(list_scenes(images, limit))
    if scene_count < 2:
        raise UserError(f"{images.high.root} shows only one scene, so none can be held out: add photos of another")
    if requested and requested >= scene_count:
        raise UserError(f"--hold-out is {requested} but {images.high.root} has only {scene_count} scenes: reduce it")
    return requested or max(scene_count // _SCENES_PER_HELD_OUT_SCENE, 1)


def open_datasets(
    roots: DataRoots,
    settings: FinetuneSettings,
    network: Backbone,
    camera: CameraSource = None,
    iso: IsoSelection = None,
) -> tuple[PairedDataset, PairedDataset]:
    """Return the training set and the held-out set. Both are from the training split, if the root has splits.

    `camera` and `iso` replace the recipe's ranges of noise.
    """
    options = DatasetOptions(
        _find_input_root(roots),
        str(roots.high or roots.root),
        gt_size=settings.crop_size,
        use_hflip=True,
        use_rot=True,
        allow_brighter=roots.allow_brighter,
        pds=RESTORATION_PDS if network.needs_tone_mapping else PDS(),
        camera=camera,
        iso=iso,
        match_exposure=network.needs_tone_mapping,
        resample_clean=False,  # the user's photos have the sharpness to adapt to
        seed=settings.seed,
        attack_on_device=True,
        frames=network.meters_exposure,
    )
    images = find_source_images(options)
    if options.dataroot_lq and images.low is images.high:
        raise UserError(f"the inputs and the references are both {roots.root}: pass two directories, or only one")
    if not options.dataroot_lq and not roots.clean:
        _reject_dark_photos(images)
    if options.dataroot_lq:
        images = aligned = align_pairs(images)
        if aligned.misaligned_names and (not images.pairs or len(list_scenes(images, 2)) < 2):
            cause = f"no shift aligns {format_truncated_list(aligned.misaligned_names)}, which leaves under two scenes"
            raise UserError(f"{cause}: take the pairs from a tripod, or pass --clean to use only the references")
    options = dataclasses.replace(options, hold_out=_choose_hold_out(images, settings.hold_out))
    # With a fixed seed, runs with different seeds are scored on the same synthesized inputs.
    held_out_options = dataclasses.replace(options, phase="val", seed=0, frames=False)
    training_set, held_out_set = (PairedDataset(block, False, images) for block in (options, held_out_options))
    training_set.check_integrity("pass --allow-brighter")
    return training_set, held_out_set


def select_evenly(count: int, limit: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, limit), dtype=int).tolist()


def load_held_out_images(dataset: PairedDataset, add_attacked: bool) -> list[HeldOutImage]:
    """Return the central crops of evenly spaced pairs of a val set.

    `add_attacked` repeats each real input under the input attack, as clean inputs do not show what a defence gains.
    """
    images = []
    for index in track_progress(select_evenly(len(dataset), _MAX_IMAGE_COUNT), "Loading held-out images"):
        pair = dataset.images.pairs[index]
        low, high = (crop_center(image, _MAX_SIDE, _MAX_SIDE) for image in dataset.images.load(pair))
        item = dataset.make_sample(index, low, high)
        images.append(HeldOutImage(pair.name, item["lq"], item["gt"]))
        if add_attacked and dataset.options.dataroot_lq:
            attacked = AttackParameters.from_batch(default_collate([item]), True).attack_input(item["lq"][None], 1)
            images.append(HeldOutImage(f"{pair.name} (attacked)", attacked[0], item["gt"]))
    return images
