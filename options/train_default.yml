# The model that `adllie enhance` uses: a narrow Retinexformer+, on a schedule that one CPU core runs in 80 minutes.
# docs/results.md has the commands that finish it and put it into the package.
name: default
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 100

datasets:
  train:
    name: LOLv1
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    gt_size: 96
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
    use_hflip: true
    use_rot: true
    input_attack: 0.3
  val:  # the test set, for watching only: no checkpoint is chosen by it
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb
    dataroot_gt: datasets/LOLv1/test/gt.lmdb

network_g:
  type: RetinexFormerPlus
  n_feat: 16
  stage: 1
  num_blocks: [1, 1, 2]

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 8000
  optim_g: {type: Adam, lr: 1.0e-3, betas: [0.9, 0.99]}
  scheduler: {type: TrueCosineAnnealingLR, eta_min: 1.0e-6}
  warmup_iter: 100
  grad_clip: 0.01
  ema_decay: 0.995
  fast: auto

  mixing_augs: {relight: 0.3, shuffle_colours: 0}  # users' photos are not all as dark as LOL's
  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  ssim_opt: {type: SSIMLoss, loss_weight: 0.5}
  chroma_opt: {type: ChromaLoss, loss_weight: 0}
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5, dark: true}
  # No AMD: its VGG would take most of a CPU's time.

val:
  val_freq: 8000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 100
  save_checkpoint_freq: 500
  use_tb_logger: true
