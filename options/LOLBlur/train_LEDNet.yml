# LEDNet on LOL-Blur. Upstream's LOL-Blur recipe.
# Written by generate.py: copy it before you edit it.
name: LEDNet_LOLBlur
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 10

datasets:
  train:
    name: LOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLBlur/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLBlur/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: 256
    batch_size_per_gpu: 4  # upstream: 4 GPUs
    num_worker_per_gpu: 4
    use_hflip: true
    use_rot: true
    input_attack: 0  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: LOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLBlur/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLBlur/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: LEDNet
  channels: [32, 64, 128, 128]
  value_range: signed  # unit for the paper's lednet.pth

path:
  pretrain_network_g: ~
  resume_state: ~

train:
  total_iter: 500000
  optim_g: {type: Adam, lr: 1.0e-4, betas: [0.9, 0.99]}
  scheduler: {type: CosineAnnealingRestartLR, periods: [500000], restart_weights: [1], eta_min: 1.0e-7}
  grad_clip: ~
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: L1Loss, loss_weight: 2.0}  # upstream's 1, on [-1, 1]
  side_opt: {type: L1Loss, loss_weight: 1.6, output: side}
  perceptual_opt:
    type: VGGLoss
    loss_weight: 0.01
    network: vgg19
    weights: ~
    layer_weights: {conv1_2: 1, conv2_2: 1, conv3_4: 1, conv4_4: 1}
  side_perceptual_opt:
    type: VGGLoss
    loss_weight: 0.008
    network: vgg19
    weights: ~
    layer_weights: {conv1_2: 1, conv2_2: 1, conv3_4: 1, conv4_4: 1}
    output: side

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
