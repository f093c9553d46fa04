# FDN on LOL-v1. Upstream has no recipe for it, so this is its LOL-Blur one, unchanged. The first of three runs: LPNet.
# Next is train_FDN_mar.yml.
# Written by generate.py: copy it before you edit it.
name: FDN_lpnet_LOLv1
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 42

datasets:
  train:
    name: LOLv1
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: 512
    batch_size_per_gpu: 4  # upstream: 1 GPU
    num_worker_per_gpu: 4
    use_hflip: true
    use_rot: true
    input_attack: 0  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: FDN
  dim: 24
  num_blocks: [6, 6, 10]
  num_refinement_blocks: 4
  train_part: lpnet

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 300000
  optim_g: {type: AdamW, lr: 1.0e-3, betas: [0.9, 0.9], weight_decay: 1.0e-3}
  scheduler: {type: TrueCosineAnnealingLR, eta_min: 1.0e-7}  # over total_iter
  grad_clip: 0.01
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: L1Loss, loss_weight: 1.0, output: brightness}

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
