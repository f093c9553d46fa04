"""`adllie finetune`: trains on a user's photos, and reports the change on held-out scenes."""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
import shlex
import sys
from typing import TYPE_CHECKING

from adllie.argument_types import parse_non_negative_float, parse_non_negative_int, parse_path, parse_positive_int
from adllie.cli.shared_arguments import (
    add_camera_arguments,
    add_device_argument,
    add_import_argument,
    add_settings_argument,
    add_weights_argument,
    build_calibrated_pds,
    build_from_arguments,
    describe_camera,
    open_command_network,
)
from adllie_arch.errors import UserError, format_truncated_list

if TYPE_CHECKING:
    import torch

    from adllie_arch.backbone import Backbone
    from adllie_model.data.dataset import PairedDataset
    from adllie_model.training.data_record import DataRecord
    from adllie_model.training.finetune.run import FinetuneRun


def _build_trainable_copy(loaded: Backbone) -> Backbone:
    """A loaded network is frozen. A rebuilt one has only the parameters frozen that its constructor freezes."""
    from adllie_arch.loading import get_network_config
    from adllie_arch.registry import build_network

    network = build_network(get_network_config(loaded))
    network.load_state_dict(loaded.state_dict())
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UserError("the network has no trainable parameters: unfreeze some in its constructor")
    return network.eval()


def _compute_weights_digest(network: Backbone) -> str:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.real.float().numpy().tobytes())
    return digest.hexdigest()


def _list_caveats(held_out_set: PairedDataset, records: list[DataRecord], network: Backbone) -> list[str]:
    """Return the sentences that qualify the scores."""
    from adllie_model.training.data_record import find_trained_names
    from adllie_model.training.finetune.alignment import AlignedImages

    caveats = []
    if network.needs_tone_mapping:
        caveats.append("The scores measure restoration at the input's exposure: the tone mapping is not trained.")
    if isinstance(images := held_out_set.images, AlignedImages):
        if images.shifts:
            caveats.append(f"The references of {format_truncated_list(images.shifts)} were shifted into alignment.")
        if images.misaligned_names:
            caveats.append(f"No shift aligns these pairs, which were left out: {', '.join(images.misaligned_names)}.")
    else:
        caveats.append("The inputs are synthesized, so check the result on real low-light photos.")
    if names := find_trained_names(records, held_out_set.find_images(), held_out_set.sources[0].held_out_names):
        caveats.append(f"The initial weights were trained on {format_truncated_list(names)} of the held-out images.")
    return caveats


def _write_scores(finetune_run: FinetuneRun, caveats: list[str]) -> None:
    from adllie_model.evaluation.score_files import encode_json_numbers
    from adllie_model.files import open_atomic
    from adllie_model.training.finetune.run import find_best_validation

    history, config = finetune_run.history, finetune_run.config
    schedule = {"learning_rate": config.optim_g.lr, "warmup_iter": config.warmup_iter, "ema_decay": config.ema_decay}
    content = {
        "before": encode_json_numbers(history[0]),
        "after": encode_json_numbers(find_best_validation(history)),
        "history": [encode_json_numbers(entry) for entry in history],
        "chosen_on": [image.name for image in finetune_run.data.held_out_images],
        "caveats": caveats,
        "settings": dataclasses.asdict(finetune_run.settings) | schedule,
    }
    if camera := describe_camera(finetune_run.data.training_set.options.pds):
        content["camera"] = camera
    with open_atomic(finetune_run.directory.scores_path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def _print_report(finetune_run: FinetuneRun, caveats: list[str]) -> None:
    from adllie_arch.user_modules import list_imported_modules
    from adllie_model.training.finetune.run import find_best_validation

    before, after = finetune_run.history[0], find_best_validation(finetune_run.history)
    settings, directory = finetune_run.settings, finetune_run.directory
    print(f"{'':6}{'before':>9}{'after':>9}{'gain':>9}")
    for key, digits in (("psnr", 2), ("ssim", 4)):
        print(
            f"{key.upper():6}{before[key]:9.{digits}f}{after[key]:9.{digits}f}{after[key] - before[key]:+9.{digits}f}"
        )
    scenes = f"the held-out scenes (scenes: {settings.hold_out}, images: {len(finetune_run.data.held_out_images)})"
    if finetune_run.has_diverged:
        print(f"Training diverged at step {finetune_run.iteration}: lower --learning-rate.")
    if after is before:
        print(f"No step raised PSNR and kept SSIM on {scenes}: {directory.model_path.name} has the initial weights.")
        print(f"Try more --steps, more scenes, or a --learning-rate below {finetune_run.config.optim_g.lr:.1e}.")
    else:
        print(f"Step {after['step']} of {settings.steps} was chosen on {scenes}, so the gain may be optimistic.")
    imports = [argument for module in list_imported_modules() for argument in ("--import", module)]
    usage = shlex.join(
        ["adllie", "enhance", "PHOTOS", "-o", "OUTPUT", *imports, "--weights", str(directory.model_path)]
    )
    print(*caveats, f"Image:   {directory.comparison_path}", f"Use it:  {usage}", sep="\n")


def _print_plan(finetune_run: FinetuneRun, device: torch.device) -> None:
    training_set, config = finetune_run.data.training_set, finetune_run.config
    kind = "pairs" if training_set.options.dataroot_lq else "clean photos"
    start = f"Resuming at step {finetune_run.iteration}" if finetune_run.iteration else "Training"
    print(
        f"{start} on {len(training_set)} {kind}, on {device}: {config.total_iter} steps, learning rate "
        f"{config.optim_g.lr:.1e}, {config.warmup_iter} warm-up steps, EMA decay {config.ema_decay:.3g}.",
        file=sys.stderr,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    root_help = "a directory with low/ and high/, or of well-lit photos alone; with HIGH, the low-light images"
    parser.add_argument("root", type=parse_path, metavar="PAIRS", help=root_help)
    parser.add_argument("high", type=parse_path, nargs="?", metavar="HIGH", help="the reference images")
    output_help = "receives model.pth, before_after.png and scores.json; an interrupted run resumes from it"
    parser.add_argument("-o", "--output", type=parse_path, required=True, metavar="DIR", help=output_help)
    add_weights_argument(parser)
    add_import_argument(parser)
    add_settings_argument(parser)
    add_camera_arguments(parser, "each synthesized input gets a random one")
    for flag, default in (("--steps", 300), ("--batch-size", 4), ("--crop-size", 128)):
        parser.add_argument(flag, type=parse_positive_int, default=default, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--learning-rate", type=parse_non_negative_float, metavar="RATE", help="the peak; default: chosen from --steps"
    )
    parser.add_argument(
        "--hold-out", type=parse_positive_int, metavar="N", help="scenes to score on; default: a fifth, from 1 to 12"
    )
    parser.add_argument("--seed", type=parse_non_negative_int, default=0, metavar="N", help="default: %(default)s")
    add_device_argument(parser)
    parser.add_argument("--clean", action="store_true", help="use only the well-lit photos, and synthesize the inputs")
    parser.add_argument("--allow-brighter", action="store_true", help="accept inputs brighter than their references")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in DIR")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie.photos.manifest import compute_digest
    from adllie.photos.network_loading import list_weight_files
    from adllie_arch.checkpoint import load_weights, read_state
    from adllie_arch.loading import get_network_config
    from adllie_arch.registry import read_user_sources
    from adllie_model.image_io.images import write_image
    from adllie_model.runtime.device import choose_device
    from adllie_model.training.data_record import build_data_record, read_data_records
    from adllie_model.training.finetune.data import DataRoots, open_datasets
    from adllie_model.training.finetune.held_out import draw_comparison, load_held_out_images
    from adllie_model.training.finetune.output_directory import OutputDirectory
    from adllie_model.training.finetune.recipe import FinetuneSettings
    from adllie_model.training.finetune.run import FinetuneData, FinetuneRun

    run_settings, run_device = build_from_arguments(FinetuneSettings, arguments), choose_device(arguments.device)
    directory, weight_files = (
        OutputDirectory(arguments.output, arguments.overwrite),
        list_weight_files(arguments.weights),
    )
    directory.check_usable(weight_files, [arguments.root, *filter(None, [arguments.high])])
    calibrated_pds = build_calibrated_pds(arguments.camera, arguments.iso)
    torch.manual_seed(run_settings.seed)  # `--set plus=true` initializes new layers
    loaded = open_command_network(arguments.weights, arguments.settings)
    network = _build_trainable_copy(loaded)
    roots = DataRoots(arguments.root, arguments.high, arguments.clean, arguments.allow_brighter)
    training_set, held_out_set = open_datasets(roots, run_settings, network, calibrated_pds.profile, calibrated_pds.iso)
    if arguments.camera and training_set.options.dataroot_lq and not network.has_defence:
        raise UserError("--camera has no effect on pairs for a network without a defence: omit it, or add --clean")
    run_settings = dataclasses.replace(run_settings, hold_out=training_set.options.hold_out)
    records, record = read_data_records(weight_files), build_data_record(training_set.images)
    caveats = _list_caveats(held_out_set, records, network)
    metadata = {"network": get_network_config(loaded), "training_data": records + [record] * (record not in records)}
    fingerprint = {f"--{key.replace('_', '-')}": value for key, value in dataclasses.asdict(run_settings).items()}
    fingerprint |= {
        "--weights": _compute_weights_digest(network),
        "--set": json.dumps(metadata["network"]),
        "--import": compute_digest(sources) if (sources := read_user_sources()) else None,
        "--camera or --iso": arguments.camera and json.dumps(describe_camera(calibrated_pds)),
        "its images": [record, bool(training_set.options.dataroot_lq)],
    }
    data = FinetuneData(training_set, load_held_out_images(held_out_set))

    with directory.open_run(fingerprint) as state:
        finetune_run = FinetuneRun(network, data, run_settings, directory, metadata, run_device)
        if state:
            finetune_run.restore(state)
        _print_plan(finetune_run, run_device)
        if signal_number := finetune_run.train():
            print(f"Stopped and saved at step {finetune_run.iteration}. Repeat the command to resume.", file=sys.stderr)
            sys.exit(128 + signal_number)
        load_weights(finetune_run.ema, read_state(directory.model_path), directory.model_path)
        comparison = draw_comparison(network.to(run_device), finetune_run.ema, data.held_out_images)
        write_image(directory.comparison_path, comparison)
        _write_scores(finetune_run, caveats)
    _print_report(finetune_run, caveats)
