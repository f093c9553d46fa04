# Scores the last checkpoint of train_SCI_plus.yml for LOL-v1, on Real-LOL-Blur: 8-bit RGB, no mean-matching, no
# ensemble.
# Written by generate.py: copy it before you edit it.
name: SCI_plus_LOLv1_on_RealLOLBlur
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 2

datasets:
  val:
    name: RealLOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/RealLOLBlur/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: ~

network_g:
  type: SCIPlus
  stage: 3  # in training

path:
  pretrain_network_g: experiments/SCI_plus_LOLv1/models/net_g_latest.pth

val:
  save_img: true
  suffix: ~
  metrics:
    niqe: {type: calculate_niqe, crop_border: 0, convert_to: gray}
    # brisque: {type: calculate_brisque}  # these two need extras and downloads: see docs/metrics.md
    # pi: {type: calculate_pi}
