# DarkIR+ on LOL-v1: the plain recipe and Eq. 14. The losses are of the kinds in upstream's code, which has no training
# options: their weights and the schedule are not verified against the paper.
# Written by generate.py: copy it before you edit it.
name: DarkIR_plus_LOLv1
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
    gt_size: 384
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
  type: DarkIRPlus
  width: 32  # 64 for DarkIR-l

path:
  pretrain_network_g: ~  # also accepts plain weights
  resume_state: ~

train:
  total_iter: 300000
  optim_g: {type: AdamW, lr: 5.0e-4, betas: [0.9, 0.9], weight_decay: 1.0e-3}
  scheduler: {type: TrueCosineAnnealingLR, eta_min: 1.0e-6}  # over total_iter
  grad_clip: ~
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  pixel_opt: {type: L1Loss, loss_weight: 1.0}
  edge_opt: {type: EdgeLoss, loss_weight: 50}
  side_opt: {type: L1Loss, loss_weight: 1.0, output: side}
  perceptual_opt:
    type: VGGLoss
    loss_weight: 0.01
    network: vgg19
    weights: ~
    layer_weights: {relu1_1: 0.03125, relu2_1: 0.0625, relu3_1: 0.125, relu4_1: 0.25, relu5_1: 1.0}
    use_input_norm: false
  consist_opt: {type: NoiseConsistencyLoss, loss_weight: 0.5, dark: true}  # the paper has no dark term
  metric_opt: {type: AMDLoss, loss_weight: 0.01, network: vgg19, weights: ~}  # or vgg16; weights: a local file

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
