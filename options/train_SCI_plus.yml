# SCI+ on LOL-v1: the plain recipe and Eq. 14. Upstream's LOL-v1 recipe. total_iter is 1,000 epochs. Its own losses need
# no references: to train on dark photos alone, set dataroot_gt to ~ and omit Eq. 14's losses.
# Written by generate.py: copy it before you edit it.
name: SCI_plus_LOLv1
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 2

datasets:
  train:
    name: LOLv1
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/train/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/train/gt.lmdb
    hold_out: 0  # number of scenes to exclude
    gt_size: ~  # whole images; set a size for large photos
    batch_size_per_gpu: 1  # upstream: 1 GPU
    num_worker_per_gpu: 4
    use_hflip: false
    input_attack: 0.5  # the fraction of inputs that get extra noise; 0 in the paper
  val:  # the test set, for monitoring only: it selects no checkpoint
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: SCIPlus
  stage: 3  # in training

path:
  pretrain_network_g: ~  # also accepts plain weights
  resume_state: ~

train:
  total_iter: 485000
  optim_g: {type: Adam, lr: 3.0e-4, weight_decay: 3.0e-4}
  scheduler: ~  # a constant rate
  grad_clip: 5
  ema_decay: 0
  fast: auto  # false: eager float32 on a GPU too

  fidelity_opt: {type: IlluminationFidelityLoss, loss_weight: 1.5}
  smoothness_opt: {type: IlluminationSmoothnessLoss, loss_weight: 1.0}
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
