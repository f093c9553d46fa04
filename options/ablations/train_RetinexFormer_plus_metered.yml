# RetinexFormer+ on LOL-v1: the lol model's method, with AMD. Upstream's LOL-v1 size and schedule.
# Written by generate.py: copy it before you edit it.
name: RetinexFormer_plus_metered_LOLv1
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
  type: RetinexFormerPlus
  n_feat: 40
  stage: 1
  num_blocks: [1, 2, 2]
  predictor: cells
  meter: true

path:
  pretrain_network_g: ~  # also accepts plain weights
  resume_state: ~

train:
  total_iter: 150000
  optim_g: {type: Adam, lr: 2.0e-4, betas: [0.9, 0.999]}
  scheduler:
    type: CosineAnnealingRestartCyclicLR
    periods: [46000, 104000]
    restart_weights: [1, 1]
    eta_mins: [3.0e-4, 1.0e-6]  # so the rate rises during the first period
  grad_clip: 0.01
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  mixing_augs: {darken: 0.25, relight: 0.1, shuffle_colours: 0.4}
  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  ssim_opt: {type: SSIMLoss, loss_weight: 0.5}
  chroma_opt: {type: ChromaLoss, loss_weight: 40}
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5, low: false, dark: true}  # the paper has no dark term
  metric_opt: {type: AMDLoss, loss_weight: 0.1, network: vgg19, weights: ~}  # or vgg16; weights: a local file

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
