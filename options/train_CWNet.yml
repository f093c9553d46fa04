# CWNet on LOL-v1. Upstream's LOL-v1 recipe. Its CLIP term, which has no gradient, is left out. The LIME map is
# approximated.
# Written by generate.py: copy it before you edit it.
name: CWNet_LOLv1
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
    use_hflip: true
    use_vflip: true
    other_references: 2  # for contrast_opt
    input_attack: 0  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: CWNet
  nf: 16
  n_l_blocks: [1, 3, 4, 3, 1]
  n_h_blocks: [1, 2, 2, 2, 1]

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 300000
  optim_g: {type: Adam, lr: 4.0e-4, betas: [0.9, 0.99]}
  scheduler: {type: MultiStepLR, milestones: [130000, 180000], gamma: 0.5}
  grad_clip: 0.01
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  ssim_opt: {type: SSIMLoss, loss_weight: 0.3}
  contrast_opt: {type: CausalContrastLoss, loss_weight: 0.01, network: vgg16, weights: ~}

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
