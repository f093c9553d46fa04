# The packaged model `lol`: a narrow Retinexformer+ with a meter, on a schedule for one CPU core.
# docs/results.md has its scores, and the command that packages it.
name: lol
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
    hold_out: 24
    gt_size: 128
    batch_size_per_gpu: 4
    iters: [22500, 1500]  # small crops train fastest; the last phase adapts attention to larger inputs
    gt_sizes: [64, 128]
    mini_batch_sizes: [4, 2]
    num_worker_per_gpu: 0
    use_hflip: true
    use_rot: true
    input_attack: 0.35
  val:
    name: held_out
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 24

network_g:
  type: RetinexFormerPlus
  n_feat: 16
  stage: 1
  num_blocks: [1, 1, 2]
  predictor: cells
  meter: true

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 24000
  optim_g: {type: Adam, lr: 1.0e-3, betas: [0.9, 0.99]}
  scheduler:  # constant, then cosine decay: a run can be extended until the decay starts
    type: CosineAnnealingRestartCyclicLR
    periods: [12000, 12000]
    restart_weights: [1, 1]
    eta_mins: [1.0e-3, 1.0e-5]
  warmup_iter: 100
  grad_clip: 0.01
  ema_decay: 0.998
  fast: auto

  mixing_augs: {darken: 0.25, relight: 0.1, shuffle_colours: 0.4}  # for other cameras, and less dark photos
  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  ssim_opt: {type: SSIMLoss, loss_weight: 0.5}
  chroma_opt: {type: ChromaLoss, loss_weight: 40}
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5, dark: true, low: false}  # Eq. 7 drives k to its minimum
  # No AMD: on a CPU its VGG would dominate the step time.

val:
  val_freq: 24000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 100
  save_checkpoint_freq: 1000
  use_tb_logger: true
