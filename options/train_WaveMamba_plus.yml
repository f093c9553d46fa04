# WaveMamba+ on LOL-v1: the plain recipe and Eq. 14. Upstream's LOL-v1 recipe. total_iter is the length of the schedule.
# An image shorter than the crop is mirrored.
# Written by generate.py: copy it before you edit it.
name: WaveMamba_plus_LOLv1
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: LOLv1
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: 512
    batch_size_per_gpu: 8  # upstream: 1 GPU
    num_worker_per_gpu: 4
    use_hflip: true
    use_rot: true
    input_attack: 0.5  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: WaveMambaPlus
  wf: 32
  n_l_blocks: [1, 2, 4]
  n_h_blocks: [1, 1, 2]

path:
  pretrain_network_g: ~  # also accepts plain weights
  resume_state: ~

train:
  total_iter: 100100
  optim_g: {type: AdamW, lr: 1.0e-4, betas: [0.9, 0.99], weight_decay: 1.0e-3}
  scheduler:
    type: CosineAnnealingRestartCyclicLR
    periods: [100, 100000]
    restart_weights: [1, 1]
    eta_mins: [1.0e-4, 1.0e-7]
  grad_clip: ~
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  fft_opt: {type: FFTLoss, loss_weight: 0.1}  # it grows with gt_size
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
