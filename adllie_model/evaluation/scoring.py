"""Scores a stream of images. Only the scores are kept, and they stay on their device until the end."""

import math
import statistics
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adllie_model.image_io.images import to_array, to_tensor
from adllie_model.inference.engine import unpack_noise_row
from adllie_model.metrics.fidelity import compute_luma
from adllie_model.metrics.metric import Metric, NotComputableError, SetMetric

WHOLE_SET = "the set"  # replaces the image name in `not_computed`, for a set metric


def convert_to_8bit_range(image: Tensor, rounded: bool = True) -> Tensor:
    """Convert an image from [0, 1] to the 0 to 255 that metrics expect, clipped as in a saved file."""
    levels = 255 * image.float().clamp(0, 1)
    return levels.round_().to(torch.uint8) if rounded else levels


def match_mean(image: Tensor, reference: Tensor) -> Tensor:
    """Scale `image` to the mean luma of `reference`, then clip at 255. An all-zero image is unchanged."""
    image_mean, target_mean = (compute_luma(tensor).mean(dtype=torch.float64) for tensor in (image, reference))
    scaled = (image.float() * torch.where(image_mean > 0, target_mean / image_mean, 1)).clamp_(0, 255)
    return scaled if image.is_floating_point() else scaled.round_().to(image.dtype)


def apply_self_ensemble(enhance: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    """Return the mean output over the eight flips and 90-degree rotations of a batch."""

    def enhance_view(flip_axes: list[int], rotation_count: int) -> Tensor:
        return (
            enhance(image.flip(flip_axes).rot90(rotation_count, (2, 3))).rot90(-rotation_count, (2, 3)).flip(flip_axes)
        )

    views = (enhance_view(flip_axes, rotation_count) for flip_axes in ([], [3]) for rotation_count in range(4))
    return sum(views, start=next(views)) / 8


@dataclass(frozen=True)
class Scores:
    """NaN marks a score that could not be computed. Means exclude those scores."""

    mean: dict[str, float]
    images: dict[str, dict[str, float]]  # without set metrics
    not_computed: dict[str, dict[str, str]]  # by metric, then by image: the reason
    protocol: dict[str, Any]
    noise: dict[str, dict[str, Any]] = field(default_factory=dict)  # by image: the network's estimate and gate weights


class Scorer:
    def __init__(self, metrics: Mapping[str, Metric], match_mean: bool = False) -> None:
        self.metrics, self.match_mean = metrics, match_mean
        self.has_matched_mean = False
        self.name_counts: Counter[str] = Counter()
        self.rows: dict[str, dict[str, Any]] = {}
        self.noise_rows: dict[str, Tensor | list[float]] = {}
        self.reasons: dict[str, dict[str, str]] = {key: {} for key in metrics}
        self.checksums: dict[str, list[int]] = {}

    def record_checksum(self, role: str, image: np.ndarray | Tensor) -> None:
        """Record a host image's 8-bit pixels under `role`, inputs or references: a path would not identify them."""
        if isinstance(image, Tensor) or image.dtype != np.uint8:
            image = to_array(image if isinstance(image, Tensor) else to_tensor(image))
        self.checksums.setdefault(role, []).append(zlib.crc32(np.ascontiguousarray(image).data))

    @torch.no_grad()
    def add(self, name: str, image: Tensor, reference: Tensor | None = None, noise_row: Tensor | None = None) -> None:
        """Score RGB (3, H, W) on 0 to 255. `noise_row` is from `compute_noise_row`."""
        self.name_counts[name] += 1
        if self.name_counts[name] > 1:  # BasicSR's datasets may repeat a name
            name = f"{name} #{self.name_counts[name]}"
        if self.match_mean and reference is not None:
            image, self.has_matched_mean = match_mean(image, reference), True
        if noise_row is not None:
            self.noise_rows[name] = noise_row.tolist() if noise_row.is_cpu else noise_row
        row = self.rows[name] = {}
        for key, metric in self.metrics.items():
            try:
                if metric.needs_reference and reference is None:
                    raise NotComputableError("no reference")
                value = metric(image, reference)
                # Small tensors that outlive large ones would fragment the host's heap.
                row[key] = value.item() if value.is_cpu and value.ndim == 0 else value
            except NotComputableError as reason:
                self.reasons[key][name] = str(reason)

    def finish(self, self_ensemble: bool = False, rounded: bool = True, **sources: Any) -> Scores:
        """Wait for the scores. The arguments are only recorded in `Scores.protocol`."""
        images: dict[str, dict[str, float]] = {name: {} for name in self.rows}
        mean = {}
        for key, metric in self.metrics.items():
            if isinstance(metric, SetMetric):
                mean[key] = self._aggregate_set_metric(key, metric)
                continue
            for name, row in self.rows.items():
                images[name][key] = float(row.get(key, math.nan))
                if math.isnan(images[name][key]):
                    self.reasons[key].setdefault(name, "undefined")
            computed = [row[key] for name, row in images.items() if name not in self.reasons[key]]
            mean[key] = statistics.fmean(computed) if computed else math.nan
        settings = {
            "metrics": {key: metric.definition for key, metric in self.metrics.items()},
            "better": {key: metric.better for key, metric in self.metrics.items()},
            "rounded_to_8_bits": rounded,
            "match_mean": self.has_matched_mean,
            "self_ensemble": self_ensemble,
            "checksums": {role: self._combine_checksums(values) for role, values in self.checksums.items()},
        }
        not_computed = {key: reasons for key, reasons in self.reasons.items() if reasons}
        noise = {name: unpack_noise_row(row) for name, row in self.noise_rows.items()}
        return Scores(mean, images, not_computed, settings | sources, noise)

    def _combine_checksums(self, checksums: list[int]) -> str:
        """Sort by image name, as data set classes differ in their order."""
        ordered = [checksum for _, checksum in sorted(zip(self.rows, checksums, strict=False))]
        return f"{zlib.crc32(repr(ordered).encode()):08x}"

    def _aggregate_set_metric(self, key: str, metric: SetMetric) -> float:
        try:
            return (
                math.nan if self.reasons[key] else metric.aggregate_features([row[key] for row in self.rows.values()])
            )
        except NotComputableError as reason:
            self.reasons[key][WHOLE_SET] = str(reason)
            return math.nan
