# FourLLIE+ on LOL-v1: the recipe of the packaged model fourllie-plus-lolv1. A short schedule at ten times upstream's
# rate, with an EMA and VGG-16: see docs/results.md.
# Written by generate.py: copy it before you edit it.
name: FourLLIE_plus_short_LOLv1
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
    input_attack: 0.5  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: FourLLIEPlus
  nf: 16

path:
  pretrain_network_g: ~  # also accepts plain weights
  resume_state: ~

train:
  total_iter: 11860
  optim_g: {type: Adam, lr: 1.0e-3, betas: [0.9, 0.99]}
  scheduler: {type: TrueCosineAnnealingLR, eta_min: 0}  # over total_iter
  warmup_iter: 300
  grad_clip: 0.01
  ema_decay: 0.998
  fast: auto  # false: eager float32 on a GPU too

  # Upstream sums these three. Each is divided by the output's size here, or any added term would vanish.
  pixel_opt: {type: MSELoss, loss_weight: 1.0}
  amplitude_opt: {type: MSELoss, loss_weight: 0.01, output: amplitude}
  perceptual_opt:
    type: VGGLoss
    loss_weight: 0.1
    network: vgg16
    weights: ~
    layer_weights: {relu1_1: 0.03125, relu2_1: 0.0625, relu3_1: 0.125, relu4_1: 0.25, relu5_1: 1.0}
    use_input_norm: false
    reduction: per_image_element
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5, dark: true}  # the paper has no dark term
  metric_opt: {type: AMDLoss, loss_weight: 0.01, network: vgg16, weights: ~}  # or vgg19; weights: a local file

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
