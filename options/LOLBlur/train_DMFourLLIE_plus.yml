# DMFourLLIE+ on LOL-Blur: the plain recipe and Eq. 14. Upstream has no recipe for it, so this is its LOL-v2-real one,
# unchanged. The input's luma replaces the infrared image.
# Written by generate.py: copy it before you edit it.
name: DMFourLLIE_plus_LOLBlur
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 100

datasets:
  train:
    name: LOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLBlur/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLBlur/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: 256
    batch_size_per_gpu: 8  # upstream: 1 GPU
    num_worker_per_gpu: 4
    use_hflip: true
    use_vflip: true
    input_attack: 0.5  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: LOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLBlur/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLBlur/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: DMFourLLIEPlus
  latt_nf: 16
  first_stage_nf: 16
  second_stage_nf: 32

path:
  pretrain_network_g: ~  # also accepts plain weights
  resume_state: ~

train:
  total_iter: 150000
  optim_g: {type: Adam, lr: 4.0e-4, betas: [0.9, 0.99]}
  scheduler: {type: MultiStepLR, milestones: [45000, 80000, 110000, 130000], gamma: 0.5}
  grad_clip: 0.01
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: MSELoss, loss_weight: 1.0}
  stage1_opt: {type: MSELoss, loss_weight: 0.2, output: stage1}
  luminance_opt: {type: L1Loss, loss_weight: 0.1, output: luminance}
  ssim_opt: {type: SSIMLoss, loss_weight: 0.1}
  perceptual_opt:
    type: VGGLoss
    loss_weight: 0.3
    network: vgg19
    weights: ~
    layer_weights: {relu1_1: 0.03125, relu2_1: 0.0625, relu3_1: 0.125, relu4_1: 0.25, relu5_1: 1.0}
    use_input_norm: false
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5, dark: true}  # the paper has no dark term
  metric_opt: {type: AMDLoss, loss_weight: 0.01, network: vgg19, weights: ~}  # or vgg16; weights: a local file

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
