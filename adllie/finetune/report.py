"""The results of a finished run: the comparison image, scores.json and the summary."""

import dataclasses
import json
import shlex
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from adllie import console
from adllie.finetune.alignment import AlignedImages
from adllie.finetune.data import select_evenly
from adllie.finetune.run import FinetuneRun, find_best_validation
from adllie_arch.backbone import Backbone
from adllie_arch.checkpoint import load_weights, read_state
from adllie_arch.errors import format_truncated_list
from adllie_arch.tone_mapping import tone_map_output
from adllie_arch.user_modules import list_imported_modules
from adllie_model.data.dataset import PairedDataset
from adllie_model.evaluation.score_files import encode_json_numbers
from adllie_model.files import open_atomic
from adllie_model.image_io.images import to_array, write_image
from adllie_model.image_io.pixels import crop_center
from adllie_model.inference.engine import Engine
from adllie_model.training.data_record import DataRecord, find_trained_names

_ROW_COUNT, _CELL_SIZE, _HEADER_HEIGHT = 4, (600, 400), 24


def _draw_comparison(run: FinetuneRun) -> np.ndarray:
    """Return labelled rows of input, both results and target, at full resolution and as `adllie enhance` shows them."""
    engines = [Engine(network.to(run.device), run.device) for network in (run.initial_network, run.ema)]
    images, rows = run.held_out_images, []
    for index in select_evenly(len(images), _ROW_COUNT):
        low, target = images[index].low, images[index].target
        target = tone_map_output(run.ema, target)
        cells = (low, *(tone_map_output(engine.network, engine.run_image(low)) for engine in engines), target)
        rows.append([crop_center(to_array(cell), *_CELL_SIZE[::-1]) for cell in cells])
    width, height = max(row[0].shape[1] for row in rows), sum(len(row[0]) for row in rows)
    canvas, top = Image.new("RGB", (4 * width, _HEADER_HEIGHT + height), "white"), _HEADER_HEIGHT
    for column, label in enumerate(("input", "before", "after", "target")):
        ImageDraw.Draw(canvas).text((column * width + 4, 2), label, "black", font_size=16)
    for row in rows:
        for column, cell in enumerate(row):
            canvas.paste(Image.fromarray(cell), (column * width, top))
        top += len(row[0])
    return np.asarray(canvas)


def list_caveats(held_out_set: PairedDataset, records: list[DataRecord], network: Backbone, defend: bool) -> list[str]:
    """Return the sentences that qualify the scores."""
    caveats = []
    if network.needs_tone_mapping:
        caveats.append("The scores measure restoration at the input's exposure: the tone mapping is not trained.")
    if isinstance(images := held_out_set.images, AlignedImages):
        if defend:
            caveats.append("Each held-out input is scored clean and attacked: `adllie robustness` separates the two.")
        if images.shifts:
            caveats.append(f"The references of {format_truncated_list(images.shifts)} were shifted into alignment.")
        if images.misaligned_names:
            caveats.append(f"No shift aligns these pairs, which were left out: {', '.join(images.misaligned_names)}.")
    else:
        caveats.append("The inputs are synthesized, so check the result on real low-light photos.")
    if names := find_trained_names(records, held_out_set.find_images(), held_out_set.sources[0].held_out_names):
        caveats.append(f"The initial weights were trained on {format_truncated_list(names)} of the held-out images.")
    return caveats


def write_results(run: FinetuneRun, caveats: list[str], camera: dict[str, Any] | None) -> None:
    """Write the comparison image of the initial and the best weights, and scores.json."""
    load_weights(run.ema, read_state(run.directory.model_path), run.directory.model_path)
    write_image(run.directory.comparison_path, _draw_comparison(run))
    history, config = run.history, run.config
    schedule = {"learning_rate": config.optim_g.lr, "warmup_iter": config.warmup_iter, "ema_decay": config.ema_decay}
    content = {
        "before": encode_json_numbers(history[0]),
        "after": encode_json_numbers(find_best_validation(history)),
        "history": [encode_json_numbers(entry) for entry in history],
        "chosen_on": [image.name for image in run.held_out_images],
        "caveats": caveats,
        "settings": dataclasses.asdict(run.settings) | schedule,
    }
    if camera:
        content["camera"] = camera
    with open_atomic(run.directory.scores_path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def print_summary(run: FinetuneRun, caveats: list[str]) -> None:
    before, after, model_path = run.history[0], find_best_validation(run.history), run.directory.model_path
    lines = [f"{'':6}{'before':>9}{'after':>9}{'gain':>9}"]
    for key, spec in (("psnr", "9.2f"), ("ssim", "9.4f")):
        lines.append(f"{key.upper():6}{before[key]:{spec}}{after[key]:{spec}}{after[key] - before[key]:+{spec}}")
    scenes = f"the held-out scenes (scenes: {run.settings.hold_out}, images: {len(run.held_out_images)})"
    if run.has_diverged:
        lines.append(f"Training diverged at step {run.iteration}: lower --learning-rate.")
    if after is before:
        lines.append(f"No step raised PSNR and kept SSIM on {scenes}: {model_path.name} has the initial weights.")
        lines.append(f"Try more --steps, more scenes, or a --learning-rate below {run.config.optim_g.lr:.1e}.")
    else:
        chosen_step = f"Step {after['step']} of {run.settings.steps}"
        lines.append(f"{chosen_step} was chosen on {scenes}, so the gain may be optimistic.")
    imports = [argument for module in list_imported_modules() for argument in ("--import", module)]
    usage = shlex.join(["adllie", "enhance", "PHOTOS", "-o", "OUTPUT", *imports, "--weights", str(model_path)])
    for line in (*lines, *caveats, f"Image:   {run.directory.comparison_path}", f"Use it:  {usage}"):
        console.print_result(line)
