"""Adapts metrics in both directions: ours to BasicSR's calling convention, and registered functions to `Metric`."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from basicsr.utils.registry import METRIC_REGISTRY
from pydantic import NonNegativeInt
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_model.evaluation.scoring import Scorer
from adllie_model.metrics.metric import Metric, NotComputableError, SetMetric
from adllie_model.metrics.niqe import BLOCK_SIZE
from adllie_model.metrics.registry import METRIC_TYPES
from adllie_model.options import build_from_options, look_up_entry, parse_block, reject_unknown_keys, validate_value
from adllie_model.plugin.builders import get_registry_entries


def to_bgr(image: Tensor) -> np.ndarray:
    """Convert an RGB (3, H, W) tensor to BasicSR's BGR (H, W, 3) array."""
    return image.flip(0).permute(1, 2, 0).contiguous().cpu().numpy()


def from_bgr(array: np.ndarray) -> Tensor:
    """Return the image on the current CUDA device if the process already uses one, else on the CPU."""
    planes = torch.from_numpy(np.atleast_3d(array)[..., ::-1].transpose(2, 0, 1).copy()).expand(3, -1, -1)
    return planes.cuda() if torch.cuda.is_initialized() else planes


def _create_metric_function(type_name: str, metric_class: type[Metric]) -> Callable[..., float]:
    def calculate_score(img: Any, img2: Any = None, better: str | None = None, **options: Any) -> float:
        """Score BGR (H, W, 3) arrays on 0 to 255; NaN if undefined. A set metric takes two lists of arrays."""
        if not issubclass(metric_class, SetMetric):
            img, img2 = [img], [img2]
        elif img2 is None or np.ndim(img[0]) != 3 or len(img) != len(img2):
            remedy = "use model_type ADLLIEModel, or pass two equal lists of images"
            raise UserError(f"{type_name} scores a whole set: {remedy}")
        scorer = Scorer({type_name: build_from_options(metric_class, options, type_name)})
        for image, reference in zip(img, img2, strict=True):
            scorer.add(type_name, from_bgr(image), None if reference is None else from_bgr(reference))
        return scorer.finish().mean[type_name]

    calculate_score.__name__ = calculate_score.__qualname__ = type_name
    return calculate_score


METRIC_FUNCTIONS = {
    type_name: _create_metric_function(type_name, entry.load_class())
    for type_name, entry in METRIC_TYPES.items()
    if not entry.in_basicsr
}


class _FunctionMetric(Metric):
    """Wraps a function of BasicSR's registry, which takes arrays on the host."""

    def __init__(self, function: Callable[..., float], options: Mapping[str, Any], where: str) -> None:
        self.function, self.options, self.where = function, options, where
        parameter = inspect.signature(function).parameters.get("img2")
        self.needs_reference = parameter is not None and parameter.default is parameter.empty

    @property
    def definition(self) -> str:
        arguments = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.function.__module__}.{self.function.__name__}({arguments})"

    def __call__(self, image: Tensor, reference: Tensor | None) -> Tensor:
        arrays = {"img": to_bgr(image)} | ({} if reference is None else {"img2": to_bgr(reference)})
        try:
            return torch.tensor(float(self.function(**arrays, **self.options)), dtype=torch.float64)
        except np.linalg.LinAlgError as error:
            raise NotComputableError("too little texture") from error
        except Exception as error:
            raise UserError(f"{self.where} fails ({error!r}): correct or remove it") from error


def _build_basicsr_metric(
    type_name: str, function: Callable[..., float], options: dict[str, Any], where: str
) -> Metric:
    """Return our implementation if it matches BasicSR's function on a random pair, else that function.

    The call also validates the options now: the first validation may be hours away, and BasicSR ignores unknown keys.
    """
    reject_unknown_keys(options, inspect.signature(function).parameters.keys() - {"img", "img2", "kwargs"}, where)
    border = validate_value(NonNegativeInt, options.get("crop_border", 0), f"{where}.crop_border")
    wrapped = _FunctionMetric(function, options | {"crop_border": border}, where)
    shape = (2, 3, BLOCK_SIZE + 2 * border, 2 * BLOCK_SIZE + 2 * border)  # the minimum size of NIQE
    pair = torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    expected_score = wrapped(*pair)
    if type_name not in METRIC_TYPES:
        return wrapped
    # Some forks of BasicSR keep the name, and add options or change the definition.
    metric_class = METRIC_TYPES[type_name].load_class()
    wrapped.better = metric_class.better
    if not options.keys() <= inspect.signature(metric_class).parameters.keys():
        return wrapped
    metric = build_from_options(metric_class, options, where)
    return metric if math.isclose(metric(*pair), expected_score, rel_tol=0, abs_tol=metric.tolerance) else wrapped


def build_metric(options: Any, where: str) -> Metric:
    """Build the metric of one block of `val.metrics`."""
    options = parse_block(options, where)
    type_name = options.pop("type", None)
    function = look_up_entry(type_name, get_registry_entries(METRIC_REGISTRY), f"{where}.type")
    validate_value(Literal["higher", "lower"], options.pop("better", "higher"), f"{where}.better")
    if function is METRIC_FUNCTIONS.get(type_name):
        return build_from_options(METRIC_TYPES[type_name].load_class(), options, where)
    if function.__module__.startswith("basicsr."):
        return _build_basicsr_metric(type_name, function, options, where)
    return _FunctionMetric(function, {"crop_border": 0, **options}, where)
