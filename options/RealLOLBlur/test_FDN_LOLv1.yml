# Scores the last checkpoint of train_FDN.yml for LOL-v1, on Real-LOL-Blur: 8-bit RGB, no mean-matching, no ensemble.
# Written by generate.py: copy it before you edit it.
name: FDN_LOLv1_on_RealLOLBlur
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 42

datasets:
  val:
    name: RealLOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/RealLOLBlur/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: ~

network_g:
  type: FDN
  dim: 24
  num_blocks: [6, 6, 10]
  num_refinement_blocks: 4
  train_part: fdformer

path:
  pretrain_network_g: experiments/FDN_LOLv1/models/net_g_latest.pth

val:
  save_img: true
  suffix: ~
  metrics:
    niqe: {type: calculate_niqe, crop_border: 0, convert_to: gray}
    # brisque: {type: calculate_brisque}  # these two need extras and downloads: see docs/metrics.md
    # pi: {type: calculate_pi}
