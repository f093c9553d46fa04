# ZeroDCE+ on LOL-v1: the plain recipe and Eq. 14. Upstream's 200 epochs, on crops where it resizes SICE's photos. Its
# own losses need no references: to train on dark photos alone, set dataroot_gt to ~ and omit Eq. 14's losses.
# Written by generate.py: copy it before you edit it.
name: ZeroDCE_plus_LOLv1
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 100

datasets:
  train:
    name: LOLv1
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: 256
    batch_size_per_gpu: 8  # upstream: 1 GPU
    num_worker_per_gpu: 4
    use_hflip: false
    input_attack: 0.5  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: ZeroDCEPlus
  width: 32

path:
  pretrain_network_g: ~  # also accepts plain weights
  resume_state: ~

train:
  total_iter: 12125
  optim_g: {type: Adam, lr: 1.0e-4, weight_decay: 1.0e-4}
  scheduler: ~  # a constant rate
  grad_clip: 0.1
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  spatial_opt: {type: SpatialConsistencyLoss, loss_weight: 1.0}
  exposure_control_opt: {type: ExposureControlLoss, loss_weight: 10, level: 0.6}
  colour_opt: {type: ColourConstancyLoss, loss_weight: 5}
  smoothness_opt: {type: CurveSmoothnessLoss, loss_weight: 200}
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5, dark: true}  # the paper has no dark term
  metric_opt: {type: AMDLoss, loss_weight: 0.01, network: vgg19, weights: ~}  # or vgg16; weights: a local file

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  keep_checkpoints: ~  # all; or the newest N
  use_tb_logger: true
