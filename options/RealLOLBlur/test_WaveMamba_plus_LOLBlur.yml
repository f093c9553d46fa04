# Scores the last checkpoint of train_WaveMamba_plus.yml for LOL-Blur, on Real-LOL-Blur: 8-bit RGB, no mean-matching, no
# ensemble.
# Written by generate.py: copy it before you edit it.
name: WaveMamba_plus_LOLBlur_on_RealLOLBlur
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  val:
    name: RealLOLBlur
    type: PDSPairedDataset
    dataroot_lq: datasets/RealLOLBlur/test/lq.lmdb  # an LMDB or a directory
    dataroot_gt: ~

network_g:
  type: WaveMambaPlus
  wf: 32
  n_l_blocks: [1, 2, 4]
  n_h_blocks: [1, 1, 2]

path:
  pretrain_network_g: experiments/WaveMamba_plus_LOLBlur/models/net_g_latest.pth

val:
  save_img: true
  suffix: ~
  metrics:
    niqe: {type: calculate_niqe, crop_border: 0, convert_to: gray}
    # brisque: {type: calculate_brisque}  # these two need extras and downloads: see docs/metrics.md
    # pi: {type: calculate_pi}
