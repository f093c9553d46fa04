"""Writes this directory's option files from recipes.py: python options/generate.py"""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from default_model import render_packaged_recipes
from recipes import (
    ABLATIONS,
    ALSO_TESTED_ON,
    LOL_V1,
    METERED_LOSSES,
    METERED_NETWORK_OPTIONS,
    PLAIN,
    PLUS,
    SHORT_FOURLLIE,
    SHORT_VARIANTS,
    TRAINED_ON,
    DataSet,
    Recipe,
    Variant,
    select_recipes,
)

GENERATED_NOTICE = "# Written by generate.py: copy it before you edit it."
HOLD_OUT_COMMENTS = {
    "train": "number of scenes to exclude",
    "test": "to score held-out scenes: their number, with the training roots",
}
PAIRED_METRICS = """\
psnr: {type: calculate_psnr, crop_border: 0}
ssim: {type: calculate_ssim_luma}  # the paper's, on luma
ssim_rgb: {type: calculate_ssim, crop_border: 0}  # BasicSR's, and lower
# lpips: {type: calculate_lpips, net: alex}  # these two need extras and downloads: see docs/metrics.md
# fid: {type: calculate_fid}"""
UNPAIRED_METRICS = """\
niqe: {type: calculate_niqe, crop_border: 0, convert_to: gray}
# brisque: {type: calculate_brisque}  # these two need extras and downloads: see docs/metrics.md
# pi: {type: calculate_pi}"""


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    dataset: DataSet
    variant: Variant

    @property
    def stem(self) -> str:
        return "_".join(filter(None, (self.recipe.network, self.recipe.stage))) + self.variant.suffix

    @property
    def name(self) -> str:
        return f"{self.stem}_{self.dataset.directory}"


def indent_text(text: str, depth: int = 1) -> str:
    return textwrap.indent(text, "  " * depth)


def render_header(run: Run, name: str, comment: str) -> str:
    return f"""\
{textwrap.fill(comment, 120, initial_indent="# ", subsequent_indent="# ")}
{GENERATED_NOTICE}
name: {name}
model_type: ADLLIEModel
scale: 1
num_gpu: auto
manual_seed: {run.recipe.seed}
"""


def render_dataset(dataset: DataSet, split: str) -> str:
    references = f"datasets/{dataset.directory}/{split}/gt.lmdb\n    hold_out: 0  # {HOLD_OUT_COMMENTS[split]}"
    return f"""\
    name: {dataset.directory if split == "train" else dataset.test_name}
    type: PDSPairedDataset
    dataroot_lq: datasets/{dataset.directory}/{split}/lq.lmdb  # an LMDB or a directory
    dataroot_gt: {references if dataset.paired else "~"}"""


def render_network(run: Run) -> str:
    keys = run.recipe.network_options + METERED_NETWORK_OPTIONS * run.variant.metered
    keys += f"\nwithout: [{run.variant.without}]" * bool(run.variant.without)
    return f"network_g:\n  type: {run.recipe.network}{'Plus' * run.variant.plus}\n{indent_text(keys)}"


def get_checkpoint_path(name: str) -> str:
    return f"experiments/{name}/models/net_g_latest.pth"


def describe_origin(run: Run) -> str:
    upstream_title = run.recipe.upstream_dataset.title
    if run.variant.metered:
        return f"Upstream's {upstream_title} size and schedule."
    if run.recipe.upstream_dataset == run.dataset:
        return f"Upstream's {upstream_title} recipe."
    return f"Upstream has no recipe for it, so this is its {upstream_title} one, unchanged."


def render_attack(variant: Variant) -> str:
    probability = 0.5 if variant.additions else 0
    input_attack = f"input_attack: {probability}  # the fraction of inputs that get extra noise; 0 in the paper"
    return input_attack + "\npds: {physical: false}" * (not variant.physical)


def render_defence_losses(variant: Variant, vgg: str) -> str:
    alternative = "vgg16" if vgg == "vgg19" else "vgg19"
    terms = (
        f"{variant.disabled_term}: false, " * bool(variant.disabled_term) + f"dark: {str(variant.additions).lower()}"
    )
    consist_options = f"loss_weight: {variant.consist_weight}, {terms}"
    metric_options = f"loss_weight: {variant.metric_weight}, network: {vgg}, weights: ~"
    return f"""
consist_opt: {{type: NoiseConsistencyLoss, {consist_options}}}  # the paper has no dark term
metric_opt: {{type: AMDLoss, {metric_options}}}  # or {alternative}; weights: a local file"""


def render_training_file(run: Run) -> str:
    recipe, dataset, variant = run.recipe, run.dataset, run.variant
    description = f"{describe_origin(run)} {recipe.note}" if recipe.is_official else recipe.note
    title = f"{recipe.network}{'+' * variant.plus} on {dataset.title}{variant.title}. {description}"
    initial_weights = "~" + "  # also accepts plain weights" * variant.plus
    if recipe.previous_stage:
        initial_weights = get_checkpoint_path(f"{recipe.previous_stage}_{dataset.directory}")
    losses = (METERED_LOSSES if variant.metered else recipe.losses) + variant.losses
    if variant.plus:
        losses += render_defence_losses(variant, recipe.vgg)
    scheduler = recipe.scheduler if recipe.scheduler.startswith("\n") else " " + recipe.scheduler
    if recipe.warmup_iter:
        scheduler += f"\nwarmup_iter: {recipe.warmup_iter}"
    return f"""\
{render_header(run, run.name, title)}
datasets:
  train:
{render_dataset(dataset, "train")}
    gt_size: {recipe.crop_size}
    batch_size_per_gpu: {recipe.batch_size}  # upstream: {recipe.gpu_count} GPU{"s" * (recipe.gpu_count > 1)}
    num_worker_per_gpu: 4
{indent_text(recipe.sampling, 2)}
{indent_text(render_attack(variant), 2)}
  val:  # the test set, for monitoring only: it selects no checkpoint
{render_dataset(dataset, "test")}

{render_network(run)}

path:
  pretrain_network_g: {initial_weights}
  resume_state: ~

train:
  total_iter: {recipe.total_iter}
  optim_g: {recipe.optimizer}
{indent_text("scheduler:" + scheduler)}
  grad_clip: {recipe.grad_clip}
  ema_decay: {recipe.ema_decay}
  fast: auto  # false: eager float32 on a GPU too

{indent_text(losses.replace("network: vgg19", f"network: {recipe.vgg}"))}

val:
  val_freq: {dataset.val_freq}
  save_img: false
  metrics:
    psnr: {{type: calculate_psnr, crop_border: 0}}

logger:
  print_freq: 100
  save_checkpoint_freq: 5000
  keep_checkpoints: ~  # all; or the newest N
  use_tb_logger: true
"""


def render_test_file(run: Run, dataset: DataSet) -> str:
    name = run.name if dataset == run.dataset else f"{run.name}_on_{dataset.directory}"
    subject = f"the last checkpoint of train_{run.stem}.yml"
    if dataset != run.dataset:
        subject += f" for {run.dataset.title}, on {dataset.title}"
    return f"""\
{render_header(run, name, f"Scores {subject}: 8-bit RGB, no mean-matching, no ensemble.")}
datasets:
  val:
{render_dataset(dataset, "test")}

{render_network(run)}

path:
  pretrain_network_g: {get_checkpoint_path(run.name)}

val:
  save_img: true
  suffix: ~
  metrics:
{indent_text(PAIRED_METRICS if dataset.paired else UNPAIRED_METRICS, 2)}
"""


def render_run_files(run: Run, directory: str) -> dict[str, str]:
    files = {f"{directory}train_{run.stem}.yml": render_training_file(run)}
    if not run.recipe.stage:
        files[f"{directory}test_{run.stem}.yml"] = render_test_file(run, run.dataset)
    return files


def render_option_files() -> dict[str, str]:
    """Return the text of each file, by its path relative to this directory."""
    files = render_packaged_recipes(GENERATED_NOTICE)
    for dataset, recipes in TRAINED_ON.items():
        for recipe in recipes:
            for variant in [PLAIN] if recipe.stage else [PLAIN, PLUS]:
                run = Run(recipe, dataset, variant)
                files |= render_run_files(run, "" if dataset == LOL_V1 else f"{dataset.directory}/")
                if not recipe.stage and (test_dataset := ALSO_TESTED_ON.get(dataset)):
                    files[f"{test_dataset.directory}/test_{run.name}.yml"] = render_test_file(run, test_dataset)
    for name, variants in ABLATIONS.items():
        for variant in variants:
            files |= render_run_files(Run(select_recipes(name)[0], LOL_V1, variant), "ablations/")
    for variant in SHORT_VARIANTS:
        files |= render_run_files(Run(SHORT_FOURLLIE, LOL_V1, variant), "")
    return files


if __name__ == "__main__":
    for filename, text in render_option_files().items():
        path = Path(__file__).parent / filename
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
