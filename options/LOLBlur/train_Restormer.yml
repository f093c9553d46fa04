# Restormer on LOL-Blur. Upstream has no recipe for it, so this is its GoPro one, unchanged.
# Written by generate.py: copy it before you edit it.
name: Restormer_LOLBlur
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 100

datasets:
  train:
    name: LOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLBlur/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLBlur/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: 384
    batch_size_per_gpu: 8  # upstream: 8 GPUs
    num_worker_per_gpu: 4
    use_hflip: true
    use_rot: true
    iters: [92000, 64000, 48000, 36000, 36000, 24000]  # phases, in which each batch is reduced to:
    gt_sizes: [128, 160, 192, 256, 320, 384]
    mini_batch_sizes: [8, 5, 4, 2, 1, 1]
    input_attack: 0  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: LOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLBlur/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLBlur/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: Restormer
  dim: 48
  num_blocks: [4, 6, 6, 8]
  num_refinement_blocks: 4
  heads: [1, 2, 4, 8]

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 300000
  optim_g: {type: AdamW, lr: 3.0e-4, betas: [0.9, 0.999], weight_decay: 1.0e-4}
  scheduler:
    type: CosineAnnealingRestartCyclicLR
    periods: [92000, 208000]
    restart_weights: [1, 1]
    eta_mins: [3.0e-4, 1.0e-6]
  grad_clip: 0.01
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: L1Loss, loss_weight: 1.0}

val:
  val_freq: 50000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  keep_checkpoints: ~  # all; or the newest N
  use_tb_logger: true
