"""Checks each `hold_out` block of a run against the data that its initial weights were trained on."""

import contextlib
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from basicsr.utils.registry import DATASET_REGISTRY

from adllie_arch.errors import UserError, format_truncated_list
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.plugin.builders import get_registry_entries
from adllie_model.training.data_record import DataRecord, build_data_record, find_trained_names, read_data_records

OVERLAP_SUFFIX = "_seen_in_training"
_PAIRING_KEYS = ("dataroot_lq", "dataroot_gt", "filename_tmpl", "meta_info_file", "scale", "phase")


def _open_dataset(options: Mapping[str, Any]) -> PDSPairedDataset | None:
    """Return a block's dataset, or None if its pairs cannot be listed."""
    dataset_class = get_registry_entries(DATASET_REGISTRY).get(str(options.get("type")))
    if isinstance(dataset_class, type) and issubclass(dataset_class, PDSPairedDataset):
        return dataset_class(options, preload=False)
    if options.get("type") == "PairedImageDataset":
        with contextlib.suppress(UserError):
            return PDSPairedDataset({key: options[key] for key in _PAIRING_KEYS if key in options}, preload=False)
    return None


def collect_data_records(opt: Mapping[str, Any], weight_paths: Iterable[str]) -> list[DataRecord]:
    """Return the records for this run's checkpoints: those of its initial weights, then those of its sources."""
    records = read_data_records(weight_paths)
    if (dataset := _open_dataset(opt["datasets"].get("train", {}))) is not None:
        records += [build_data_record(source.images) for source in dataset.sources if source.options.weight]
    return [record for index, record in enumerate(records) if record not in records[:index]]


def check_hold_out(opt: Mapping[str, Any], weight_paths: tuple[str, ...]) -> None:
    """Refuse a test on held-out scenes that the weights were trained on. In training, rename the validation set."""
    source = " with ".join(weight_paths)
    for key, options in opt["datasets"].items():
        if key == "train" or not options.get("hold_out") or (dataset := _open_dataset(options)) is None:
            continue
        records = read_data_records(weight_paths)
        names = find_trained_names(records, dataset.find_images(), dataset.sources[0].held_out_names)
        cause = f"{source} was trained on {format_truncated_list(names)}, which datasets.{key}.hold_out selects"
        if names and not opt["is_train"]:
            raise UserError(f"{cause}: lower hold_out to the training run's, or train again with this one")
        if names:
            options["name"] = options["name"].removesuffix(OVERLAP_SUFFIX) + OVERLAP_SUFFIX
            logging.getLogger(__name__).warning(f"{cause}, so its scores are labelled '{options['name']}'.")
        elif not records:
            logging.getLogger(__name__).warning(
                f"{source} does not record its training data: datasets.{key}.hold_out is unchecked."
            )
