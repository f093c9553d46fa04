# The presets of `adllie table`. `rows.Preset` and `rows.Row` describe the keys.
# The `published` scores are those of arXiv 2603.14304, in the order of `metrics`.

- name: '1'
  title: "Table I: LOL-Blur"
  dataset: LOLBlur
  metrics: [psnr, ssim, lpips, fid]
  base: LOLBlur/train_{}
  omits_additions: true
  rows:
    LEDNet: {published: [25.79, 0.85, 0.167, 17.89]}
    LEDNet+: {published: [26.4, 0.8664, 0.1282, 13.95]}
    Restormer: {published: [25.21, 0.8367, 0.219, 25.19]}
    Restormer+: {published: [25.83, 0.8655, 0.1214, 13.81]}
    FourLLIE: {published: [22.48, 0.7289, 0.2596, 26.85]}
    FourLLIE+: {published: [24.59, 0.7862, 0.184, 19.56]}
    RetinexFormer: {published: [25.61, 0.8274, 0.2451, 27.84]}
    RetinexFormer+: {published: [26.49, 0.8641, 0.122, 13.6]}
    WaveMamba: {published: [24.73, 0.824, 0.2571, 27.9]}
    WaveMamba+: {published: [24.91, 0.8288, 0.1988, 22.94]}
    RetinexMamba: {published: [25.53, 0.8263, 0.2551, 29.98]}
    RetinexMamba+: {published: [26.56, 0.8746, 0.1081, 11.92]}
    DMFourLLIE: {published: [21.2, 0.8247, 0.2386, 24.71]}
    DMFourLLIE+: {published: [24.95, 0.8683, 0.1792, 18.52]}
    CWNet: {published: [25.59, 0.8542, 0.1883, 19.95]}
    CWNet+: {published: [26.07, 0.8753, 0.1252, 14.13]}
    FDN: {published: [28.19, 0.918, 0.082, 8.51], stages: [LOLBlur/train_FDN_lpnet, LOLBlur/train_FDN_mar]}
    FDN+: {published: [28.41, 0.9201, 0.0784, 7.57], stages: [LOLBlur/train_FDN_lpnet, LOLBlur/train_FDN_mar]}

- name: '1'
  title: "Table I: LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim, lpips, fid]
  base: train_{}
  omits_additions: true
  rows:
    LEDNet: {published: [23.32, 0.9029, 0.0972, 40.38]}
    LEDNet+: {published: [23.37, 0.9014, 0.0868, 34.75]}
    Restormer: {published: [23.31, 0.8865, 0.1298, 62.7]}
    Restormer+: {published: [23.45, 0.9033, 0.0874, 35.32]}
    FourLLIE: {published: [20.06, 0.8401, 0.2409, 88.17]}
    FourLLIE+: {published: [21.34, 0.8815, 0.1524, 76.87]}
    RetinexFormer: {published: [23.49, 0.8882, 0.1394, 74.35]}
    RetinexFormer+: {published: [23.95, 0.9083, 0.0933, 42.92]}
    WaveMamba: {published: [22.79, 0.8987, 0.1333, 63.98]}
    WaveMamba+: {published: [22.86, 0.8927, 0.1127, 48.57]}
    RetinexMamba: {published: [22.87, 0.8809, 0.1414, 71.56]}
    RetinexMamba+: {published: [23.78, 0.9057, 0.0949, 43.01]}
    DMFourLLIE: {published: [22.98, 0.886, 0.127, 60.83]}
    DMFourLLIE+: {published: [24.03, 0.9081, 0.093, 40.82]}
    CWNet: {published: [23.6, 0.9023, 0.123, 57.53]}
    CWNet+: {published: [23.57, 0.9037, 0.0901, 39.05]}
    FDN: {published: [23.99, 0.91, 0.083, 32.79], stages: [train_FDN_lpnet, train_FDN_mar]}
    FDN+: {published: [24.31, 0.9135, 0.0784, 29.52], stages: [train_FDN_lpnet, train_FDN_mar]}

- name: '2'
  title: "Table II: Real-LOL-Blur, trained on LOL-Blur"
  dataset: LOLBlur
  metrics: [niqe, brisque, pi]
  base: LOLBlur/train_{}
  omits_additions: true
  settings: &real_test_set
    datasets:val: {name: RealLOLBlur, type: PDSPairedDataset, dataroot_lq: datasets/RealLOLBlur/test/lq.lmdb, dataroot_gt: ~}
  rows:
    LEDNet: {published: [5.169, 42.801, 5.03]}
    LEDNet+: {published: [4.506, 35.609, 4.339]}
    Restormer: {published: [5.457, 36.682, 5.488]}
    Restormer+: {published: [4.154, 25.911, 3.874]}
    FourLLIE: {published: [5.983, 43.892, 6.214]}
    FourLLIE+: {published: [5.821, 42.962, 5.974]}
    RetinexFormer: {published: [5.86, 38.286, 5.873]}
    RetinexFormer+: {published: [4.408, 31.392, 4.129]}
    WaveMamba: {published: [5.719, 42.975, 5.775]}
    WaveMamba+: {published: [5.314, 38.474, 5.291]}
    RetinexMamba: {published: [5.802, 37.393, 5.808]}
    RetinexMamba+: {published: [4.193, 25.387, 3.855], note: &repeated
      'The paper prints one triple for RetinexMamba+ and CWNet+ in Table II and CWNet+ in Table III.'}
    DMFourLLIE: {published: [5.796, 42.173, 5.832]}
    DMFourLLIE+: {published: [5.298, 37.482, 5.397]}
    CWNet: {published: [5.175, 37.335, 5.155]}
    CWNet+: {published: [4.193, 25.387, 3.855], note: *repeated}
    FDN: {published: [4.133, 15.95, 3.67], stages: [LOLBlur/train_FDN_lpnet, LOLBlur/train_FDN_mar]}
    FDN+: {published: [3.875, 14.27, 3.549], stages: [LOLBlur/train_FDN_lpnet, LOLBlur/train_FDN_mar]}

- name: '3'
  title: "Table III: Real-LOL-Blur, trained on LOL-v1"
  dataset: LOLv1
  metrics: [niqe, brisque, pi]
  base: train_{}
  omits_additions: true
  settings: *real_test_set
  rows:
    LEDNet: {published: [5.322, 31.849, 5.535]}
    LEDNet+: {published: [5.28, 30.419, 5.486]}
    Restormer: {published: [5.287, 34.544, 5.461]}
    Restormer+: {published: [4.925, 32.913, 4.898]}
    FourLLIE: {published: [5.796, 41.62, 5.791]}
    FourLLIE+: {published: [5.655, 38.271, 5.547]}
    RetinexFormer: {published: [5.057, 25.302, 5.214]}
    RetinexFormer+: {published: [4.828, 26.453, 4.893]}
    WaveMamba: {published: [5.237, 37.649, 5.507]}
    WaveMamba+: {published: [5.209, 34.631, 5.408]}
    RetinexMamba: {published: [4.956, 32.837, 5.167]}
    RetinexMamba+: {published: [4.792, 30.76, 4.909]}
    DMFourLLIE: {published: [5.585, 38.426, 5.631]}
    DMFourLLIE+: {published: [5.472, 35.831, 5.5]}
    CWNet: {published: [5.413, 41.14, 5.843]}
    CWNet+: {published: [4.193, 25.387, 3.855], note: *repeated}
    FDN: {published: [5.034, 31.597, 5.286], stages: [train_FDN_lpnet, train_FDN_mar]}
    FDN+: {published: [4.275, 24.91, 4.084], stages: [train_FDN_lpnet, train_FDN_mar]}

- name: '4'
  title: "Table IV: GoPro"
  dataset: GoPro
  metrics: [psnr, ssim]
  base: GoPro/train_{}
  omits_additions: true
  rows:
    RetinexFormer: {published: [29.14, 0.8808]}
    RetinexFormer+: {published: [29.1, 0.8839]}
    WaveMamba: {published: [26.94, 0.8273]}
    WaveMamba+: {published: [27.03, 0.8296]}
    CWNet: {published: [30.71, 0.9104]}
    CWNet+: {published: [31.08, 0.9123]}

- name: '4'
  title: "Table IV: SID"
  dataset: SID
  metrics: [psnr, ssim]
  base: SID/train_{}
  omits_additions: true
  rows:
    RetinexFormer: {published: [25.74, 0.6951]}
    RetinexFormer+: {published: [26.8, 0.7012]}
    WaveMamba: {published: [23.57, 0.674]}
    WaveMamba+: {published: [23.98, 0.6846]}
    CWNet: {published: [25.82, 0.7024]}
    CWNet+: {published: [26.14, 0.7052]}

- name: '5'
  title: "Table V: modules, on LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim, lpips, fid]
  base: ablations/train_FourLLIE_plus_{}
  omits_additions: true
  rows:
    FourLLIE: &plain {file: train_FourLLIE, published: [20.06, 0.8401, 0.2409, 88.17]}
    control: &control
      file: ablations/train_FourLLIE_control
      note: &control_note control is the plain network with a perceptual loss on AMD's layers; the paper has no such row.
    no_predictor: {published: [20.83, 0.8675, 0.2277, 84.95]}
    no_gaussian: {published: [20.79, 0.8723, 0.2173, 83.91]}
    no_poisson: {published: [21.12, 0.8746, 0.1857, 79.74]}
    no_gate: {published: [20.89, 0.8788, 0.1962, 80.8]}
    no_sft: {published: [21.25, 0.8801, 0.1745, 78.62]}
    no_pds: {published: [20.31, 0.8493, 0.2018, 80.39]}
    FourLLIE+: &plus {file: ablations/train_FourLLIE_plus_paper, published: [21.34, 0.8815, 0.1524, 76.87]}

- name: '6'
  title: "Table VI: loss terms, on LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim, lpips, fid]
  base: ablations/train_FourLLIE_plus_{}
  omits_additions: true
  rows:
    FourLLIE: *plain
    control: *control
    no_metric: {published: [20.24, 0.8459, 0.2225, 83.46]}
    no_consist: {published: [21.05, 0.8774, 0.1857, 79.74]}
    no_normal: {published: [21.25, 0.8749, 0.1851, 78.67]}
    no_low: {published: [20.87, 0.8698, 0.1873, 79.91]}
    FourLLIE+: *plus

- name: '7'
  title: "Table VII: loss weights, on LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim, lpips, fid]
  base: ablations/train_FourLLIE_plus_{}
  omits_additions: true
  rows:
    FourLLIE: *plain
    control: *control
    con_0.3: {published: [20.46, 0.8752, 0.2085, 81.03]}
    con_0.7: {published: [21.37, 0.8803, 0.184, 77.56]}
    met_0.001: {published: [20.91, 0.856, 0.1985, 79.04]}
    met_0.05: {published: [21.32, 0.8801, 0.1842, 78.58]}
    met_0.1: {published: [20.74, 0.8785, 0.1969, 80.87]}
    FourLLIE+: *plus

- name: 'recipes'
  title: "The paper's recipe and ours, for RetinexFormer on LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim, lpips, fid]
  base: ablations/train_RetinexFormer_plus_{}
  rows:
    RetinexFormer: {file: train_RetinexFormer, published: [23.49, 0.8882, 0.1394, 74.35]}
    control: {file: ablations/train_RetinexFormer_control, note: *control_note}
    RetinexFormer+: {file: ablations/train_RetinexFormer_plus_paper, published: [23.95, 0.9083, 0.0933, 42.92]}
    shipped:
      file: train_RetinexFormer_plus
      note: &shipped_note shipped is the Plus recipe with the input attack and dark supervision; the paper has no such row.
    metered: &metered {note: metered is the Plus recipe with the exposure meter; the paper has no such row.}

- name: 'recipes-fourllie'
  title: "The paper's recipe and ours, for FourLLIE on LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim, lpips, fid]
  base: ablations/train_FourLLIE_plus_{}
  rows:
    FourLLIE: *plain
    control: *control
    FourLLIE+: *plus
    shipped: {file: train_FourLLIE_plus, note: *shipped_note}
    metered: *metered

- name: 'defence'
  title: "The defence and its controls, for RetinexFormer on LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim]
  base: train_RetinexFormer
  baseline: plain
  robustness: --add-matched --shot-read 1e-4,3e-4,1e-3 --gaussian 2,6 --jpeg 90,50
  settings:
    datasets:train:hold_out: 24
    datasets:val: &held_out
      {name: held_out, dataroot_lq: datasets/LOLv1/train/lq.lmdb, dataroot_gt: datasets/LOLv1/train/gt.lmdb, hold_out: 24}
  rows:
    plain:
    perceptual: {file: ablations/train_RetinexFormer_control}
    augmented: &augmented {settings: {datasets:train:input_attack: 0.5}}
    augmented-wide: {settings: {datasets:train:input_attack: 0.5, network_g:n_feat: 52}}
    paper: {file: ablations/train_RetinexFormer_plus_paper}
    shipped: {file: train_RetinexFormer_plus}

- name: 'defence-small'
  title: "The defence and its controls, for a small NightUNet on LOL-v1"
  dataset: LOLv1
  metrics: [psnr, ssim]
  base: train_RetinexFormer
  baseline: plain
  robustness: --add-matched --shot-read 1e-4,3e-4,1e-3 --gaussian 2,6 --jpeg 90,50 --crop 192
  settings:
    network_g: {type: NightUNet, widths: [16, 32], blocks: [1, 1]}
    datasets:train: {hold_out: 12, match_exposure: true, gt_size: 32, batch_size_per_gpu: 4, num_worker_per_gpu: 0}
    datasets:val: {<<: *held_out, hold_out: 12, match_exposure: true}
    train:
      total_iter: 1000
      optim_g: {lr: 2.0e-3}
      scheduler: {type: TrueCosineAnnealingLR, eta_min: 1.0e-5}
      mixing_augs: ~
      pixel_opt: {type: RelativeLoss, floor: 1}  # about the RMS error in normal light, so the weights of Eq. 14 apply
    logger: {save_checkpoint_freq: 200}
  rows:
    plain:
    perceptual:
      settings:
        train:control_opt:
          type: VGGLoss
          loss_weight: 0.03
          network: vgg16
          layer_weights: {relu1_1: 1, relu2_1: 1, relu3_1: 1}
          max_samples: 1
          brighten: true
    augmented: *augmented
    augmented-wide: {settings: {datasets:train:input_attack: 0.5, network_g:widths: [32, 76]}}
    paper:
      file: ablations/train_RetinexFormer_plus_paper
      settings: &small_plus
        network_g:type: NightUNetPlus
        train:metric_opt: {network: vgg16, max_samples: 1, layers: [relu1_1, relu2_1, relu3_1]}
    shipped: {file: train_RetinexFormer_plus, settings: *small_plus}
