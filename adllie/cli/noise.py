"""`adllie noise`"""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from adllie import console
from adllie.cli.argument_types import parse_path
from adllie.cli.shared_arguments import (
    add_device_argument,
    add_import_argument,
    add_weights_argument,
    open_command_network,
)
from adllie_arch.errors import UserError

if TYPE_CHECKING:
    import numpy as np

_Reader = tuple[Path, Callable[[], "np.ndarray"]]  # an image's path, and a function that decodes it


def _read_visible_pixels(path: Path) -> np.ndarray:
    from adllie_model.image_io.color import to_visible_srgb
    from adllie_model.image_io.photo import read_photo

    return to_visible_srgb(read_photo(path))


def _list_readers(inputs: list[Path]) -> list[_Reader]:
    """List the photos, then the images of each LMDB, whose paths are the database's with the image's name."""
    from adllie.photos.job_report import report_unsupported_files
    from adllie.photos.output_plan import find_photos
    from adllie_model.data.storage import is_database_path, open_store

    photo_inputs = [path for path in inputs if not is_database_path(path)]
    photos, unsupported_paths = find_photos(photo_inputs) if photo_inputs else ([], [])
    readers: list[_Reader] = [(photo.path, functools.partial(_read_visible_pixels, photo.path)) for photo in photos]
    for store in map(open_store, filter(is_database_path, dict.fromkeys(inputs))):
        if not (entries := store.list_entries()):
            raise UserError(f"{store.root} holds no images: correct the path")
        readers += [(store.root / name, functools.partial(store.read_image, address)) for name, address in entries]
    report_unsupported_files(unsupported_paths)
    return readers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=parse_path, nargs="+", metavar="IMAGE", help="photos, directories or LMDBs")
    parser.add_argument("--json", action="store_true", dest="as_json", help="print a list of {path, shot, read, gates}")
    add_weights_argument(parser)
    add_import_argument(parser)
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from adllie.photos.job_report import exit_on_failures
    from adllie_model.inference.engine import Engine

    readers = _list_readers(arguments.inputs)
    engine = Engine(open_command_network(arguments.weights), arguments.device)
    if not engine.network.predicts_noise:
        name = type(engine.network).__name__
        raise UserError(f"this {name} has no noise predictor: pass a Plus network's weights, or omit --weights")
    rows = []
    for path, read_pixels in readers:
        try:
            record = engine.describe_noise(read_pixels())
        except UserError as error:
            console.print_notice(error)
            continue
        rows.append({"path": str(path), **record})
        if not arguments.as_json:
            console.print_result(f"k {record['shot']:.2e}  sigma {record['read']:.2e}  {path}")
    if arguments.as_json:
        console.print_lines(json.dumps(rows, indent=2))
    exit_on_failures(len(readers) - len(rows), len(readers))
