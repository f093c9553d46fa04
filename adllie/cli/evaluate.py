"""`adllie evaluate`"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from adllie import console
from adllie.argument_types import parse_path
from adllie.cli.shared_arguments import (
    add_import_argument,
    add_metric_arguments,
    add_settings_argument,
    check_writable,
    open_command_network,
)
from adllie_arch.errors import UserError
from adllie_model.metrics.registry import build_metrics, requires_reference

if TYPE_CHECKING:
    from adllie_model.data.pairing import PairedImages


def _find_images(outputs: Path, references: Path | None, suffix: str) -> PairedImages:
    from adllie_model.data.layouts import StorePair
    from adllie_model.data.pairing import Pair, PairedImages, find_pairs, match_pairs
    from adllie_model.data.storage import DirectoryStore, open_store

    if not outputs.is_file():
        if references:
            return find_pairs(outputs, references, "{}" + suffix)
        store = open_store(outputs)
        return match_pairs(StorePair(store, store))  # every image, regardless of subdirectory names
    reference_file = references or outputs
    if not reference_file.is_file():
        raise UserError(f"{outputs} is a file but {reference_file} is not: pass two files or two directories")
    low, high = (
        DirectoryStore(file.parent).make_subset([(file.stem, file.name)]) for file in (outputs, reference_file)
    )
    return PairedImages(low, high, [Pair(outputs.stem, outputs.name, reference_file.name)])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "outputs",
        type=parse_path,
        metavar="OUTPUTS",
        help="a directory, an LMDB or a file of outputs, or inputs with --weights",
    )
    add(
        "references",
        type=parse_path,
        nargs="?",
        metavar="REFERENCES",
        help="a directory, an LMDB, a file or a dataset root",
    )
    add_metric_arguments(parser, "psnr,ssim, or niqe without references")
    add("--per-image", action="store_true", help="add a table row for each image")
    add("--json", action="store_true", help="print JSON instead of the table")
    add(
        "-o",
        "--output",
        type=parse_path,
        action="append",
        default=[],
        metavar="FILE",
        help="also write a .json or a .csv",
    )
    add("--suffix", default="", metavar="TEXT", help="suffix of the file names in OUTPUTS, ignored for pairing")
    add(
        "--weights",
        type=parse_path,
        action="append",
        metavar="W",
        help="enhance with this checkpoint or packaged model first; repeat for a multi-file network",
    )
    add_settings_argument(parser)
    add_import_argument(parser)
    add("--self-ensemble", action="store_true", help="with --weights, average over eight flips and rotations")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie_model.evaluation.image_sets import score_images
    from adllie_model.evaluation.score_files import (
        FORMATTERS,
        describe_missing_scores,
        format_json,
        format_table,
        write_scores,
    )
    from adllie_model.evaluation.scoring import Scorer
    from adllie_model.inference.profiling import count_parameters
    from adllie_model.runtime.device import choose_device

    metrics = arguments.metrics or (["psnr", "ssim"] if arguments.references else ["niqe"])
    reference_options = [name for name in metrics if requires_reference(name)]
    reference_options += ["--match-mean"] * arguments.match_mean
    if reference_options and not arguments.references:
        raise UserError(f"{reference_options[0]} needs references: pass their directory after {arguments.outputs}")
    if (arguments.self_ensemble or arguments.settings) and not arguments.weights:
        flag = "--set" if arguments.settings else "--self-ensemble"
        raise UserError(f"{flag} requires a network: add --weights, and pass the inputs instead of the results")
    for file in arguments.output:
        if file.suffix.lower() not in FORMATTERS:
            raise UserError(f"cannot write scores as {file}: end the name in {' or '.join(FORMATTERS)}")
        check_writable(file)
    scoring_device = choose_device(arguments.device, torch.float64)  # the metrics' dtype
    images = _find_images(arguments.outputs, arguments.references, arguments.suffix)
    scorer = Scorer(build_metrics(metrics, dict(arguments.metric_weights)), arguments.match_mean)
    network = open_command_network(arguments.weights, arguments.settings) if arguments.weights else None
    score_images(scorer, images, bool(arguments.references), scoring_device, network, arguments.self_ensemble)
    scores = scorer.finish(
        arguments.self_ensemble,
        weights=arguments.weights and [str(file) for file in arguments.weights],
        parameters=count_parameters(network) if network else None,
        settings=dict(arguments.settings),
        images=str(arguments.outputs),
        references=arguments.references and str(arguments.references),
    )
    console.print_lines(format_json(scores) if arguments.json else format_table(scores, arguments.per_image))
    for line in describe_missing_scores(scores) if arguments.json else ():
        console.print_notice(line)
    for file in arguments.output:
        write_scores(scores, file)
