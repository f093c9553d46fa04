# SNRAware on LOL-v1. Upstream's LOL-v1 recipe.
# Written by generate.py: copy it before you edit it.
name: SNRAware_LOLv1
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
    gt_size: 128
    batch_size_per_gpu: 32  # upstream: 1 GPU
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
  type: SNRAware
  nf: 64
  front_RBs: 1
  back_RBs: 1

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 600000
  optim_g: {type: Adam, lr: 4.0e-4, betas: [0.9, 0.99]}
  scheduler: {type: MultiStepLR, milestones: [50000, 100000, 200000, 300000], gamma: 0.5}
  grad_clip: ~
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  # Upstream sums it. It is a mean here, or any added term would vanish.
  pixel_opt: {type: CharbonnierLoss, loss_weight: 1.0, eps: 1.0e-6}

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
