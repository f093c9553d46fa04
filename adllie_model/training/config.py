"""The typed configuration of training. The field names are the keys of an option file."""

import itertools
from dataclasses import dataclass
from typing import Literal

from adllie_arch.errors import UserError
from adllie_model.options import Count, Decay, Fraction, Positive
from adllie_model.training.optimizer import OptimizerConfig
from adllie_model.training.schedule import MultiStepSchedule, Schedule

CONSTANT_SCHEDULE = MultiStepSchedule(milestones=())


@dataclass(frozen=True)
class MixingConfig:
    """The `train.mixing_augs` block."""

    mixup: bool = False  # blend the pairs of a batch
    mixup_beta: Positive = 1.2  # both parameters of the beta distribution of the blend
    use_identity: bool = False  # skip mixup for half of the batches
    relight: Fraction = 0.0  # the probability that an input is blended towards its reference, in a third fully
    darken: Fraction = 0.0  # the probability that an input is replaced by its reference, 3 to 40 times darker
    shuffle_colours: Fraction = 0.0  # the probability that a pair's R, G and B channels are permuted


@dataclass(frozen=True)
class ProgressiveConfig:
    """The phases of `datasets.train`, which reduce each loaded batch to fewer samples and smaller crops."""

    iters: tuple[Count, ...] = ()
    gt_sizes: tuple[Count, ...] = ()
    mini_batch_sizes: tuple[Count, ...] = ()

    def __post_init__(self) -> None:
        if not len(self.iters) == len(self.gt_sizes) == len(self.mini_batch_sizes):
            raise UserError("iters, gt_sizes and mini_batch_sizes differ in length: give one entry for each phase")

    def find_phase_index(self, iteration: int) -> int:
        """Return the phase of `iteration`, counted from 1. The last phase never ends."""
        return min(sum(end < iteration for end in itertools.accumulate(self.iters)), len(self.iters) - 1)


@dataclass(frozen=True)
class TrainingConfig:
    """The `train` block, without its losses."""

    total_iter: Count  # the number of updates
    optim_g: OptimizerConfig  # `type`, SOAP or a class of torch.optim, with `lr` and its own keywords
    scheduler: Schedule = CONSTANT_SCHEDULE  # by default constant, as it also is after the last period
    warmup_iter: int = -1  # the length of a linear warm-up
    ema_decay: Decay = 0.0  # 0 keeps no EMA
    grad_clip: Positive | None = None  # the largest global gradient norm, without the predictor and the meter
    mixing_augs: MixingConfig = MixingConfig()  # augmentations of each batch
    fast: Literal["auto"] | bool = "auto"  # bf16, compiling and a CUDA graph, as docs/speed.md describes
    accumulation_steps: Count = 1  # the number of micro-batches of batch_size_per_gpu in each update
    freeze: tuple[str, ...] | str | None = None  # globs on the keys or modules not to train; `!` negates one

    def compute_learning_rate(self, iteration: int) -> float:
        """Return the learning rate of `iteration`, counted from 1."""
        if iteration < self.warmup_iter:
            return self.optim_g.lr * iteration / self.warmup_iter
        return self.scheduler(self.optim_g.lr, iteration - 1, self.total_iter)
