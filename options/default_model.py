"""The recipes of the packaged models `default` and `fast`, which share no template with the paper's."""

from dataclasses import asdict, dataclass, replace

_TEMPLATE = """\
{description}
{notice}
name: {name}
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: {seed}

datasets:
  train:
    name: LOLv1
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 24  # number of scenes to exclude
    match_exposure: true
    weight: 0.2
    sources:  # `clean: ~` trains on the pairs alone
      clean: {{dataroot_gt: datasets/clean, weight: 0.8}}  # any well-lit photos without visible noise
    gt_size: {crop_size}
    batch_size_per_gpu: {batch_size}
    num_worker_per_gpu: 4
    use_hflip: true
    use_rot: true
    input_attack: 0.25  # the fraction of real inputs that get extra noise and the output stage
    pds:
      red_gain: [1.3, 2.4]
      blue_gain: [1.5, 2.8]  # tungsten light needs a high one
      shot: [3.0e-5, 1.0e-2]
      dark_scale: [0.02, 1.0]
      dark_shot: [1.0e-6, 3.0e-3]
      scene:
        illumination: 0.8
        mean_level: [6, 170]
        noise: 0.93
        snr: [2, 30]
        raw: 0.3
        chroma_blotches: 0.4
        crushed_shadows: 0.25
      output: {{correlated_noise: 0.8, tone_curve: 0.4, quantization: 0.9, jpeg: 0.75, jpeg_quality: [60, 98]}}
  val:
    name: held_out
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 24
    match_exposure: true

network_g:
{network}

path:
  pretrain_network_g: {initial_weights}
  resume_state: ~

train:
  total_iter: {total_iter}
  optim_g: {optimizer}
  scheduler: {{type: TrueCosineAnnealingLR, eta_min: 5.0e-6}}  # over total_iter
  warmup_iter: {warmup_iter}
  grad_clip: 1.0
  ema_decay: {ema_decay}
  fast: auto  # false: eager float32 on a GPU too

{losses}

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr: {{type: calculate_psnr, crop_border: 0}}  # at the input's exposure

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  keep_checkpoints: ~  # all; or the newest N
  use_tb_logger: true
"""


@dataclass(frozen=True)
class _Stage:
    """The fields of `_TEMPLATE`. The defaults suit a short run on a CPU."""

    name: str
    description: str
    network: str
    optimizer: str
    losses: str = "  pixel_opt: {type: RelativeLoss, loss_weight: 1.0, blotch_weight: 3}"
    initial_weights: str = "~"
    total_iter: int = 1500
    crop_size: int = 96
    batch_size: int = 12
    warmup_iter: int = 50
    ema_decay: float = 0.99
    seed: int = 100


_SOAP = "{{type: SOAP, lr: {:.1e}, betas: [0.95, 0.99], weight_decay: 0.01}}"
_DEFAULT = _Stage(
    "default",
    """\
# The default model, NightUNet+, from scratch on a GPU. train_default_last_stage.yml made the packaged weights.
# To fine-tune them, set path.pretrain_network_g to `default`.""",
    "  type: NightUNetPlus\n  widths: [32, 64, 128, 192]\n  blocks: [1, 2, 2, 2]\n  predictor: cells",
    "{type: AdamW, lr: 7.0e-4, betas: [0.9, 0.98], weight_decay: 0.02}",
    f"""{_Stage.losses}
  consist_opt: {{type: NoiseConsistencyLoss, loss_weight: 0.5, dark: true}}
  metric_opt: {{type: AMDLoss, loss_weight: 0.02, network: vgg19, weights: ~, max_samples: 2}}  # or vgg16""",
    total_iter=100000,
    crop_size=192,
    batch_size=24,
    warmup_iter=300,
    ema_decay=0.998,
)
_DEFAULT_LAST_STAGE = _Stage(
    "default_last_stage",
    """\
# The run that made the packaged model `default`, from the weights of version 0.3:
#     git show 5e32d58:adllie/weights/default.pth > default-0.3.pth""",
    _DEFAULT.network,
    _SOAP.format(4e-4),
    f"  freeze: [defence.predictor, defence.blocks.0]\n{_Stage.losses}",
    initial_weights="default-0.3.pth",
)
_FAST_FIRST_STAGE = _Stage(
    "fast_first_stage",
    "# The first of the three runs that made the packaged model `fast`. Without a teacher, a step is faster.",
    "  type: NightUNet\n  widths: [16, 32, 48, 64]\n  blocks: [1, 1, 1, 1]",
    _SOAP.format(3e-3),
)
_FAST_SECOND_STAGE = replace(
    _FAST_FIRST_STAGE,
    name="fast_second_stage",
    description="# The second of the three runs that made the packaged model `fast`. It distils `default`.",
    optimizer=_SOAP.format(2.5e-3),
    losses="  pixel_opt: {type: DistillationLoss, teacher: default, loss_weight: 1.0, blotch_weight: 3}",
    initial_weights="experiments/fast_first_stage/models/net_g_latest.pth",
    total_iter=2200,
)
_FAST = replace(
    _FAST_FIRST_STAGE,
    name="fast",
    description="# The last of the three runs that made the packaged model `fast`. A low floor emphasizes faint noise.",
    optimizer=_SOAP.format(2e-3),
    losses="  pixel_opt: {type: DistillationLoss, teacher: default, loss_weight: 1.0, floor: 0.002, blotch_weight: 1}",
    initial_weights="experiments/fast_second_stage/models/net_g_latest.pth",
    total_iter=2000,
    seed=101,
)


def render_packaged_recipes(notice: str) -> dict[str, str]:
    """Return the text of each option file, by its name."""
    stages = _DEFAULT, _DEFAULT_LAST_STAGE, _FAST_FIRST_STAGE, _FAST_SECOND_STAGE, _FAST
    return {f"train_{stage.name}.yml": _TEMPLATE.format(notice=notice, **asdict(stage)) for stage in stages}
