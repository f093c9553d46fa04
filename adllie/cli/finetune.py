"""`adllie finetune`: trains on a user's photos, and reports the change on held-out scenes."""

import argparse
import dataclasses
import json
import sys

from adllie import console
from adllie.cli import shared_arguments as shared
from adllie.cli.argument_types import parse_non_negative_float, parse_non_negative_int, parse_path, parse_positive_int
from adllie_arch.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    root_help = "a directory with low/ and high/, or of well-lit photos alone; with HIGH, the low-light images"
    parser.add_argument("root", type=parse_path, metavar="PAIRS", help=root_help)
    parser.add_argument("high", type=parse_path, nargs="?", metavar="HIGH", help="the reference images")
    output_help = "receives model.pth, before_after.png and scores.json; an interrupted run resumes from it"
    parser.add_argument("-o", "--output", type=parse_path, required=True, metavar="DIR", help=output_help)
    shared.add_weights_argument(parser)
    shared.add_import_argument(parser)
    shared.add_settings_argument(parser)
    defend_help = "add the defence, and train only its predictor and experts: the other weights stay unchanged"
    parser.add_argument("--defend", action="store_true", help=defend_help)
    shared.add_camera_arguments(parser, "each synthesized input gets a random one")
    for flag, default in (("--steps", 300), ("--batch-size", 4), ("--crop-size", 128)):
        parser.add_argument(flag, type=parse_positive_int, default=default, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--learning-rate", type=parse_non_negative_float, metavar="RATE", help="the peak; default: chosen from --steps"
    )
    parser.add_argument(
        "--hold-out", type=parse_positive_int, metavar="N", help="scenes to score on; default: a fifth, from 1 to 12"
    )
    parser.add_argument("--seed", type=parse_non_negative_int, default=0, metavar="N", help="default: %(default)s")
    shared.add_device_argument(parser)
    parser.add_argument("--clean", action="store_true", help="use only the well-lit photos, and synthesize the inputs")
    parser.add_argument("--allow-brighter", action="store_true", help="accept inputs brighter than their references")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in DIR")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie.finetune import data, report
    from adllie.finetune.recipe import FinetuneSettings
    from adllie.finetune.run import FinetuneRun, OutputDirectory, build_fingerprint, build_trainable_copy
    from adllie.photos.network_loading import list_weight_files
    from adllie_arch.loading import get_network_config
    from adllie_model.runtime.device import choose_device
    from adllie_model.training.data_record import build_data_record, read_data_records

    settings, device = shared.build_from_arguments(FinetuneSettings, arguments), choose_device(arguments.device)
    directory = OutputDirectory(arguments.output, arguments.overwrite)
    weight_files = list_weight_files(arguments.weights)
    directory.check_usable(weight_files, [arguments.root, *filter(None, [arguments.high])])
    pds = shared.build_calibrated_pds(arguments.camera, arguments.iso)
    torch.manual_seed(settings.seed)  # an added defence has new layers
    network_settings = [*arguments.settings, ("plus", True)] if settings.defend else arguments.settings
    loaded = shared.open_command_network(arguments.weights, network_settings)
    network, roots = build_trainable_copy(loaded), shared.build_from_arguments(data.DataRoots, arguments)
    training_set, held_out_set = data.open_datasets(roots, settings, network, pds.profile, pds.iso)
    has_inputs = bool(training_set.options.dataroot_lq)
    if arguments.camera and has_inputs and not network.has_defence:
        raise UserError("--camera has no effect on pairs for a network without a defence: omit it, or add --clean")
    settings = dataclasses.replace(settings, hold_out=training_set.options.hold_out)
    records, record = read_data_records(weight_files), build_data_record(training_set.images)
    caveats, config = report.list_caveats(held_out_set, records, network, settings.defend), get_network_config(loaded)
    metadata = {"network": config, "training_data": records if record in records else [*records, record]}
    fingerprint = build_fingerprint(network, config, settings) | {
        "--camera or --iso": arguments.camera and json.dumps(shared.describe_camera(pds)),
        "its images": [record, has_inputs],
    }
    held_out_images = data.load_held_out_images(held_out_set, settings.defend)

    with directory.open_run(fingerprint) as state:
        finetune_run = FinetuneRun(network, training_set, held_out_images, settings, directory, metadata, device)
        if state:
            finetune_run.restore(state)
        if signal_number := finetune_run.train():
            console.print_notice(f"stopped and saved at step {finetune_run.iteration}: repeat the command to resume")
            sys.exit(128 + signal_number)
        report.write_results(finetune_run, caveats, shared.describe_camera(training_set.options.pds))
    report.print_summary(finetune_run, caveats)
