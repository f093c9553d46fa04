"""Converts BasicSR's `opt` into the typed configs and objects of the lower layers, using BasicSR's registries."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY
from torch import nn

from adllie_arch import registry as network_registry
from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError, suggest_alternative, summarize_error
from adllie_model.losses import AMDLoss, NoiseConsistencyLoss
from adllie_model.losses.reconstruction import PredictionLoss, adapt_loss
from adllie_model.losses.reference_free import ReferenceFreeLoss
from adllie_model.options import (
    Count,
    Fraction,
    build_by_type,
    build_from_options,
    look_up_entry,
    parse_block,
    reject_unknown_keys,
    validate_keywords,
    validate_value,
)
from adllie_model.pds import PDS
from adllie_model.training.batch import BatchPlanner
from adllie_model.training.config import CONSTANT_SCHEDULE, ProgressiveConfig, TrainingConfig
from adllie_model.training.objective import LossTerm, Objective
from adllie_model.training.retention import CheckpointManager
from adllie_model.training.schedule import SCHEDULES
from adllie_model.training.weights import InitialWeightsConfig

_LOG_KEYS = {"pixel_opt": "l_pix", "perceptual_opt": "l_percep"}  # as under SRModel
_PAPER_LOSSES = {"consist_opt": NoiseConsistencyLoss, "metric_opt": AMDLoss}
_WEIGHTS_KEY = "pretrain_network_g"
_PATH_KEYS = (
    *(_WEIGHTS_KEY, "param_key_g", "strict_load_g", "resume_state", "ignore_resume_networks"),
    *("experiments_root", "results_root", "models", "training_states", "log", "visualization"),  # set by BasicSR
)


def get_registry_entries(registry: Any) -> dict[str, Any]:
    """Return a BasicSR registry's entries. As in its own lookup, the suffix `_basicsr` is optional."""
    entries = dict(iter(registry))
    without_suffix = {name.removesuffix("_basicsr"): entry for name, entry in entries.items()}
    return {**getattr(registry, "fallback_entries", {}), **without_suffix, **entries}


def _get_basicsr_architectures() -> dict[str, Any]:
    return {name: entry for name, entry in get_registry_entries(ARCH_REGISTRY).items() if entry is not build_defended}


def _get_network_factories() -> dict[str, Any]:
    """In an option file, a name in BasicSR's registry takes precedence, as it does under BasicSR's own models."""
    return network_registry.get_network_factories() | _get_basicsr_architectures()


def _parse_network_block(options: Any, key_path: str) -> dict[str, Any]:
    options = parse_block(options, key_path)
    name = options.pop("type", None)
    try:
        factory = look_up_entry(name, _get_network_factories(), f"{key_path}.type")
    except UserError as error:
        remedy = "for your own network, list the module that calls register_network under imports"
        raise UserError(f"{error} ({remedy})") from None
    nested = {}
    if factory is network_registry.Defended:
        nested["network"] = _parse_network_block(options.pop("network", None), f"{key_path}.network")
    selection = {"main_output": options.pop("main_output")} if "main_output" in options else {}
    return {"type": name, **nested, **selection, **validate_keywords(factory, options, key_path, nested.keys())}


def parse_network_options(opt: Mapping[str, Any]) -> dict[str, Any]:
    """Return `network_g`, validated and converted to the constructor's types: a quoted "no" becomes False."""
    return _parse_network_block(opt.get("network_g"), "network_g")


def build_network(opt: Mapping[str, Any]) -> Backbone:
    config = parse_network_options(opt)
    try:
        return network_registry.build_network(config, _get_network_factories())
    except UserError as error:
        raise UserError(f"network_g: {error}") from error.__cause__


def build_defended(**options: Any) -> Backbone:
    """The entry `Defended` of BasicSR's registry, where `network` is an option block instead of a module."""
    return build_network({"network_g": {"type": "Defended", **options}})


network_registry.add_network_source(_get_basicsr_architectures)


def is_loss_key(key: str) -> bool:
    """Return True if this key of the `train` block configures a loss."""
    return key.endswith("_opt")


def build_training_config(opt: Mapping[str, Any]) -> TrainingConfig:
    options = {key: value for key, value in parse_block(opt.get("train"), "train").items() if not is_loss_key(key)}
    reject_unknown_keys(
        options, [*(entry.name for entry in fields(TrainingConfig)), *_LOG_KEYS, *_PAPER_LOSSES], "train"
    )
    scheduler = options.pop("scheduler", None)
    schedule = build_by_type(SCHEDULES, scheduler, "train.scheduler") if scheduler else CONSTANT_SCHEDULE
    return build_from_options(TrainingConfig, options, "train", scheduler=schedule)


def get_accumulation_steps(opt: Mapping[str, Any]) -> int:
    """Return the number of micro-batches in each loaded batch."""
    value = parse_block(opt.get("train"), "train").get("accumulation_steps", 1)
    return validate_value(Count, value, "train.accumulation_steps")


def _get_training_dataset(opt: Mapping[str, Any]) -> Mapping[str, Any]:
    return opt.get("datasets", {}).get("train", {})


def _build_pds(opt: Mapping[str, Any]) -> PDS:
    dataset = _get_training_dataset(opt)
    pds = build_from_options(PDS, dataset.get("pds"), "datasets.train.pds")
    camera_keys = {key: dataset.get(key) for key in ("camera", "iso")}
    return build_from_options(pds.replace_camera, camera_keys, "datasets.train")


def build_batch_planner(opt: Mapping[str, Any]) -> BatchPlanner:
    dataset, mixing = _get_training_dataset(opt), build_training_config(opt).mixing_augs
    for key in ("relight", "darken"):
        if getattr(mixing, key) and dataset.get("scale", 1) != 1:
            raise UserError(f"train.mixing_augs.{key} requires scale 1, got {dataset['scale']}: set it to 0")
    phases = {entry.name: dataset[entry.name] for entry in fields(ProgressiveConfig) if dataset.get(entry.name)}
    return BatchPlanner(
        mixing,
        build_from_options(ProgressiveConfig, phases, "datasets.train"),
        _build_pds(opt),
        crop_size=dataset.get("gt_size"),
        seed=opt.get("manual_seed") or 0,
        rank=opt.get("rank", 0),
        accumulation_steps=get_accumulation_steps(opt),
    )


def _build_loss(key: str, options: dict[str, Any]) -> nn.Module:
    losses = get_registry_entries(LOSS_REGISTRY)
    factory = losses.get(str(options.get("type")))
    for paper_key, loss_class in _PAPER_LOSSES.items():
        if isinstance(factory, type) and (key == paper_key) != issubclass(factory, loss_class):
            remedy = f"{loss_class.__name__} and train.{paper_key} go together"
            raise UserError(f"train.{key} cannot have the type {options['type']}: {remedy}")
    try:
        return build_by_type(losses, options, f"train.{key}")
    except UserError:
        raise
    except (ValueError, TypeError, NotImplementedError, AssertionError) as error:  # a third-party constructor
        raise UserError(f"train.{key} is invalid ({summarize_error(error)}): correct its options") from error


def _check_side_outputs(key: str, names: set[str], network: Backbone) -> None:
    if names:
        with torch.no_grad():  # on a copy, as the call updates batch statistics
            outputs = copy.deepcopy(network).cpu().train().outputs(torch.zeros(2, 3, 16, 16))
        if missing_names := names - outputs.keys():
            raise UserError(f"train.{key} needs the output '{min(missing_names)}', which network_g lacks: remove it")


def _check_reference_free(opt: Mapping[str, Any], network: Backbone, loss_keys: Sequence[str]) -> None:
    """Raise UserError if anything reads a reference. `loss_keys` are the losses that do."""
    mixing = parse_block(opt["train"].get("mixing_augs"), "train.mixing_augs")
    keys = [f"train.{key}" for key in loss_keys]
    keys += [f"train.mixing_augs.{key}" for key in ("relight", "darken") if mixing.get(key)]
    if network.meters_exposure:
        keys.append("network_g.meter")
    if keys:
        raise UserError(f"datasets.train.dataroot_gt is empty: set it, or remove {', '.join(keys)}")


def _build_loss_term(key: str, options: dict[str, Any], network: Backbone, dataset: Mapping[str, Any]) -> LossTerm:
    output = options.pop("output", "image")
    loss = _build_loss(key, options)
    if isinstance(loss, ReferenceFreeLoss):
        if output != "image":
            raise UserError(f"train.{key}.output does not apply to {type(loss).__name__}: remove it")
        _check_side_outputs(key, set(loss.argument_names) - {"image", "lq"}, network)
        return LossTerm(loss)
    try:
        term = LossTerm(adapt_loss(loss), output if isinstance(output, list) else [output])
    except UserError as error:
        raise UserError(f"train.{key}: {error}") from None
    target_names = list(network.targets(*torch.zeros(2, 1, 3, 8, 8)))
    if unknown := [name for name in term.output_names if name not in target_names]:
        remedy = suggest_alternative(str(unknown[0]), target_names)
        raise UserError(f"train.{key}.output cannot be '{unknown[0]}' for this network: {remedy}")
    if "others" in term.batch_keys and not dataset.get("other_references"):
        raise UserError(f"train.{key} requires additional references: set datasets.train.other_references to 2")
    return term


def build_objective(opt: Mapping[str, Any], network: Backbone) -> Objective:
    dataset = _get_training_dataset(opt)
    terms: dict[str, LossTerm] = {}
    paper_losses: dict[str, Any] = {}
    for key in filter(is_loss_key, opt["train"]):
        options = parse_block(opt["train"][key], f"train.{key}")
        if not options or options.get("loss_weight") == 0:  # not built, so that it loads no VGG weights
            continue
        if key in _PAPER_LOSSES:
            paper_losses[key] = _build_loss(key, options)
        else:
            terms[key] = _build_loss_term(key, options, network, dataset)
    if dataset.get("dataroot_lq") and not dataset.get("dataroot_gt", True):
        keys = [key for key, term in terms.items() if not isinstance(term.loss, ReferenceFreeLoss | PredictionLoss)]
        _check_reference_free(opt, network, [*keys, *paper_losses])
    return Objective(
        network,
        {_LOG_KEYS.get(key, "l_" + key.removesuffix("_opt")): term for key, term in terms.items()},
        paper_losses.get("consist_opt"),
        paper_losses.get("metric_opt"),
        validate_value(Fraction | None, dataset.get("input_attack"), "datasets.train.input_attack"),
        _build_pds(opt).physical,
    )


def build_initial_weights_config(opt: Mapping[str, Any]) -> InitialWeightsConfig | None:
    """Return the files of `path.pretrain_network_g` and `path.pretrain_network_g_*`, or None if there are none."""
    options = opt["path"]
    extra_keys = [key for key in options if key.startswith(_WEIGHTS_KEY + "_")]
    # For a misspelled key, BasicSR would create a directory and train from scratch.
    reject_unknown_keys((key for key in options if key not in extra_keys), _PATH_KEYS, "path")
    keys = [_WEIGHTS_KEY] if options.get("resume_state") else [_WEIGHTS_KEY, *extra_keys]
    paths = tuple(str(options[key]) for key in keys if options.get(key))
    if not paths:
        if not opt["is_train"]:
            raise UserError(
                f"path.{_WEIGHTS_KEY} is not set, so random weights would be tested: set it to a checkpoint"
            )
        return None
    return InitialWeightsConfig(paths, options.get("param_key_g") or None, opt["is_train"], parse_network_options(opt))


def build_checkpoint_manager(opt: Mapping[str, Any]) -> CheckpointManager:
    return CheckpointManager(Path(opt["path"]["models"]), Path(opt["path"]["training_states"]))
