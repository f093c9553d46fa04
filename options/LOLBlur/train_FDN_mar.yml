# FDN on LOL-Blur. Upstream's LOL-Blur recipe. The second of three runs: MAR. Next is train_FDN.yml or
# train_FDN_plus.yml.
# Written by generate.py: copy it before you edit it.
name: FDN_mar_LOLBlur
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 42

datasets:
  train:
    name: LOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLBlur/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLBlur/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: 256
    batch_size_per_gpu: 4  # upstream: 1 GPU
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
  type: FDN
  variant: lolblur
  dim: 32
  num_blocks: [6, 6, 10]
  num_refinement_blocks: 4
  train_part: mar

path:
  pretrain_network_g: experiments/FDN_lpnet_LOLBlur/models/net_g_latest.pth
  resume_state: ~

train:
  total_iter: 100000
  optim_g: {type: AdamW, lr: 1.0e-4, betas: [0.9, 0.9], weight_decay: 1.0e-4}
  scheduler: {type: TrueCosineAnnealingLR, eta_min: 1.0e-7}  # over total_iter
  grad_clip: 0.01
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: MSELoss, loss_weight: 1.0, output: [guide1, guide2, guide3]}
  amplitude_opt: {type: AmplitudeLoss, loss_weight: 0.01, output: [guide1, guide2, guide3]}
  perceptual_opt:
    type: VGGLoss
    loss_weight: 0.1
    network: vgg19
    weights: ~
    layer_weights: {conv1_2: 1, conv2_2: 1, conv3_4: 1, conv4_4: 1}
    range_norm: true
    output: [guide1, guide2, guide3]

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
