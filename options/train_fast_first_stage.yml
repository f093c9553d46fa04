# The first of the three runs that made the packaged model `fast`. Without a teacher, a step is faster.
# Written by generate.py: copy it before you edit it.
name: fast_first_stage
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
    hold_out: 24  # number of scenes to exclude
    match_exposure: true
    weight: 0.2
    sources:  # `clean: ~` trains on the pairs alone
      clean: {dataroot_gt: datasets/clean, weight: 0.8}  # any well-lit photos without visible noise
    gt_size: 96
    batch_size_per_gpu: 12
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
      output: {correlated_noise: 0.8, tone_curve: 0.4, quantization: 0.9, jpeg: 0.75, jpeg_quality: [60, 98]}
  val:
    name: held_out
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 24
    match_exposure: true

network_g:
  type: NightUNet
  widths: [16, 32, 48, 64]
  blocks: [1, 1, 1, 1]

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 1500
  optim_g: {type: SOAP, lr: 3.0e-03, betas: [0.95, 0.99], weight_decay: 0.01}
  scheduler: {type: TrueCosineAnnealingLR, eta_min: 5.0e-6}  # over total_iter
  warmup_iter: 50
  grad_clip: 1.0
  ema_decay: 0.99
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: RelativeLoss, loss_weight: 1.0, blotch_weight: 3}

val:
  val_freq: 5000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}  # at the input's exposure

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  keep_checkpoints: ~  # all; or the newest N
  use_tb_logger: true
