# `adllie demo` trains and tests with this file: FourLLIE+ with every loss enabled, small enough for a CPU.
name: demo
model_type: ADLLIEModel
num_gpu: auto
manual_seed: 0

datasets:
  train:
    type: PDSPairedDataset
    dataroot_lq: data/train/lq.lmdb
    dataroot_gt: data/train/gt.lmdb
    gt_size: 48
    batch_size_per_gpu: 4
    use_hflip: true
    use_rot: true
  val:
    name: unseen
    type: PDSPairedDataset
    dataroot_lq: data/test/lq.lmdb
    dataroot_gt: data/test/gt.lmdb

network_g: {type: FourLLIEPlus}

path:
  pretrain_network_g: ~

train:
  total_iter: 300
  optim_g: {type: Adam, lr: 2.0e-3, betas: [0.9, 0.99]}
  scheduler: {type: TrueCosineAnnealingLR}
  warmup_iter: 10
  grad_clip: 0.01
  ema_decay: 0.9
  pixel_opt: {type: L1Loss}
  amplitude_opt: {type: MSELoss, loss_weight: 1.0e-4, output: amplitude}
  perceptual_opt: {type: VGGLoss, loss_weight: 0.02, network: vgg16, layer_weights: {relu2_1: 1}}
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5}
  metric_opt: {type: AMDLoss, loss_weight: 0.01, network: vgg16}

val:
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 25
  save_checkpoint_freq: 1000
  use_tb_logger: true
