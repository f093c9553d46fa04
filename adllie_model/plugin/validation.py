"""Converts the `val` block and `logger.keep_best` of BasicSR's `opt` into typed objects."""

from collections.abc import Mapping
from typing import Any

from basicsr.utils import get_root_logger

from adllie_arch.errors import UserError
from adllie_model.evaluation.validator import RunInfo, ValidationOptions, Validator
from adllie_model.options import build_from_options, look_up_entry, parse_block
from adllie_model.plugin.metrics import build_metric
from adllie_model.training.retention import BestScoreConfig


def _log_info(message: str) -> None:
    get_root_logger().info(message)  # fetched late, as the first call fixes the logger's handlers


def build_validator(opt: Mapping[str, Any]) -> Validator:
    """Also sets each metric's `better` in `opt`, so that omitting it cannot select the worst checkpoint as the best."""
    options = build_from_options(ValidationOptions, opt.get("val"), "val")
    metrics = {name: build_metric(keys, f"val.metrics.{name}") for name, keys in (options.metrics or {}).items()}
    for name, metric in metrics.items():
        opt["val"]["metrics"][name].setdefault("better", metric.better)
    paths = opt.get("path", {})
    run = RunInfo(
        is_train=opt.get("is_train", False),
        visualization_directory=paths.get("visualization"),
        results_directory=paths.get("results_root"),
        weights_path=paths.get("pretrain_network_g"),
    )
    return Validator(options, metrics, run, _log_info)


def find_validation_dataset(opt: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the options of the first validation set, which `logger.keep_best` applies to."""
    return next((options for options in opt["datasets"].values() if options["phase"] == "val"), None)


def build_best_score_config(opt: Mapping[str, Any]) -> BestScoreConfig | None:
    """Return the config of `logger.keep_best`, or None if it is unset. Call `build_validator` first."""
    if not (metric_name := opt.get("logger", {}).get("keep_best")):
        return None
    metrics, dataset = parse_block(opt["val"].get("metrics"), "val.metrics"), find_validation_dataset(opt)
    if not metrics or dataset is None:
        raise UserError("logger.keep_best requires datasets.val and val.metrics: add them, or remove it")
    lower_is_better = look_up_entry(metric_name, metrics, "logger.keep_best")["better"] == "lower"
    return BestScoreConfig(metric_name, dataset["name"], lower_is_better)
