"""Attacks and scores images. Each image is decoded once, and each attacked input is made once for all networks."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError
from adllie_model.data.pairing import PairedImages
from adllie_model.evaluation.image_sets import enhance_for_scoring, prefetch_pairs, upload_8bit_image
from adllie_model.evaluation.scoring import Scorer, Scores, match_mean
from adllie_model.image_io.images import read_size
from adllie_model.image_io.pixels import crop_center
from adllie_model.inference.engine import Engine
from adllie_model.inference.transfer import upload_images, upload_tensor
from adllie_model.metrics.metric import Metric, SetMetric
from adllie_model.pds import PDS, Attack, compress_jpeg
from adllie_model.pds.pipeline import apply_sensor_noise, quantize
from adllie_model.pds.random import sample_normal
from adllie_model.runtime.progress import track_progress

Item = TypeVar("Item")
# By attack: the parameters that its strength sets.
_PARAMETER_NAMES = {
    "none": (),
    "shot": ("shot",),
    "read": ("read",),
    "shot_read": ("shot", "read"),
    "iso": ("iso",),
    "gaussian": ("gaussian_sigma",),
    "jpeg": ("jpeg_quality",),
}
_NEUTRAL_PARAMETERS = {"shot": 0.0, "read": 0.0, "gaussian_sigma": 0.0, "jpeg_quality": None}
DEFAULT_PDS = PDS()


class Condition(NamedTuple):
    """An attack at one strength."""

    attack: str
    strength: float

    def __str__(self) -> str:
        return "no attack" if self == UNATTACKED else f"{self.attack} {self.strength:.10g}"

    def get_parameters(self, pds: PDS) -> dict[str, float | None]:
        """An ISO stands for the k and sigma that the camera profile of `pds` has there."""
        parameters = _NEUTRAL_PARAMETERS | dict.fromkeys(_PARAMETER_NAMES[self.attack], self.strength)
        if self.attack == "iso":
            parameters["shot"], parameters["read"] = pds.noise_by_iso[int(self.strength)]
        return parameters


UNATTACKED = Condition("none", 0)


def list_conditions(strengths: Mapping[str, Iterable[float]]) -> list[Condition]:
    """Return `UNATTACKED`, which is strength 0 of every attack, then each attack from its weakest strength."""
    return [UNATTACKED] + [
        Condition(attack, strength)
        for attack, values in strengths.items()
        for strength in sorted(set(values) - {0}, reverse=attack == "jpeg")
    ]


def derive_image_seed(seed: int, name: str) -> int:
    """Return a 32-bit seed that does not depend on the other images of the set."""
    name_hash = zlib.crc32(name.encode(errors="surrogateescape"))
    return int(np.random.SeedSequence([seed, name_hash]).generate_state(1)[0])


def apply_condition(
    image: Tensor, condition: Condition, seed: int, levels: int = 255, pds: PDS = DEFAULT_PDS
) -> Tensor:
    """Attack (1, 3, H, W) in [0, 1], and round to multiples of 1 / `levels`.

    A seed gives the same camera and the same noise field at every strength, so that only the strength varies.
    """
    if condition == UNATTACKED:
        return image
    if condition.attack == "jpeg":
        return compress_jpeg(image, int(condition.strength))
    parameters = condition.get_parameters(pds)
    # Sampled on the host, as the argument checks would synchronize with the device.
    sampled = pds.attack(torch.empty(1), parameters["shot"], parameters["read"], seed)
    attack = Attack(*(upload_tensor(tensor, image.device) for tensor in sampled))
    if condition.attack == "gaussian":
        noise = condition.strength / 255 * sample_normal(attack.seed, *image.shape[1:])
        return quantize((image + noise).clamp(0, 1), levels)
    return apply_sensor_noise(image, attack, noise_only=True, levels=levels)


class _MeanMatchedMetric(Metric):
    def __init__(self, metric: Metric) -> None:
        self.metric, self.better = metric, metric.better

    @property
    def definition(self) -> str:
        return f"{self.metric.definition}, after scaling the image to its reference's mean"

    def __call__(self, image: Tensor, reference: Tensor) -> Tensor:
        return self.metric(match_mean(image, reference), reference)


def add_matched_metrics(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """Add `<key>_matched` for each per-image metric, so that one pass gives both scores."""
    keys = [key for key, metric in metrics.items() if not isinstance(metric, SetMetric)]
    return {**metrics, **{f"{key}_matched": _MeanMatchedMetric(metrics[key]) for key in keys}}


class SweepRun(NamedTuple):
    row: str
    seed: int


@dataclass(frozen=True)
class Robustness:
    """The result of a sweep."""

    scores: dict[str, dict[Condition, Scores]]  # by network name
    input_rms: dict[Condition, float]  # the mean over images of the attack's RMS change, in 8-bit levels
    seed: int
    image_seeds: dict[str, int]
    pds: PDS = DEFAULT_PDS
    runs: Mapping[str, SweepRun] = field(default_factory=dict)  # by name, for the networks of a training sweep

    @property
    def rows(self) -> dict[str, list[str]]:
        """The network names of each row. A network that is not in `runs` is a row by itself."""
        rows: dict[str, list[str]] = {}
        for name in self.scores:
            rows.setdefault(self.runs[name].row if name in self.runs else name, []).append(name)
        return rows

    def describe_sample(self) -> str:
        crop_size = self.first_scores.protocol["crop"]
        text = f"{len(self.image_seeds)} " + (f"center crops of {crop_size} pixels" if crop_size else "images")
        return f"{text} and each row's seeds" if self.runs else text

    def get_means(self, name: str, metric: str) -> dict[Condition, float]:
        return {condition: scores.mean[metric] for condition, scores in self.scores[name].items()}

    @property
    def first_scores(self) -> Scores:
        """Its metric names and protocol are those of all the scores."""
        return next(iter(self.scores.values()))[UNATTACKED]


class _Sample(NamedTuple):
    name: str
    condition: Condition
    reference: Tensor
    input_rms: Tensor

    def __str__(self) -> str:
        return f"{self.name} ({self.condition})"


def _split_stream(items: Iterator[Item], consumer_count: int) -> list[Iterator[Item]]:
    """Like `itertools.tee`, which would keep up to 57 consumed images in memory."""
    queues: list[deque[Item]] = [deque() for _ in range(consumer_count)]

    def iterate_queue(own_queue: deque[Item]) -> Iterator[Item]:
        while True:
            if not own_queue:
                if (item := next(items, None)) is None:
                    return
                for queue in queues:
                    queue.append(item)
            yield own_queue.popleft()

    return [iterate_queue(queue) for queue in queues]


def _crop_square(image: np.ndarray, size: int) -> np.ndarray:
    return np.ascontiguousarray(crop_center(image, size, size))


def _attack_pairs(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]],
    image_seeds: Mapping[str, int],
    conditions: Sequence[Condition],
    device: torch.device,
    pds: PDS,
) -> Iterator[tuple[_Sample, Tensor]]:
    for (name, seed), (low, high) in zip(image_seeds.items(), pairs, strict=True):
        image, reference = upload_images([low], device), upload_8bit_image(high, device)
        for condition in conditions:
            attacked = apply_condition(image, condition, seed, np.iinfo(low.dtype).max, pds)
            yield _Sample(name, condition, reference, 255 * (attacked - image).square().mean().sqrt()), attacked[0]


def _score_stream(
    name: str, engine: Engine, inputs: Iterator[tuple[_Sample, Tensor]], count: int, scorers: Mapping[Condition, Scorer]
) -> Iterator[_Sample]:
    try:
        for sample, result, noise_row in enhance_for_scoring(engine, inputs, count):
            scorers[sample.condition].add(sample.name, result, sample.reference, noise_row)
            yield sample
    except UserError as error:
        raise UserError(f"while scoring {name}: {error}") from error


def _check_pair_headers(images: PairedImages) -> None:
    """Raise UserError for a truncated or mismatched PNG or JPEG now, and not hours into the sweep."""
    for pair in images.pairs:
        low_path, high_path = images.low.root / pair.low, images.high.root / pair.high
        if low_path.suffix == high_path.suffix and read_size(low_path) != read_size(high_path):
            images.load(pair)


@torch.no_grad()
def measure_robustness(
    networks: Mapping[str, Backbone],
    images: PairedImages,
    conditions: Sequence[Condition],
    metrics: Mapping[str, Metric],
    device: torch.device,
    seed: int = 0,
    match_mean: bool = False,
    batch_pixels: int | None = None,
    pds: PDS = DEFAULT_PDS,
    crop_size: int | None = None,
) -> Robustness:
    """Score every network under every condition. The networks advance together, so only one batch is in memory."""
    _check_pair_headers(images)
    image_seeds = {pair.name: derive_image_seed(seed, pair.name) for pair in images.pairs}
    scorers = {name: {condition: Scorer(metrics, match_mean) for condition in conditions} for name in networks}
    rms_totals = {condition: torch.zeros((), dtype=torch.float64, device=device) for condition in conditions}
    input_count = len(images.pairs) * len(conditions)
    with prefetch_pairs(images, device) as pairs:
        if crop_size:
            pairs = ((_crop_square(low, crop_size), _crop_square(high, crop_size)) for low, high in pairs)
        inputs = _split_stream(_attack_pairs(pairs, image_seeds, conditions, device, pds), len(networks))
        streams = [
            _score_stream(name, Engine(network, device, batch_pixels=batch_pixels), stream, input_count, scorers[name])
            for (name, network), stream in zip(networks.items(), inputs, strict=True)
        ]
        for sample, *_ in track_progress(zip(*streams, strict=True), "Scoring", input_count):
            rms_totals[sample.condition] += sample.input_rms
    scores = {
        name: {key: scorer.finish(crop=crop_size) for key, scorer in row.items()} for name, row in scorers.items()
    }
    input_rms = {condition: total.item() / len(images.pairs) for condition, total in rms_totals.items()}
    return Robustness(scores, input_rms, seed, image_seeds, pds)
