"""The host side of a step: batch-level augmentations, each a pure function of the seed, iteration and rank."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from adllie_arch.exposure import apply_gain
from adllie_model.pds import PDS
from adllie_model.pds.pipeline import quantize
from adllie_model.pds.sampling import DRAW_KEYS
from adllie_model.training.config import MixingConfig, ProgressiveConfig

Batch = dict[str, Tensor]
_KeyPairs = Sequence[tuple[str, str]]
_RANDOM_STREAM = 2  # the data set uses streams 0 and 1
_PAIR_KEYS = ("lq", "gt"), ("lq_frame", "gt_frame")
_MIN_DARKENING, _MAX_DARKENING = 3, 40  # the inverse gain of the `darken` augmentation


@dataclass(frozen=True)
class BatchPlanner:
    """Converts a loader's batch into the tensors of one step."""

    mixing: MixingConfig = field(default_factory=MixingConfig)
    progressive: ProgressiveConfig = field(default_factory=ProgressiveConfig)
    pds: PDS = field(default_factory=PDS)  # samples the attacks if the data set does not
    crop_size: int | None = None  # of the loaded references; None if they are not cropped
    seed: int = 0
    rank: int = 0
    accumulation_steps: int = 1  # `mini_batch_sizes` are those of one micro-batch

    def __call__(self, data: Mapping[str, Any], iteration: int) -> Batch:
        rng = np.random.default_rng([self.seed, _RANDOM_STREAM, iteration, self.rank])
        data = {"gt": data["lq"], **data}  # `build_objective` ensures that no loss reads a missing reference
        pair_keys = [pair for pair in _PAIR_KEYS if pair[0] in data]
        keys = (*itertools.chain(*pair_keys), "others", *DRAW_KEYS, "attacked")
        batch = {key: data[key] for key in keys if key in data}
        if "draws" not in batch:  # supports any paired data set
            batch |= default_collate([self.pds.sample_draws(rng) for _ in batch["lq"]])
        if self.progressive.iters:
            batch = self._crop_to_phase(batch, self.progressive.find_phase_index(iteration), rng)
        if self.mixing.mixup:
            self._sample_mixup(batch, rng)
        if self.mixing.darken:
            self._darken_inputs(batch, pair_keys, rng)
        if self.mixing.relight:
            self._relight_inputs(batch, pair_keys, rng)
        if self.mixing.shuffle_colours:
            self._permute_channels(batch, pair_keys, rng)
        return batch

    def _crop_to_phase(self, batch: Batch, phase_index: int, rng: np.random.Generator) -> Batch:
        # Samples arrive shuffled, so a prefix is a random subset.
        sample_count = self.progressive.mini_batch_sizes[phase_index] * self.accumulation_steps
        batch = {key: value[:sample_count] for key, value in batch.items()}
        scale = batch["gt"].shape[-1] // batch["lq"].shape[-1]
        size = self.progressive.gt_sizes[phase_index] // scale
        loaded_size = min((self.crop_size or 2**31) // scale, *batch["lq"].shape[2:])
        if size < loaded_size:
            top, left = rng.integers(loaded_size - size, size=2)
            for key in batch.keys() & {"lq", "gt", "others"}:
                factor = 1 if key == "lq" else scale
                batch[key] = batch[key][
                    ..., factor * top : factor * (top + size), factor * left : factor * (left + size)
                ]
        return batch

    def _sample_mixup(self, batch: Batch, rng: np.random.Generator) -> None:
        """Only sample the parameters: `apply_mixup` blends on the device."""
        is_skipped = self.mixing.use_identity and rng.random() < 0.5
        weight = 0.0 if is_skipped else rng.beta(self.mixing.mixup_beta, self.mixing.mixup_beta)
        batch["mixup_indices"] = torch.from_numpy(rng.permutation(len(batch["lq"])))
        batch["mixup_weight"] = torch.tensor(weight, dtype=torch.float32)

    def _darken_inputs(self, batch: Batch, pair_keys: _KeyPairs, rng: np.random.Generator) -> None:
        """Synthesize inputs without the clipped, tinted shadows of the training set's camera."""
        selector, strength, white_level = torch.from_numpy(rng.random((3, len(batch["lq"]), 1, 1, 1), dtype=np.float32))
        log_gain = math.log(_MIN_DARKENING) + strength.flatten() * math.log(_MAX_DARKENING / _MIN_DARKENING)
        for input_key, reference_key in pair_keys:  # half keep their saturated highlights, like lamps at night
            darkened = apply_gain(batch[reference_key] * (0.8 + 0.4 * white_level).clamp_max(1), -log_gain)
            batch[input_key] = torch.where(selector < self.mixing.darken, quantize(darkened, 255), batch[input_key])

    def _relight_inputs(self, batch: Batch, pair_keys: _KeyPairs, rng: np.random.Generator) -> None:
        selector, weight = rng.random((2, len(batch["lq"]), 1, 1, 1), dtype=np.float32)
        # A third get weight 1, which trains the network to leave a well-exposed photo unchanged.
        weight = np.minimum(1.5 * weight, 1) ** 2 * (selector < self.mixing.relight)
        for input_key, reference_key in pair_keys:
            inputs = batch[input_key]
            batch[input_key] = inputs.lerp(batch[reference_key], torch.from_numpy(weight).to(inputs.device))

    def _permute_channels(self, batch: Batch, pair_keys: _KeyPairs, rng: np.random.Generator) -> None:
        """LOL has so little green and magenta that a short run would desaturate them."""
        sample_count = len(batch["lq"])
        identity = np.tile(np.arange(3), (sample_count, 1))
        is_selected = rng.random((sample_count, 1)) < self.mixing.shuffle_colours
        orders = np.where(is_selected, rng.permuted(identity, axis=1), identity)
        for key in itertools.chain(*pair_keys):
            batch[key] = batch[key][np.arange(sample_count)[:, None], orders]


def apply_mixup(batch: Batch, key: str) -> Tensor:
    """Blend each image of `batch[key]` with another. A weight of 0 disables mixup, so the step needs no branch."""
    images = batch[key]
    return images.lerp(images[batch["mixup_indices"]], batch["mixup_weight"]) if "mixup_indices" in batch else images


def split_batch(batch: Batch, count: int) -> list[Batch]:
    """Return at most `count` micro-batches. Mixup is applied first, as it blends samples of different micro-batches."""
    if count == 1:
        return [batch]
    batch = batch | {key: apply_mixup(batch, key) for key in itertools.chain(*_PAIR_KEYS) if key in batch}
    chunks = {key: value.tensor_split(count) for key, value in batch.items() if not key.startswith("mixup_")}
    return [{key: parts[index] for key, parts in chunks.items()} for index in range(min(count, len(batch["lq"])))]
