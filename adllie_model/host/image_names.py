"""Gives each image that `SRModel` saves a distinct name. It takes the name from the file name in `lq_path`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.single_image_dataset import SingleImageDataset
from basicsr.models.sr_model import SRModel
from torch.utils.data import default_collate

from adllie_model.data.dataset import PDSPairedDataset


def _list_input_paths(dataset: Any) -> list[str]:
    if isinstance(dataset, PDSPairedDataset):
        return [str(dataset.images.low.root / pair.low) for pair in dataset.images.pairs]
    if isinstance(dataset, SingleImageDataset):
        return dataset.paths
    return [item["lq_path"] for item in dataset.paths] if isinstance(dataset, PairedImageDataset) else []


def _assign_names(paths: list[str], prefix: str) -> dict[str, str]:
    """Return a distinct name for each path: its stem or, if stems repeat, its directories and stem joined by `_`."""
    names = [Path(path).stem for path in paths]
    if len({name.casefold() for name in names}) < len(names):
        common_length = len(Path(os.path.commonpath([Path(path).parent for path in paths])).parts)
        names = ["_".join(Path(path).with_suffix("").parts[common_length:]) for path in paths]
    names_by_path, used_names = {}, set()
    for path, name in zip(paths, names, strict=True):
        while name.casefold() in used_names:
            name += "_"
        used_names.add(name.casefold())
        names_by_path[path] = prefix + name
    return names_by_path


def _collate_renamed(names: dict[str, str], items: list[dict[str, Any]]) -> Any:
    for item in items:
        path = Path(item["lq_path"])
        if names[item["lq_path"]] != path.stem:
            item["lq_path"] = str(path.with_stem(names[item["lq_path"]]))
    return default_collate(items)


def build_model(original_function: Callable[..., Any], opt: dict[str, Any]) -> Any:
    """Replaces the runners' `build_model`."""
    model = original_function(opt)
    if not isinstance(model, SRModel) or not (opt.get("val") or {}).get("save_img"):
        return model
    original_validation = model.validation
    shares_directory = opt["is_train"] and len(opt["datasets"]) > 2  # in training, all validation sets use one

    def run_validation(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prefix = f"{dataloader.dataset.opt['name']}_" if shares_directory else ""
        if names := _assign_names(_list_input_paths(dataloader.dataset), prefix):
            dataloader.collate_fn = functools.partial(_collate_renamed, names)
        return original_validation(dataloader, *args, **kwargs)

    model.validation = run_validation
    return model
