"""Validates the `datasets` block of a run: its keys, its files, and the overlap of validation with training."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.utils.registry import DATASET_REGISTRY

from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset, check_split_overlap
from adllie_model.data.overlap import ImageList, find_shared_image
from adllie_model.data.source import Source
from adllie_model.data.storage import open_store
from adllie_model.host.detection import is_subclass
from adllie_model.options import look_up_entry
from adllie_model.plugin.builders import get_registry_entries
from adllie_model.plugin.hold_out import OVERLAP_SUFFIX


def _check_block_keys(opt: dict[str, Any]) -> None:
    phases = ("train", "val") if opt["is_train"] else ("val", "test")
    keys_by_name: dict[str, str] = {}
    for key, options in opt["datasets"].items():
        if options["phase"] == "train" and key != "train":
            remedy = "list its roots under datasets.train.sources"
            raise UserError(f"datasets.{key} is not supported, as a run has one training set: {remedy}")
        if options["phase"] not in phases:
            raise UserError(f"this runner cannot use datasets.{key}: name it {' or '.join(phases)}, or remove it")
        if key != "train" and (first_key := keys_by_name.setdefault(options["name"], key)) != key:
            cause = f"datasets.{first_key} and datasets.{key} are both named '{options['name']}'"
            raise UserError(f"{cause}, so their scores and images would overwrite each other: rename one")
    if opt["is_train"] and "train" not in opt["datasets"]:
        raise UserError("there is no datasets.train: pass a training option file")
    if not opt["datasets"]:
        raise UserError("there is no datasets.test or datasets.val: add one")


def _build_dataset(key: str, options: dict[str, Any]) -> PDSPairedDataset | PairedImageDataset | None:
    """Check a block's files. Return its dataset, if it is of a class whose images can be listed."""
    dataset_class = look_up_entry(options.get("type"), get_registry_entries(DATASET_REGISTRY), f"datasets.{key}.type")
    if is_subclass(dataset_class, PDSPairedDataset):
        dataset = dataset_class(options, preload=False)
        dataset.check_integrity()
        return dataset
    if dataset_class.__module__.startswith("basicsr."):
        for root in filter(None, (options.get("dataroot_lq"), options.get("dataroot_gt"))):
            if not Path(root).is_dir() or not any(Path(root).iterdir()):
                raise UserError(f"{root} is missing or empty: correct the path in datasets.{key}")
    if dataset_class is not PairedImageDataset:
        return None
    try:
        return dataset_class(copy.deepcopy(options))
    except KeyError as error:
        raise UserError(f"datasets.{key}.{error.args[0]} is missing: add it") from None
    except (AssertionError, ValueError, TypeError, OSError) as error:
        raise UserError(f"datasets.{key} cannot be read ({error}): correct it, or use PDSPairedDataset") from None


def _list_images(source: Source | PairedImageDataset, side: str) -> ImageList:
    """List the inputs (`side` is lq) or the references (gt)."""
    if isinstance(source, Source):
        images = source.images
        entries = [(pair.name, pair.low if side == "lq" else pair.high) for pair in images.pairs]
        return ImageList(images.low if side == "lq" else images.high, entries)
    store = open_store(source.opt[f"dataroot_{side}"])
    paths = [item[f"{side}_path"] for item in source.paths]
    addresses = set(paths) | {Path(os.path.relpath(path, store.root)).as_posix() for path in paths}
    return ImageList(store, [(name, address) for name, address in store.list_entries() if address in addresses])


def _list_sources(dataset: PDSPairedDataset | PairedImageDataset) -> list[Source | PairedImageDataset]:
    if isinstance(dataset, PDSPairedDataset):
        return [source for source in dataset.sources if source.options.weight]
    return [dataset]


def _find_training_image(
    dataset: PDSPairedDataset | PairedImageDataset, train: PDSPairedDataset | PairedImageDataset
) -> Path | None:
    """Return the path of an image of a validation set that is also in a source of `train`."""
    (validation,) = _list_sources(dataset)
    is_held_out = isinstance(validation, Source) and bool(validation.held_out_names)
    for source in _list_sources(train):
        has_inputs = all(not isinstance(entry, Source) or entry.options.dataroot_lq for entry in (validation, source))
        # Data sets reuse a reference for other inputs, which is an overlap only for a scene that must be unseen.
        for side in ("lq",) * has_inputs + ("gt",) * (is_held_out or not has_inputs):
            images = _list_images(validation, side)
            if (address := find_shared_image(images, _list_images(source, side))) is not None:
                return images.store.root / address
    return None


def _label_training_overlap(opt: dict[str, Any], datasets: dict[str, Any]) -> None:
    """Rename each validation set that contains a training image. Raise UserError if it must be independent."""
    train = datasets["train"]
    holds_out = isinstance(train, PDSPairedDataset) and any(source.held_out_names for source in train.sources)
    for index, key in enumerate(key for key in opt["datasets"] if key != "train"):
        if key not in datasets or (path := _find_training_image(datasets[key], train)) is None:
            continue
        options = opt["datasets"][key]
        cause = f"datasets.{key} contains training images, such as {path}"
        remedy = "use other images, or the training roots with the same `hold_out` in both blocks"
        if holds_out or (index == 0 and opt["logger"].get("keep_best")):
            raise UserError(f"{cause}, so it cannot measure generalization or select a checkpoint: {remedy}")
        options["name"] = options["name"].removesuffix(OVERLAP_SUFFIX) + OVERLAP_SUFFIX
        if opt["rank"] == 0:
            logging.getLogger(__name__).warning(f"{cause}, so its scores are labelled '{options['name']}': {remedy}.")


def validate_datasets(opt: dict[str, Any]) -> None:
    _check_block_keys(opt)
    built_datasets = {key: _build_dataset(key, options) for key, options in opt["datasets"].items()}
    datasets = {key: dataset for key, dataset in built_datasets.items() if dataset is not None}
    check_split_overlap({key: dataset for key, dataset in datasets.items() if isinstance(dataset, PDSPairedDataset)})
    if "train" in datasets:
        _label_training_overlap(opt, datasets)
