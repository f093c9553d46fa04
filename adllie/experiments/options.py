"""Edits and compares the options of a run."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Options = dict[str, Any]
# These affect no file that a job writes. A constructor's keywords, in `network_g` or `train`, may have such a name.
IGNORED_KEYS = ("name", "logger", "imports", "num_worker_per_gpu", "cache_mb", "pin_memory", "pbar")
_UNSCORED_KEYS = (
    *(*IGNORED_KEYS, "manual_seed", "val_freq", "save_img", "suffix", "better"),
    *("io_backend", "use_shuffle", "persistent_workers", "prefetch_mode", "num_prefetch_queue"),
    *("experiments_root", "results_root", "models", "training_states", "log", "visualization"),
)
_TRAINING_ONLY_KEYS = ("gt_size", "batch_size_per_gpu", "use_hflip", "use_vflip", "use_rot")
PHASE_KEYS = {"gt_size": "gt_sizes", "batch_size_per_gpu": "mini_batch_sizes"}  # the phases reduce the loaded size


def _scale_lengths(lengths: Sequence[int], scale: float) -> list[int]:
    """Round the cumulative ends, not the lengths, so that the scaled phases still sum to the run's length."""
    ends = [0, *(round(end * scale) for end in itertools.accumulate(lengths))]
    return [max(end - start, 1) for start, end in itertools.pairwise(ends)]


def rescale_schedule(opt: Options, total_iter: int) -> None:
    """Scale every option that counts iterations to a run of `total_iter`, in place."""
    train, dataset = opt["train"], opt["datasets"]["train"]
    scale, train["total_iter"] = total_iter / train["total_iter"], total_iter
    scheduler = train.get("scheduler") or {}
    for key in scheduler.keys() & {"milestones", "restarts"}:
        scheduler[key] = [max(round(step * scale), min(step, 1)) for step in scheduler[key]]
    for options, key in ((scheduler, "periods"), (dataset, "iters")):
        if options.get(key):
            options[key] = _scale_lengths(options[key], scale)
    for options, key in ((scheduler, "T_max"), (train, "warmup_iter")):
        if (options.get(key) or 0) > 0:
            options[key] = max(round(options[key] * scale), 1)
    opt["logger"]["print_freq"] = min(opt["logger"]["print_freq"], max(total_iter // 10, 1))
    opt["logger"]["save_checkpoint_freq"] = min(opt["logger"]["save_checkpoint_freq"], max(total_iter // 5, 1))


def get_vgg_losses(opt: Options) -> list[Options]:
    losses = (block for block in opt.get("train", {}).values() if isinstance(block, dict))
    return [loss for loss in losses if loss.get("network") in ("vgg16", "vgg19")]


def _remove_keys(block: Options, *keys: str) -> None:
    for key in keys:
        block.pop(key, None)


def remove_inactive_keys(opt: Options) -> None:
    """Remove, in place, each key of validated options that another key overrides or disables."""
    train, dataset = opt["train"], opt["datasets"]["train"]
    _remove_keys(
        train, *(key for key, loss in train.items() if isinstance(loss, dict) and loss.get("loss_weight") == 0)
    )
    if not (mixing := train.get("mixing_augs") or {}).get("mixup"):
        _remove_keys(mixing, "mixup_beta", "use_identity")
    if (train.get("warmup_iter") or 0) <= 1:
        _remove_keys(train, "warmup_iter")
    if "milestones" in (scheduler := train.get("scheduler") or {}):
        scheduler["milestones"] = [step for step in scheduler["milestones"] if step < train["total_iter"]]
        if not scheduler["milestones"]:
            _remove_keys(scheduler, "gamma")
    for key, phases_key in PHASE_KEYS.items():
        if dataset.get(key) and dataset.get(phases_key):
            dataset[key] = min(dataset[key], max(dataset[phases_key]))
    for block in opt["datasets"].values():
        if block["type"] != "PDSPairedDataset":
            continue
        _remove_keys(block, "dataset_enlarge_ratio", *(() if block is dataset else _TRAINING_ONLY_KEYS))
        if block.get("use_rot"):
            _remove_keys(block, "use_vflip")
        if block.get("dataroot_lq") and not block.get("sources") and not block.get("input_attack"):
            _remove_keys(block.get("pds") or {}, "input_shot", "input_read")
            if block is not dataset or not (train.get("consist_opt") or train.get("metric_opt")):
                _remove_keys(block, "pds", "camera", "iso")


def flatten_options(block: Mapping[str, Any], prefix: str = "") -> Options:
    """Return the values by key path, such as train:optim_g:lr. Null and keys that affect no score are omitted."""
    flat: dict[str, Any] = {}
    for key, value in block.items():
        if value is not None and (key not in _UNSCORED_KEYS or prefix.startswith(("network_g:", "train:"))):
            flat |= flatten_options(value, f"{prefix}{key}:") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def describe_differences(options: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each flat option that is not as in `expected`. A removed block is listed by its type."""
    phrases = []
    for key in sorted({*options, *expected}):
        value, type_key = options.get(key), f"{key.rpartition(':')[0]}:type"
        has_other_type = key != type_key and options.get(type_key) != expected.get(type_key)
        if value != expected.get(key) and not (has_other_type and value is None):
            phrases.append(f"{key} = {value} (not {expected[key]})" if key in expected else f"{key} = {value}")
    return phrases
