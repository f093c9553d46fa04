# Scores the last checkpoint of train_ZeroDCE.yml: 8-bit RGB, no mean-matching, no ensemble.
# Written by generate.py: copy it before you edit it.
name: ZeroDCE_LOLv1
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 100

datasets:
  val:
    name: eval15
    type: PDSPairedDataset
    dataroot_lq: datasets/LOLv1/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: datasets/LOLv1/test/gt.lmdb
    hold_out: 0  # to score held-out scenes: their number, with the training roots

network_g:
  type: ZeroDCE
  width: 32

path:
  pretrain_network_g: experiments/ZeroDCE_LOLv1/models/net_g_latest.pth

val:
  save_img: true
  suffix: ~
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}
    ssim: {type: calculate_ssim_luma}  # the paper's, on luma
    ssim_rgb: {type: calculate_ssim, crop_border: 0}  # BasicSR's, and lower
    # lpips: {type: calculate_lpips, net: alex}  # these two need extras and downloads: see docs/metrics.md
    # fid: {type: calculate_fid}
