"""The metric registry: each metric's class, its `type` in option files and its short names on the command line.

`adllie --help` reads the names, so the classes, and with them torch, are imported on first use.
"""

import importlib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adllie_model.metrics.metric import Metric


@dataclass(frozen=True)
class MetricType:
    class_path: str  # relative to this package
    presets: Mapping[str, Mapping[str, Any]]  # the options of each short name
    in_basicsr: bool = False  # BasicSR registers an equivalent function under the same type

    def load_class(self) -> "type[Metric]":
        module_name, class_name = self.class_path.split(".")
        return getattr(importlib.import_module(f"{__package__}.{module_name}"), class_name)


METRIC_TYPES = {
    "calculate_psnr": MetricType("fidelity.PSNR", {"psnr": {}, "psnr_y": {"test_y_channel": True}}, in_basicsr=True),
    "calculate_ssim_luma": MetricType("fidelity.LumaSSIM", {"ssim": {}}),
    "calculate_ssim": MetricType(
        "fidelity.SSIM", {"ssim_rgb": {}, "ssim_y": {"test_y_channel": True}}, in_basicsr=True
    ),
    "calculate_lpips": MetricType("learned.LPIPS", {"lpips": {"net": "alex"}, "lpips_vgg": {"net": "vgg"}}),
    "calculate_fid": MetricType("learned.FID", {"fid": {}}),
    "calculate_niqe": MetricType("niqe.NIQE", {"niqe": {"convert_to": "gray"}}, in_basicsr=True),
    "calculate_brisque": MetricType("learned.BRISQUE", {"brisque": {}}),
    "calculate_pi": MetricType("learned.PI", {"pi": {}}),
    "calculate_pyiqa": MetricType("learned.PyiqaMetric", {}),
}
_TYPE_BY_NAME = {name: type_name for type_name, entry in METRIC_TYPES.items() for name in entry.presets}
METRIC_NAMES = tuple(_TYPE_BY_NAME)
PYIQA_PREFIX = "pyiqa:"  # followed by any name of pyiqa's, it is a short name too


def get_metric_class(name: str) -> "type[Metric]":
    """Return the class of the metric with this short name."""
    return METRIC_TYPES[get_metric_options(name)["type"]].load_class()


def get_metric_options(name: str) -> dict[str, Any]:
    """Return the `val.metrics` block that is equivalent to a short name."""
    if name.startswith(PYIQA_PREFIX):
        return {"type": "calculate_pyiqa", "metric": name.removeprefix(PYIQA_PREFIX)}
    type_name = _TYPE_BY_NAME[name]
    return {"type": type_name, **METRIC_TYPES[type_name].presets[name]}


def requires_reference(name: str) -> bool:
    """Return `needs_reference` of the metric with this short name, without loading its weights."""
    if not name.startswith(PYIQA_PREFIX):
        return get_metric_class(name).needs_reference
    from adllie_model.metrics.learned import get_pyiqa_config

    return get_pyiqa_config(name.removeprefix(PYIQA_PREFIX))["metric_mode"] == "FR"


def build_metrics(names: Iterable[str], weight_files: Mapping[str, str]) -> "dict[str, Metric]":
    """Build metrics by short name. `weight_files` maps a name to a local file that replaces the download."""
    from adllie_arch.errors import UserError

    options = {name: {key: value for key, value in get_metric_options(name).items() if key != "type"} for name in names}
    for name, path in weight_files.items():
        if name not in options or "weights" not in inspect.signature(get_metric_class(name)).parameters:
            raise UserError(f"{name} is not among the metrics, or has no weights: remove --metric-weights {name}=...")
        options[name]["weights"] = path
    return {name: get_metric_class(name)(**keywords) for name, keywords in options.items()}
