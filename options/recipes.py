"""Defines each recipe, data set and ablation. `python options/generate.py` writes the option files."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class DataSet:
    directory: str  # under datasets/ and options/, and the suffix of a run's name
    title: str
    test_name: str
    val_freq: int = 5000  # less often where the test set is large
    paired: bool = True


LOL_V1 = DataSet("LOLv1", "LOL-v1", "eval15")
LOL_V2_REAL = DataSet("LOLv2-real", "LOL-v2-real", "LOLv2-real")
LOL_V2_SYN = DataSet("LOLv2-syn", "LOL-v2-synthetic", "LOLv2-syn")
LOL_BLUR = DataSet("LOLBlur", "LOL-Blur", "LOLBlur", 50_000)
REAL_LOL_BLUR = DataSet("RealLOLBlur", "Real-LOL-Blur", "RealLOLBlur", paired=False)
GOPRO = DataSet("GoPro", "GoPro", "GoPro", 50_000)
SID = DataSet("SID", "SID", "SID", 25_000)
LSRW = DataSet("LSRW", "LSRW", "LSRW")


@dataclass(frozen=True)
class Recipe:
    """The text fields are YAML. The templates in generate.py indent multi-line fields."""

    network: str
    upstream_dataset: DataSet
    network_options: str
    crop_size: int | str
    batch_size: int
    total_iter: int
    optimizer: str
    scheduler: str
    losses: str
    sampling: str = "use_hflip: true\nuse_rot: true"
    gpu_count: int = 1
    seed: int = 100  # also used where upstream's seed is random
    grad_clip: str = "0.01"
    stage: str = ""  # names an early stage of a multi-stage recipe, which has no Plus variant and no test file
    previous_stage: str = ""
    note: str = ""
    warmup_iter: int = 0
    ema_decay: float = 0
    vgg: str = "vgg19"
    is_official: bool = True  # has upstream's schedule


@dataclass(frozen=True)
class Variant:
    """The changes to a recipe. The defaults give the shipped Plus variant."""

    suffix: str
    title: str
    plus: bool = True
    additions: bool = True  # the input attack and dark supervision, which the paper lacks
    without: str = ""
    physical: bool = True
    consist_weight: float = 0.5
    disabled_term: str = ""
    metric_weight: float = 0.01
    losses: str = ""
    metered: bool = False  # use the `lol` model's meter, predictor and losses instead of the backbone's losses


def format_vgg_loss(key: str, weight: float, layers: str, *extra_lines: str) -> str:
    lines = (
        "type: VGGLoss",
        f"loss_weight: {weight}",
        "network: vgg19",
        "weights: ~",
        f"layer_weights: {layers}",
        *extra_lines,
    )
    return f"\n{key}:" + "".join(f"\n  {line}" for line in lines)


def format_step_schedule(*milestones: int) -> str:
    return f"{{type: MultiStepLR, milestones: {list(milestones)}, gamma: 0.5}}"


def format_cyclic_schedule(periods: str, eta_mins: str) -> str:
    lines = (
        "type: CosineAnnealingRestartCyclicLR",
        f"periods: {periods}",
        "restart_weights: [1, 1]",
        f"eta_mins: {eta_mins}",
    )
    return "".join(f"\n  {line}" for line in lines)


L1 = "pixel_opt: {type: L1Loss, loss_weight: 1.0}"
RELU_LAYER_WEIGHTS = "{relu1_1: 0.03125, relu2_1: 0.0625, relu3_1: 0.125, relu4_1: 0.25, relu5_1: 1.0}"
CONV_LAYER_WEIGHTS = "{conv1_2: 1, conv2_2: 1, conv3_4: 1, conv4_4: 1}"
FLIPS = "use_hflip: true\nuse_vflip: true"
GUIDE_OUTPUTS = "output: [guide1, guide2, guide3]"

RETINEXFORMER = Recipe(
    network="RetinexFormer",
    upstream_dataset=LOL_V1,
    network_options="n_feat: 40\nstage: 1\nnum_blocks: [1, 2, 2]",
    crop_size=128,
    batch_size=8,
    total_iter=150_000,
    optimizer="{type: Adam, lr: 2.0e-4, betas: [0.9, 0.999]}",
    scheduler=format_cyclic_schedule(
        "[46000, 104000]", "[3.0e-4, 1.0e-6]  # so the rate rises during the first period"
    ),
    losses="mixing_augs: {mixup: true, mixup_beta: 1.2, use_identity: true}\n" + L1,
)
FDN = Recipe(
    network="FDN",
    upstream_dataset=LOL_BLUR,
    note="Run train_FDN_lpnet.yml and train_FDN_mar.yml first.",
    network_options="dim: 24\nnum_blocks: [6, 6, 10]\nnum_refinement_blocks: 4\ntrain_part: fdformer",
    crop_size=128,
    batch_size=4,
    gpu_count=4,
    total_iter=500_000,
    optimizer="{type: AdamW, lr: 1.0e-3, betas: [0.9, 0.9], weight_decay: 1.0e-3}",
    scheduler="{type: TrueCosineAnnealingLR, eta_min: 1.0e-7}  # over total_iter",
    losses=L1
    + "\nfft_opt: {type: FFTLoss, loss_weight: 0.1}"
    + format_vgg_loss("perceptual_opt", 0.01, CONV_LAYER_WEIGHTS, "range_norm: true"),
    seed=42,
    previous_stage="FDN_mar",
)

RECIPES = [
    Recipe(
        network="FourLLIE",
        upstream_dataset=LOL_V2_REAL,
        network_options="nf: 16",
        crop_size=256,
        batch_size=8,
        sampling=FLIPS,
        total_iter=100_000,
        optimizer="{type: Adam, lr: 1.0e-4, betas: [0.9, 0.99]}",
        scheduler=format_step_schedule(25000, 50000, 75000),
        losses="# Upstream sums these three. Each is divided by the output's size here, or any added term would vanish."
        "\npixel_opt: {type: MSELoss, loss_weight: 1.0}"
        "\namplitude_opt: {type: MSELoss, loss_weight: 0.01, output: amplitude}"
        + format_vgg_loss(
            "perceptual_opt", 0.1, RELU_LAYER_WEIGHTS, "use_input_norm: false", "reduction: per_image_element"
        ),
    ),
    Recipe(
        network="DMFourLLIE",
        upstream_dataset=LOL_V2_REAL,
        note="The input's luma replaces the infrared image.",
        network_options="latt_nf: 16\nfirst_stage_nf: 16\nsecond_stage_nf: 32",
        crop_size=256,
        batch_size=8,
        sampling=FLIPS,
        total_iter=150_000,
        optimizer="{type: Adam, lr: 4.0e-4, betas: [0.9, 0.99]}",
        scheduler=format_step_schedule(45000, 80000, 110000, 130000),
        losses="pixel_opt: {type: MSELoss, loss_weight: 1.0}"
        "\nstage1_opt: {type: MSELoss, loss_weight: 0.2, output: stage1}"
        "\nluminance_opt: {type: L1Loss, loss_weight: 0.1, output: luminance}"
        "\nssim_opt: {type: SSIMLoss, loss_weight: 0.1}"
        + format_vgg_loss("perceptual_opt", 0.3, RELU_LAYER_WEIGHTS, "use_input_norm: false"),
    ),
    replace(
        FDN,
        stage="lpnet",
        note="The first of three runs: LPNet. Next is train_FDN_mar.yml.",
        network_options=FDN.network_options.replace("fdformer", "lpnet"),
        crop_size=512,
        gpu_count=1,
        total_iter=300_000,
        losses="pixel_opt: {type: L1Loss, loss_weight: 1.0, output: brightness}",
        previous_stage="",
    ),
    replace(
        FDN,
        stage="mar",
        note="The second of three runs: MAR. Next is train_FDN.yml or train_FDN_plus.yml.",
        network_options=FDN.network_options.replace("fdformer", "mar"),
        crop_size=256,
        gpu_count=1,
        total_iter=100_000,
        optimizer=FDN.optimizer.replace("e-3", "e-4"),
        losses=f"pixel_opt: {{type: MSELoss, loss_weight: 1.0, {GUIDE_OUTPUTS}}}"
        f"\namplitude_opt: {{type: AmplitudeLoss, loss_weight: 0.01, {GUIDE_OUTPUTS}}}"
        + format_vgg_loss("perceptual_opt", 0.1, CONV_LAYER_WEIGHTS, "range_norm: true", GUIDE_OUTPUTS),
        previous_stage="FDN_lpnet",
    ),
    FDN,
    RETINEXFORMER,
    Recipe(
        network="Restormer",
        upstream_dataset=GOPRO,
        network_options="dim: 48\nnum_blocks: [4, 6, 6, 8]\nnum_refinement_blocks: 4\nheads: [1, 2, 4, 8]",
        crop_size=384,
        batch_size=8,
        gpu_count=8,
        sampling="use_hflip: true\nuse_rot: true"
        "\niters: [92000, 64000, 48000, 36000, 36000, 24000]  # phases, in which each batch is reduced to:"
        "\ngt_sizes: [128, 160, 192, 256, 320, 384]\nmini_batch_sizes: [8, 5, 4, 2, 1, 1]",
        total_iter=300_000,
        optimizer="{type: AdamW, lr: 3.0e-4, betas: [0.9, 0.999], weight_decay: 1.0e-4}",
        scheduler=format_cyclic_schedule("[92000, 208000]", "[3.0e-4, 1.0e-6]"),
        losses=L1,
    ),
    Recipe(
        network="LEDNet",
        upstream_dataset=LOL_BLUR,
        network_options="channels: [32, 64, 128, 128]\nvalue_range: signed  # unit for the paper's lednet.pth",
        crop_size=256,
        batch_size=4,
        gpu_count=4,
        seed=10,
        total_iter=500_000,
        optimizer="{type: Adam, lr: 1.0e-4, betas: [0.9, 0.99]}",
        scheduler="{type: CosineAnnealingRestartLR, periods: [500000], restart_weights: [1], eta_min: 1.0e-7}",
        grad_clip="~",
        losses="pixel_opt: {type: L1Loss, loss_weight: 2.0}  # upstream's 1, on [-1, 1]"
        "\nside_opt: {type: L1Loss, loss_weight: 1.6, output: side}"
        + format_vgg_loss("perceptual_opt", 0.01, CONV_LAYER_WEIGHTS)
        + format_vgg_loss("side_perceptual_opt", 0.008, CONV_LAYER_WEIGHTS, "output: side"),
    ),
    replace(RETINEXFORMER, network="RetinexMamba"),
    Recipe(
        network="WaveMamba",
        upstream_dataset=LOL_V1,
        note="total_iter is the length of the schedule. An image shorter than the crop is mirrored.",
        network_options="wf: 32\nn_l_blocks: [1, 2, 4]\nn_h_blocks: [1, 1, 2]",
        crop_size=512,
        batch_size=8,
        seed=0,
        total_iter=100_100,
        optimizer="{type: AdamW, lr: 1.0e-4, betas: [0.9, 0.99], weight_decay: 1.0e-3}",
        scheduler=format_cyclic_schedule("[100, 100000]", "[1.0e-4, 1.0e-7]"),
        grad_clip="~",
        losses=L1 + "\nfft_opt: {type: FFTLoss, loss_weight: 0.1}  # it grows with gt_size",
    ),
    Recipe(
        network="CWNet",
        upstream_dataset=LOL_V1,
        note="Its CLIP term, which has no gradient, is left out. The LIME map is approximated.",
        network_options="nf: 16\nn_l_blocks: [1, 3, 4, 3, 1]\nn_h_blocks: [1, 2, 2, 2, 1]",
        crop_size=256,
        batch_size=8,
        sampling=FLIPS + "\nother_references: 2  # for contrast_opt",
        total_iter=300_000,
        optimizer="{type: Adam, lr: 4.0e-4, betas: [0.9, 0.99]}",
        scheduler=format_step_schedule(130000, 180000),
        losses=L1 + "\nssim_opt: {type: SSIMLoss, loss_weight: 0.3}"
        "\ncontrast_opt: {type: CausalContrastLoss, loss_weight: 0.01, network: vgg16, weights: ~}",
    ),
]

CONSTANT_SCHEDULE = "~  # a constant rate"
REFERENCE_FREE_NOTE = (
    "Its own losses need no references: to train on dark photos alone, set dataroot_gt to ~ and omit Eq. 14's losses."
)
DARKIR = Recipe(
    network="DarkIR",
    upstream_dataset=LOL_BLUR,
    note="The losses are of the kinds in upstream's code, which has no training options: their weights and the "
    "schedule are not verified against the paper.",
    network_options="width: 32  # 64 for DarkIR-l",
    crop_size=384,
    batch_size=8,
    total_iter=300_000,
    optimizer="{type: AdamW, lr: 5.0e-4, betas: [0.9, 0.9], weight_decay: 1.0e-3}",
    scheduler="{type: TrueCosineAnnealingLR, eta_min: 1.0e-6}  # over total_iter",
    grad_clip="~",
    losses=L1
    + "\nedge_opt: {type: EdgeLoss, loss_weight: 50}\nside_opt: {type: L1Loss, loss_weight: 1.0, output: side}"
    + format_vgg_loss("perceptual_opt", 0.01, RELU_LAYER_WEIGHTS, "use_input_norm: false"),
    is_official=False,
)
BASELINES = [  # not in the paper
    Recipe(
        network="ZeroDCE",
        upstream_dataset=LOL_V1,
        note=f"Upstream's 200 epochs, on crops where it resizes SICE's photos. {REFERENCE_FREE_NOTE}",
        network_options="width: 32",
        crop_size=256,
        batch_size=8,
        sampling="use_hflip: false",
        total_iter=12_125,
        optimizer="{type: Adam, lr: 1.0e-4, weight_decay: 1.0e-4}",
        scheduler=CONSTANT_SCHEDULE,
        grad_clip="0.1",
        losses="spatial_opt: {type: SpatialConsistencyLoss, loss_weight: 1.0}"
        "\nexposure_control_opt: {type: ExposureControlLoss, loss_weight: 10, level: 0.6}"
        "\ncolour_opt: {type: ColourConstancyLoss, loss_weight: 5}"
        "\nsmoothness_opt: {type: CurveSmoothnessLoss, loss_weight: 200}",
        is_official=False,
    ),
    Recipe(
        network="SCI",
        upstream_dataset=LOL_V1,
        note=f"total_iter is 1,000 epochs. {REFERENCE_FREE_NOTE}",
        network_options="stage: 3  # in training",
        crop_size="~  # whole images; set a size for large photos",
        batch_size=1,
        sampling="use_hflip: false",
        seed=2,
        total_iter=485_000,
        optimizer="{type: Adam, lr: 3.0e-4, weight_decay: 3.0e-4}",
        scheduler=CONSTANT_SCHEDULE,
        grad_clip="5",
        losses="fidelity_opt: {type: IlluminationFidelityLoss, loss_weight: 1.5}"
        "\nsmoothness_opt: {type: IlluminationSmoothnessLoss, loss_weight: 1.0}",
    ),
    Recipe(
        network="SNRAware",
        upstream_dataset=LOL_V1,
        network_options="nf: 64\nfront_RBs: 1\nback_RBs: 1",
        crop_size=128,
        batch_size=32,
        total_iter=600_000,
        optimizer="{type: Adam, lr: 4.0e-4, betas: [0.9, 0.99]}",
        scheduler=format_step_schedule(50000, 100000, 200000, 300000),
        grad_clip="~",
        losses="# Upstream sums it. It is a mean here, or any added term would vanish."
        "\npixel_opt: {type: CharbonnierLoss, loss_weight: 1.0, eps: 1.0e-6}",
    ),
    DARKIR,
]


def select_recipes(*networks: str) -> list[Recipe]:
    return [recipe for recipe in RECIPES if recipe.network in networks]


def adapt_to_lol_blur(recipe: Recipe) -> Recipe:
    """FDN uses a different, wider network for LOL-Blur."""
    return (
        replace(recipe, network_options=recipe.network_options.replace("dim: 24", "variant: lolblur\ndim: 32"))
        if recipe.network == "FDN"
        else recipe
    )


RETINEXFORMER_SID = replace(
    RETINEXFORMER,
    upstream_dataset=SID,
    crop_size="~  # whole frames: upstream's file says 256, but its loader never crops",
    batch_size=4,
    sampling=FLIPS,
    total_iter=300_000,
    scheduler=RETINEXFORMER.scheduler.replace("46000, 104000", "92000, 208000"),
)
TRAINED_ON = {
    LOL_V1: RECIPES + BASELINES,
    LOL_BLUR: [adapt_to_lol_blur(recipe) for recipe in (*RECIPES, DARKIR)],
    GOPRO: select_recipes("RetinexFormer", "WaveMamba", "CWNet"),
    SID: [RETINEXFORMER_SID, *select_recipes("WaveMamba", "CWNet")],
    # Not in the paper.
    LOL_V2_REAL: [replace(RETINEXFORMER, upstream_dataset=LOL_V2_REAL, crop_size=256)],
    LOL_V2_SYN: [replace(RETINEXFORMER, upstream_dataset=LOL_V2_SYN)],
    LSRW: [RETINEXFORMER],
}
ALSO_TESTED_ON = {LOL_V1: REAL_LOL_BLUR, LOL_BLUR: REAL_LOL_BLUR}  # Tables III and II

PLAIN = Variant("", "", plus=False, additions=False)
PLUS = Variant("_plus", ": the plain recipe and Eq. 14")
PAPER = Variant("_plus_paper", ": the paper's exact recipe", additions=False)
CONTROL = replace(
    PLAIN,
    suffix="_control",
    title=": the control, with an ordinary perceptual loss on AMD's layers and no defence",
    losses=format_vgg_loss("control_opt", 0.1, RELU_LAYER_WEIGHTS),
)
METERED = Variant(
    "_plus_metered", ": the lol model's method, with AMD", disabled_term="low", metric_weight=0.1, metered=True
)
METERED_NETWORK_OPTIONS = "\npredictor: cells\nmeter: true"
METERED_LOSSES = f"""\
mixing_augs: {{darken: 0.25, relight: 0.1, shuffle_colours: 0.4}}
{L1}
ssim_opt: {{type: SSIMLoss, loss_weight: 0.5}}
chroma_opt: {{type: ChromaLoss, loss_weight: 40}}"""

SHORT_FOURLLIE = replace(
    select_recipes("FourLLIE")[0],
    note="A short schedule at ten times upstream's rate, with an EMA and VGG-16: see docs/results.md.",
    total_iter=11_860,
    optimizer="{type: Adam, lr: 1.0e-3, betas: [0.9, 0.99]}",
    scheduler="{type: TrueCosineAnnealingLR, eta_min: 0}  # over total_iter",
    warmup_iter=300,
    ema_decay=0.998,
    vgg="vgg16",
    is_official=False,
)
SHORT_VARIANTS = [
    replace(PLUS, suffix="_plus_short", title=": the recipe of the packaged model fourllie-plus-lolv1"),
    replace(PLAIN, suffix="_short", title=": the plain control of train_FourLLIE_plus_short.yml"),
]


def build_ablation(table: str, name: str, change: str, **overrides: object) -> Variant:
    return replace(PAPER, suffix=f"_plus_{name}", title=f", Table {table}: the paper's recipe {change}", **overrides)


ABLATIONS = {
    "FourLLIE": [
        PAPER,
        CONTROL,
        METERED,
        build_ablation("V", "no_predictor", "with a constant estimate", without="predictor", consist_weight=0),
        build_ablation("V", "no_gaussian", "with the Poisson expert alone", without="gaussian"),
        build_ablation("V", "no_poisson", "with the Gaussian expert alone", without="poisson"),
        build_ablation("V", "no_gate", "with both experts at one half", without="gate"),
        build_ablation("V", "no_sft", "with the identity for SFT", without="sft"),
        build_ablation("V", "no_pds", "with Gaussian noise in sRGB for PDS", physical=False),
        build_ablation("VI", "no_metric", "without AMD", metric_weight=0),
        build_ablation("VI", "no_consist", "without the consistency loss", consist_weight=0),
        build_ablation("VI", "no_normal", "without Eq. 4", disabled_term="normal"),
        build_ablation("VI", "no_low", "without Eq. 7", disabled_term="low"),
        *(
            build_ablation("VII", f"con_{value}", f"with lambda_con {value}", consist_weight=value)
            for value in (0.3, 0.7)
        ),
        *(
            build_ablation("VII", f"met_{value}", f"with lambda_met {value}", metric_weight=value)
            for value in (0.001, 0.05, 0.1)
        ),
    ],
    "RetinexFormer": [PAPER, CONTROL, METERED],  # its own loss has no perceptual term, unlike FourLLIE's
}
