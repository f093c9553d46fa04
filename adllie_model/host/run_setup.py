"""Completes and validates the options of a run that uses adllie, before the run writes any file."""

from pathlib import Path
from typing import Any

import torch
from basicsr.models.sr_model import SRModel
from basicsr.utils import set_random_seed
from basicsr.utils.registry import ARCH_REGISTRY, DATASET_REGISTRY, LOSS_REGISTRY, MODEL_REGISTRY

from adllie_arch.checkpoint_file import read_file, verify_checksums
from adllie_arch.errors import UserError, suggest_alternative
from adllie_arch.registry import get_network_factories
from adllie_arch.weights import resolve_weights_path
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.host.dataset_checks import validate_datasets
from adllie_model.host.detection import is_subclass, resolve_model_class, resolve_type
from adllie_model.host.wandb_logger import validate_wandb_options
from adllie_model.losses import AMDLoss, NoiseConsistencyLoss
from adllie_model.options import is_adllie_component, look_up_entry, parse_block
from adllie_model.plugin.builders import build_network, get_registry_entries, parse_network_options
from adllie_model.plugin.hold_out import check_hold_out
from adllie_model.plugin.model import ADLLIEModel
from adllie_model.runtime.device import has_usable_cuda

_BLOCK_KEYS = {
    "train": ("total_iter", "warmup_iter", "ema_decay", "grad_clip", "fast", "consist_opt", "metric_opt"),
    "datasets:train": ("hold_out", "input_attack", "batch_size_per_gpu", "dataroot_lq", "dataroot_gt"),
    "path": ("pretrain_network_g", "resume_state"),
    "val": ("val_freq", "save_img"),
    "logger": ("save_checkpoint_freq", "keep_checkpoints", "keep_best", "use_tb_logger"),
}
_RUNNER_KEYS = (("train", "total_iter"), ("logger", "print_freq"), ("logger", "save_checkpoint_freq"))
_METRICS_WITH_CROP_BORDER = ("calculate_psnr", "calculate_ssim", "calculate_niqe")
_SRMODEL_KEYS = (("train", "optim_g"), ("train", "scheduler"))


def look_up_model_class(opt: dict[str, Any]) -> Any:
    if opt.get("model_type") is None:
        raise UserError("model_type is missing: add `model_type: ADLLIEModel`")
    return look_up_entry(opt["model_type"], get_registry_entries(MODEL_REGISTRY), "model_type")


def _relocate_outputs(opt: dict[str, Any], root_path: str, output_directory: str | None) -> None:
    """Move the output paths from BasicSR's `root_path` to `output_directory` or the current directory."""
    directory_name = "experiments" if opt["is_train"] else "results"
    old_root = Path(root_path, directory_name)
    new_root = Path(output_directory or directory_name).expanduser().absolute()
    for key in (f"{directory_name}_root", "models", "training_states", "log", "visualization"):
        if key in opt["path"] and Path(opt["path"][key]).is_relative_to(old_root):
            opt["path"][key] = str(new_root / Path(opt["path"][key]).relative_to(old_root))


def reject_inputs_in_run_directory(option_path: str, opt: dict[str, Any]) -> None:
    """Raise UserError if the option file or the weights are in the run directory, which a new run renames."""
    run_directory = Path(opt["path"]["experiments_root"]).resolve()
    weights = [path for key, path in opt["path"].items() if key.startswith("pretrain_network") and path]
    for path in (option_path, *weights):
        if Path(path).resolve().is_relative_to(run_directory):
            raise UserError(
                f"{path} is in the run directory, which a new run renames: change name or pass --auto_resume"
            )


def _prepare_other_model(opt: dict[str, Any]) -> None:
    """Set the keys that BasicSR's runners and `SRModel` read without a default, some only hours later."""
    for key, path in opt["path"].items():
        if path and key.startswith("pretrain_network"):  # BasicSR's models pass it to torch.load
            opt["path"][key] = str(resolve_weights_path(path))
    if not opt["is_train"]:
        opt["datasets"].pop("train", None)  # a training file serves for testing too
        opt["val"] = {"save_img": True, "suffix": None} | opt.get("val", {})
    else:
        opt["logger"].setdefault("use_tb_logger", False)
        if "val" in opt:
            opt["val"] = {"save_img": False, "val_freq": opt["logger"].get("save_checkpoint_freq")} | opt["val"]
    for name, metric in parse_block(opt.get("val", {}).get("metrics"), "val.metrics").items():
        if parse_block(metric, f"val.metrics.{name}").get("type") in _METRICS_WITH_CROP_BORDER:
            opt["val"]["metrics"][name].setdefault("crop_border", 0)


def _check_parameter_key(weights_path: str, key: str | None) -> None:
    """Raise UserError for a missing entry other than the EMA: `SRModel` would load `params` instead."""
    if key not in (None, "params", "params_ema") and key not in (content := read_file(weights_path)):
        remedy = suggest_alternative(str(key), set(map(str, content)) - {"adllie"})
        raise UserError(f"{weights_path} has no weights under path.param_key_g '{key}': {remedy}")


def _check_other_model(opt: dict[str, Any]) -> None:
    is_srmodel = resolve_model_class(opt) is SRModel
    for block, key in (*_RUNNER_KEYS, *_SRMODEL_KEYS * is_srmodel) if opt["is_train"] else ():
        if opt[block].get(key) is None:
            raise UserError(f"{block}.{key} is missing, and {opt['model_type']} has no default: add it")
    if is_srmodel and not opt["path"].get("pretrain_network_g") and not opt["is_train"]:
        raise UserError("path.pretrain_network_g is not set, so random weights would be tested: set it to a checkpoint")
    for key, path in opt["path"].items():
        if path and key.startswith("pretrain_network"):
            if Path(path).is_file():
                verify_checksums(Path(path))  # BasicSR's models call torch.load, which does not
            elif is_srmodel and key == "pretrain_network_g":
                raise UserError(f"there is no file {path}: correct path.{key}")
    if (weights_path := opt["path"].get("pretrain_network_g")) and Path(weights_path).is_file():
        check_hold_out(opt, (weights_path,))
        if is_srmodel:
            _check_parameter_key(weights_path, opt["path"].get("param_key_g"))
    architecture = resolve_type(ARCH_REGISTRY, opt.get("network_g"))
    network_type = str(parse_block(opt.get("network_g"), "network_g").get("type"))
    if is_srmodel and architecture is None and network_type in get_network_factories():
        raise UserError(f"SRModel cannot build {network_type}, as BasicSR's registry lacks it: use ADLLIEModel")
    if is_adllie_component(architecture):
        build_network(opt)


def apply_run_defaults(opt: dict[str, Any], root_path: str, output_directory: str | None) -> None:
    """Complete the parsed options in place. `output_directory` is the configured parent of the run directory."""
    _relocate_outputs(opt, root_path, output_directory)
    model_class = look_up_model_class(opt)
    is_adllie_model = is_subclass(model_class, ADLLIEModel)
    if is_adllie_model:
        model_class.prepare(opt)
    else:
        _prepare_other_model(opt)
    if opt["num_gpu"] and not has_usable_cuda():
        raise UserError(f"num_gpu is {opt['num_gpu']} but PyTorch finds no usable GPU: set it to auto")
    if opt["dist"]:  # without manual_seed each rank has chosen its own
        seed = [opt["manual_seed"]]
        torch.distributed.broadcast_object_list(seed)
        opt["manual_seed"] = seed[0]
    for options in opt["datasets"].values():
        options.setdefault("scale", 1)
        if options["phase"] == "train" and is_subclass(resolve_type(DATASET_REGISTRY, options), PDSPairedDataset):
            if options.get("iters") and not is_adllie_model:
                raise UserError("datasets.train.iters needs model_type ADLLIEModel: change that, or remove the phases")
            options["attack_on_device"] = is_adllie_model
            options["frames"] = is_adllie_model and bool(parse_network_options(opt).get("meter"))
            options.setdefault("batch_size_per_gpu", 1)
            options.setdefault("pin_memory", opt["num_gpu"] > 0)
            # The runner iterates its loader twice. A prefetch thread is redundant, and deadlocks persistent workers.
            options["persistent_workers"] = bool(options.setdefault("num_worker_per_gpu", 0))
            if options.get("prefetch_mode") == "cpu":
                options["prefetch_mode"] = None


def _reject_misplaced_keys(opt: dict[str, Any]) -> None:
    """Raise UserError for a block's key at the top level, unless the block has the same value, as through an alias."""
    for block, keys in _BLOCK_KEYS.items():
        options = opt["datasets"].get("train") if block == "datasets:train" else opt.get(block)
        for key in keys:
            if key in opt and isinstance(options, dict) and options.get(key) != opt[key]:
                raise UserError(f"{key} is at the top level: indent it under {block}, or override {block}:{key}")


def validate_run(opt: dict[str, Any]) -> None:
    """Build and discard every component, so that errors occur before the runner renames an earlier run."""
    validate_datasets(opt)
    is_adllie_model = is_subclass(resolve_model_class(opt), ADLLIEModel)
    _reject_misplaced_keys(opt)
    for key, loss in parse_block(opt.get("train"), "train").items():
        if not is_adllie_model and resolve_type(LOSS_REGISTRY, loss) in (AMDLoss, NoiseConsistencyLoss):
            raise UserError(f"{opt['model_type']} would ignore train.{key}: set model_type to ADLLIEModel")
    if is_adllie_model:
        resolve_model_class(opt).check(opt)
    else:
        _check_other_model(opt)
    if opt["is_train"]:
        validate_wandb_options(opt)
    set_random_seed(opt["manual_seed"] + opt["rank"])  # again, because the checks consumed random numbers
