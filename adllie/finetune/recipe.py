"""Chooses the schedule and the losses of a fine-tuning run from its length and its network."""

from dataclasses import dataclass

from torch import nn

from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError
from adllie_model.losses import NoiseConsistencyLoss, RelativeLoss, SSIMLoss
from adllie_model.pds import PDS
from adllie_model.pds.output_stage import OutputStage
from adllie_model.pds.scene import Scene
from adllie_model.runtime.acceleration import MIN_COMPILED_STEPS
from adllie_model.training.config import OptimizerConfig, TrainingConfig
from adllie_model.training.objective import LossTerm, Objective
from adllie_model.training.schedule import CosineSchedule

_SHORT_RUN_STEPS, _SHORT_RUN_RATE = 20, 6e-4
_MAX_WARM_UP_STEPS, _MAX_EMA_STEPS = 300, 500
_MAX_VALIDATION_COUNT, _MIN_VALIDATION_INTERVAL = 10, 50
_ATTACK_PROBABILITY, _DEFEND_ATTACK_PROBABILITY = 0.25, 0.5
_MIN_CROP_SIZE = 16
MAX_LOADED_PIXELS = 2**25  # of the crops in memory at once, which take 0.8 GB

# The `pds` block of options/train_default.yml, so that the default model keeps the range of noise that it removes.
RESTORATION_PDS = PDS(
    red_gain=(1.3, 2.4),
    blue_gain=(1.5, 2.8),
    shot=(3e-5, 1e-2),
    dark_scale=(0.02, 1.0),
    dark_shot=(1e-6, 3e-3),
    scene=Scene(
        illumination=0.8,
        mean_level=(6, 170),
        noise=0.93,
        snr=(2, 30),
        raw=0.3,
        chroma_blotches=0.4,
        crushed_shadows=0.25,
    ),
    output=OutputStage(correlated_noise=0.8, tone_curve=0.4, quantization=0.9, jpeg=0.75, jpeg_quality=(60, 98)),
)


@dataclass(frozen=True)
class FinetuneSettings:
    """What the user may choose. None selects a value from the data or from `steps`."""

    steps: int
    batch_size: int
    crop_size: int
    learning_rate: float | None = None
    hold_out: int | None = None
    seed: int = 0
    defend: bool = False  # train only the defence

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not 0 < self.learning_rate <= 1:
            raise UserError(f"--learning-rate must be above 0 and at most 1, got {self.learning_rate:g}")
        if self.crop_size < _MIN_CROP_SIZE:
            raise UserError(f"--crop-size must be at least {_MIN_CROP_SIZE}, got {self.crop_size}")
        if self.batch_size * self.crop_size**2 > MAX_LOADED_PIXELS:
            cause = f"a batch of {self.batch_size} crops of {self.crop_size} pixels square exceeds 32 megapixels"
            raise UserError(f"{cause}: lower --batch-size or --crop-size")
        if self.seed >= 2**32:
            raise UserError(f"--seed must be below 2^32, got {self.seed}")


def choose_training_config(settings: FinetuneSettings, network: Backbone, has_inputs: bool = True) -> TrainingConfig:
    """The warm-up and the EMA each span a tenth of the run, and a longer run has a lower peak rate."""
    steps = settings.steps
    rate = _SHORT_RUN_RATE * min(_SHORT_RUN_STEPS / steps, 1) ** 0.25
    if network.needs_tone_mapping:
        rate /= 2 if has_inputs else 10  # it has no exposure error, and was already trained on the synthetic noise
    return TrainingConfig(
        total_iter=steps,
        optim_g=OptimizerConfig("Adam", settings.learning_rate or rate, betas=(0.9, 0.99)),
        scheduler=CosineSchedule(),
        warmup_iter=min(steps // 10, _MAX_WARM_UP_STEPS),
        ema_decay=1 - 1 / min(max(steps / 10, 2), _MAX_EMA_STEPS),
        grad_clip=1.0,
        freeze=("*", "!defence") if settings.defend else None,
        fast="auto" if steps >= MIN_COMPILED_STEPS else False,
    )


def list_validation_steps(steps: int) -> list[int]:
    """Return evenly spaced steps, the last of which is `steps`."""
    count = min(max(steps // _MIN_VALIDATION_INTERVAL, 1), _MAX_VALIDATION_COUNT)
    return [steps * (index + 1) // count for index in range(count)]


def build_finetune_objective(network: Backbone, defend: bool) -> Objective:
    """Return losses that need no download, so there is no AMD. A defence keeps its attack and its predictor's loss."""
    if network.needs_tone_mapping:
        terms = {"l_pix": LossTerm(RelativeLoss())}
    else:
        terms = {"l_pix": LossTerm(nn.L1Loss()), "l_ssim": LossTerm(SSIMLoss(0.5))}
    consistency = NoiseConsistencyLoss() if network.predicts_noise else None
    attack_probability = _DEFEND_ATTACK_PROBABILITY if defend else _ATTACK_PROBABILITY
    return Objective(network, terms, consistency, None, attack_probability if network.has_defence else 0.0)
