"""`adllie benchmark`"""

from __future__ import annotations

import argparse
import importlib.util
from typing import TYPE_CHECKING

from adllie import console
from adllie.cli import shared_arguments as shared
from adllie.cli.argument_types import parse_non_negative_float, parse_path, parse_size
from adllie.cli.figure import add_images_argument
from adllie.cli.report import FORMATS_BY_SUFFIX
from adllie_arch.errors import UserError, require_extra
from adllie_model.metrics.registry import build_metrics, requires_reference

if TYPE_CHECKING:
    from adllie_arch.backbone import Backbone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=parse_path, metavar="DATASET", help="a data set's root, or a directory or an LMDB of inputs")
    add("references", type=parse_path, nargs="?", metavar="REFERENCES", help="a directory or an LMDB")
    shared.add_checkpoint_arguments(parser, required=True)
    shared.add_metric_arguments(parser, "psnr,ssim, or niqe without references")
    add("--size", type=parse_size, metavar="HxW", help="of the input for FLOPs and time; default: the first image's")
    add("--seconds", type=parse_non_negative_float, default=3.0, metavar="S", help="minimum time to measure latency")
    add("-o", "--output", type=parse_path, metavar="DIR", help="also write Markdown, CSV, LaTeX and the crops")
    add("--overwrite", action="store_true", help="replace existing outputs")
    add_images_argument(parser)


def _render_crops(arguments: argparse.Namespace, networks: dict[str, Backbone], is_paired: bool) -> bytes:
    require_extra("matplotlib", "--images")
    from adllie.experiments import crops
    from adllie.robustness.plots import render_figure

    references = (arguments.references or arguments.inputs) if is_paired else None
    rows = crops.build_comparisons(
        arguments.inputs, references, [*networks.items()], arguments.images, arguments.device
    )
    return render_figure(crops.plot_comparisons(rows), "png")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie.experiments.report import Report
    from adllie.experiments.results import Result
    from adllie_model.data.pairing import find_split
    from adllie_model.evaluation.image_sets import score_images
    from adllie_model.evaluation.scoring import Scorer
    from adllie_model.inference import profiling
    from adllie_model.runtime.device import choose_device

    inputs, references, directory = arguments.inputs, arguments.references, arguments.output
    if arguments.images and not directory:
        raise UserError("--images selects the crops of a file: add -o DIR")
    for name in ("crops.png", *(f"benchmark{suffix}" for suffix in FORMATS_BY_SUFFIX)) if directory else ():
        shared.check_new_file(directory / name, arguments.overwrite)
    images = find_split(inputs, references or inputs, "test")
    is_paired = images.low is not images.high
    metric_names = arguments.metrics or (["psnr", "ssim"] if is_paired else ["niqe"])
    if not is_paired and (
        flag := next(filter(requires_reference, metric_names), arguments.match_mean and "--match-mean")
    ):
        raise UserError(f"{flag} needs references: pass their directory after {inputs}")
    metrics = build_metrics(metric_names, dict(arguments.metric_weights))
    device = choose_device(arguments.device, torch.float64)  # the metrics' dtype
    checkpoints, runs = shared.name_checkpoints(arguments.weights)
    rows: dict[str, list[Backbone]] = {}  # a sweep's row has a network for each seed
    for name, files in checkpoints.items():
        network = shared.open_command_network(files, arguments.settings)
        rows.setdefault(runs[name].row if name in runs else name, []).append(network)

    contents = {}
    if directory and not arguments.images and not importlib.util.find_spec("matplotlib"):
        console.print_notice("writing the tables only: for the crops, run `pip install matplotlib`")
    elif directory:  # before the scoring, so that an error in --images is reported early
        contents["crops.png"] = _render_crops(arguments, {name: row[0] for name, row in rows.items()}, is_paired)
    height, width = arguments.size or images.load(images.pairs[0])[0].shape[:2]
    results = []
    for name, networks in rows.items():
        try:
            profile = profiling.profile_network(networks[0], (1, 3, height, width), device, arguments.seconds)
            scores = []
            for network in networks:
                score_images(scorer := Scorer(metrics, arguments.match_mean), images, is_paired, device, network)
                scores.append(scorer.finish(parameters=profile.parameters))
                network.cpu()  # frees the device for the next one
        except UserError as error:
            raise UserError(f"cannot benchmark {name}: {error}") from error
        results.append(Result(name, scores, [], costs={"GFLOPs": profile.flops / 1e9, "ms": profile.latency_ms}))
    notes = [f"Test set: {inputs}.", f"GFLOPs and ms are of one {height}x{width} image, without tone mapping."]
    report = Report(results, extra_notes=notes + profiling.describe_timing(profiling.build_timing_protocol(device)))
    console.print_document(report.format_text())
    contents |= {f"benchmark{suffix}": report.format_text(name).encode() for suffix, name in FORMATS_BY_SUFFIX.items()}
    for name, content in contents.items() if directory else ():
        shared.write_new_file(directory / name, content, arguments.overwrite)
