"""Reduces a run's options to the values that affect its scores, so that rows can be compared."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from adllie.ablation.option_blocks import IGNORED_KEYS, Options
from adllie_model.host.dependency import import_basicsr

_RUNNER_KEYS = ("manual_seed", "imports", "pin_memory", "persistent_workers", "prefetch_mode", "num_prefetch_queue")
_UNSCORED_KEYS = ("val_freq", "save_img", "suffix", "better", "io_backend", "use_shuffle")
_OUTPUT_PATH_KEYS = ("experiments_root", "results_root", "models", "training_states", "log", "visualization")
_TRAINING_ONLY_KEYS = ("gt_size", "batch_size_per_gpu", "use_hflip", "use_vflip", "use_rot", "dataset_enlarge_ratio")
_ADLLIE_MODEL_KEYS = ("model_type", "scale", "num_gpu", "datasets", "network_g", "path", "train", "val")


def flatten_options(block: Mapping[str, Any], prefix: str = "") -> Options:
    """Return the values by key path, such as train:optim_g:lr. Null and keys that affect no score are omitted."""
    flat = {}
    for key, value in block.items():
        is_ignored = key in (*IGNORED_KEYS, *_RUNNER_KEYS, *_UNSCORED_KEYS) and not prefix.startswith("network_g:")
        if value is not None and not is_ignored:
            flat |= flatten_options(value, f"{prefix}{key}:") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _remove_keys(block: Options, keys: Iterable[str]) -> None:
    for key in keys:
        block.pop(key, None)


def _remove_inactive_dataset_keys(dataset: Options, train: Options) -> None:
    for key, phases_key in (("gt_size", "gt_sizes"), ("batch_size_per_gpu", "mini_batch_sizes")):
        if dataset.get(key) and dataset.get(phases_key):  # the phases reduce what is loaded
            dataset[key] = min(dataset[key], max(dataset[phases_key]))
    if dataset.get("type") != "PDSPairedDataset":
        return
    _remove_keys(
        dataset, ["dataset_enlarge_ratio", "use_vflip"] if dataset.get("use_rot") else ["dataset_enlarge_ratio"]
    )
    if dataset.get("dataroot_lq") and not dataset.get("sources") and not dataset.get("input_attack"):
        _remove_keys(dataset.get("pds") or {}, ["input_shot", "input_read"])
        if not train.get("consist_opt") and not train.get("metric_opt"):
            _remove_keys(dataset, ["pds", "camera", "iso"])


def _remove_inactive_training_keys(train: Options) -> None:
    _remove_keys(train, [key for key, loss in train.items() if isinstance(loss, dict) and loss.get("loss_weight") == 0])
    if not (mixing := train.get("mixing_augs") or {}).get("mixup"):
        _remove_keys(mixing, ["mixup_beta", "use_identity"])
    if (train.get("warmup_iter") or 0) <= 1:
        _remove_keys(train, ["warmup_iter"])
    if "milestones" in (scheduler := train.get("scheduler") or {}):
        scheduler["milestones"] = [step for step in scheduler["milestones"] if step < train["total_iter"]]
        if not scheduler["milestones"]:
            _remove_keys(scheduler, ["gamma"])


def compute_effective_options(checked_opt: Options) -> Options:
    """Return flat options with every default. A key that another one overrides or disables has its default too."""
    import_basicsr()
    from adllie_model.plugin.defaults import fill_defaults  # it imports BasicSR

    opt = copy.deepcopy(dict(checked_opt))
    _remove_inactive_training_keys(opt["train"])
    for key, dataset in opt["datasets"].items():
        if key == "train":
            _remove_inactive_dataset_keys(dataset, opt["train"])
        elif dataset["type"] == "PDSPairedDataset":
            _remove_keys(dataset, _TRAINING_ONLY_KEYS)
    _remove_keys(opt["path"], _OUTPUT_PATH_KEYS)
    opt = fill_defaults(opt)
    return flatten_options(
        {key: opt.get(key) for key in _ADLLIE_MODEL_KEYS} if opt["model_type"] == "ADLLIEModel" else opt
    )
