"""`adllie evaluate`"""

import argparse

from adllie import console
from adllie.cli import shared_arguments as shared
from adllie.cli.argument_types import parse_path
from adllie_arch.errors import UserError
from adllie_model.metrics.registry import build_metrics, requires_reference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("outputs", type=parse_path, metavar="OUTPUTS", help="a directory, an LMDB or a file; inputs with --weights")
    add("references", type=parse_path, nargs="?", metavar="REFERENCES", help="likewise, or a dataset root")
    shared.add_metric_arguments(parser, "psnr,ssim, or niqe without references")
    add("--per-image", action="store_true", help="add a table row for each image")
    add("--json", action="store_true", help="print JSON instead of the table")
    add("-o", "--output", type=parse_path, action="append", default=[], metavar="FILE", help="a .json or a .csv")
    add("--suffix", default="", metavar="TEXT", help="suffix of the file names in OUTPUTS, ignored for pairing")
    add("--weights", type=parse_path, action="append", metavar="W", help="enhance first; repeat for each of its files")
    shared.add_settings_argument(parser)
    shared.add_import_argument(parser)
    add("--self-ensemble", action="store_true", help="with --weights, average over eight flips and rotations")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from adllie_model.evaluation import image_sets, score_files
    from adllie_model.evaluation.scoring import Scorer
    from adllie_model.inference.profiling import count_parameters
    from adllie_model.runtime.device import choose_device

    outputs, references = arguments.outputs, arguments.references
    metrics = arguments.metrics or (["psnr", "ssim"] if references else ["niqe"])
    if (name := next(filter(requires_reference, metrics), arguments.match_mean and "--match-mean")) and not references:
        raise UserError(f"{name} needs references: pass their directory after {outputs}")
    if (arguments.self_ensemble or arguments.settings) and not arguments.weights:
        flag = "--set" if arguments.settings else "--self-ensemble"
        raise UserError(f"{flag} requires a network: add --weights, and pass the inputs instead of the results")
    for file in arguments.output:
        if file.suffix.lower() not in (".json", ".csv"):
            raise UserError(f"cannot write scores as {file}: end the name in .json or .csv")
        shared.check_writable(file)
    scoring_device = choose_device(arguments.device, torch.float64)  # the metrics' dtype
    images = image_sets.find_images(outputs, references, arguments.suffix)
    scorer = Scorer(build_metrics(metrics, dict(arguments.metric_weights)), arguments.match_mean)
    network = shared.open_command_network(arguments.weights, arguments.settings) if arguments.weights else None
    image_sets.score_images(scorer, images, bool(references), scoring_device, network, arguments.self_ensemble)
    scores = scorer.finish(
        arguments.self_ensemble,
        weights=arguments.weights and [str(file) for file in arguments.weights],
        parameters=count_parameters(network) if network else None,
        settings=dict(arguments.settings),
        images=str(outputs),
        references=references and str(references),
    )
    if arguments.json:
        console.print_lines(score_files.format_json(score_files.encode_scores(scores)))
        for line in score_files.describe_missing_scores(scores):
            console.print_notice(line)
    else:
        console.print_lines(score_files.tabulate_scores(scores, arguments.per_image))
    for file in arguments.output:
        score_files.write_scores(scores, file)
