"""`adllie profile`"""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adllie import console
from adllie.cli import shared_arguments as shared
from adllie.cli.argument_types import parse_non_negative_float, parse_path, parse_positive_int, parse_size
from adllie_arch.errors import UserError

if TYPE_CHECKING:
    from adllie.photos.network_loading import Settings
    from adllie_arch.backbone import Backbone


def _build_network(options: Any, settings: Settings) -> Backbone:
    """Validate and build a `network_g` block as training does. The weights are random."""
    from adllie_model.host.dependency import import_basicsr
    from adllie_model.options import parse_block

    import_basicsr()
    from adllie_model.plugin.builders import build_network

    return build_network({"network_g": parse_block(options, "network_g") | dict(settings)})


def _is_option_file(source: str) -> bool:
    path = Path(source)
    is_shipped_name = not path.suffix and not path.exists() and path.name.startswith(("train_", "test_"))
    return is_shipped_name or path.suffix.lower() in (".yml", ".yaml")


def _open_source(source: str, settings: Settings) -> Backbone:
    from adllie_arch.weights import MODEL_NAMES
    from adllie_arch.weights.published import PUBLISHED_WEIGHTS
    from adllie_model.option_files import load_option_file

    if not _is_option_file(source):
        if source.isidentifier() and source not in (*MODEL_NAMES, *PUBLISHED_WEIGHTS) and not Path(source).exists():
            return _build_network({"type": source}, settings)
        return shared.open_command_network(shared.split_weight_files(source), settings)
    return _build_network(load_option_file(parse_path(source), "network_g")["network_g"], settings)


def _tabulate_profiles(rows: list[dict[str, Any]], protocol: dict[str, Any]) -> str:
    from adllie_model.evaluation.score_files import escape_text, format_table
    from adllie_model.inference.profiling import describe_timing

    cells = [["network", "size", "parameters", "in defence", "GFLOPs", "GMACs", "ms", "peak MB"]]
    for row in rows:
        counts = [f"{row[key]:,}" for key in ("parameters", "defence_parameters")]
        costs = row["flops"] / 1e9, row["flops"] / 2e9, row["latency_ms"], row["peak_bytes"] / 1e6
        size = f"{row['height']}x{row['width']}"
        cells.append([escape_text(row["network"]), size, *counts, *(f"{value:,.2f}" for value in costs)])
    return format_table([cells], describe_timing(protocol))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="NETWORK",
        help="an option file, a checkpoint, a packaged model or a type name; join a network's files with commas",
    )
    add("--size", type=parse_size, action="append", dest="sizes", metavar="HxW", help="default: 400x600; repeatable")
    add("--batch-size", type=parse_positive_int, default=1, metavar="N", help="default: 1")
    add(
        "--seconds", type=parse_non_negative_float, default=3.0, metavar="S", help="minimum time to measure; default: 3"
    )
    add("--fast", action="store_true", help="time the optimizations of train.fast; on a GPU, compiling takes minutes")
    add("--json", action="store_true", dest="as_json", help="print JSON instead of the table")
    shared.add_settings_argument(parser)
    shared.add_import_argument(parser)
    shared.add_device_argument(parser)


def run(arguments: argparse.Namespace) -> None:

    from adllie_model.inference.profiling import build_timing_protocol, profile_network
    from adllie_model.runtime.device import choose_device
    from adllie_model.runtime.progress import track_progress

    target_device = choose_device(arguments.device)
    # All are opened first, so that a bad one is reported before any timing.
    networks = {source: _open_source(source, arguments.settings) for source in arguments.sources}
    rows = []
    for source, network in track_progress(networks.items(), "Profiling"):
        for height, width in arguments.sizes or [(400, 600)]:
            shape = arguments.batch_size, 3, height, width
            try:
                profile = profile_network(network, shape, target_device, arguments.seconds, arguments.fast)
            except UserError as error:
                raise UserError(f"cannot profile {source}: {error}") from error
            rows.append({"network": source, "height": height, "width": width, **dataclasses.asdict(profile)})
        network.cpu()  # frees the device for the next one
    protocol = build_timing_protocol(target_device, arguments.batch_size, arguments.fast)
    document = {"profiles": rows, "protocol": protocol}
    console.print_lines(json.dumps(document, indent=2) if arguments.as_json else _tabulate_profiles(rows, protocol))
