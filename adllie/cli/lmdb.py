"""`adllie lmdb`"""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from adllie import console
from adllie.cli.argument_types import parse_non_negative_int, parse_path
from adllie_arch.errors import UserError, format_truncated_list

if TYPE_CHECKING:
    import numpy as np

    from adllie_model.data.convert import ConversionJob

_MAX_LISTED_GROUPS = 4  # enough to list cameras, but not clips


def _plan_jobs(root: Path, high: Path | None, clean: bool) -> dict[Path, ConversionJob]:
    from adllie_model.data.convert import ConversionJob
    from adllie_model.data.layouts import find_datasets, reject_unknown_roles
    from adllie_model.data.pairing import find_pairs, find_split, match_pairs
    from adllie_model.data.storage import DATABASE_NAMES, open_store

    if clean and high:
        raise UserError("--clean takes one directory of photos: omit --clean or HIGH")
    if clean:
        return {Path("train"): ConversionJob(find_split(None, root, "train"), DATABASE_NAMES[1:])}
    if high and (high.resolve() != root.resolve() or not find_datasets(open_store(root))):
        return {Path(): ConversionJob(find_pairs(root, high))}
    store = open_store(root)
    datasets = find_datasets(store)
    if any(
        sides.high.list_entries() or split == "train" for splits in datasets.values() for split, sides in splits.items()
    ):
        return {
            Path(label if len(datasets) > 1 else "", split): ConversionJob(match_pairs(sides))
            for label, splits in datasets.items()
            for split, sides in sorted(splits.items(), key=lambda item: item[0] != "train")
        }
    reject_unknown_roles(store)
    return {Path("test"): ConversionJob(find_split(root, None, "test"), DATABASE_NAMES[:1])}


def _format_summary(job: ConversionJob, directory: Path) -> str:
    from adllie_model.data.storage import DATABASE_NAMES

    pairs = job.images.pairs
    content_by_databases = {
        DATABASE_NAMES: "pairs",
        DATABASE_NAMES[:1]: "images without references",
        DATABASE_NAMES[1:]: "clean photos",
    }
    groups = Counter(pair.name.partition("/")[0] for pair in pairs if "/" in pair.name)
    detail = ", ".join(f"{group} {count}" for group, count in groups.items())
    detail = f" ({detail if len(groups) <= _MAX_LISTED_GROUPS else f'{len(groups)} directories'})" if groups else ""
    paths = " and ".join(str(directory / name) for name in job.database_names)
    return f"{len(pairs)} {content_by_databases[job.database_names]}{detail} in {paths}"


def _format_overlap(
    split: str, job: ConversionJob, thumbnails: list[np.ndarray], training_thumbnails: list[np.ndarray]
) -> str:
    from adllie_model.data.scenes import find_training_overlap

    is_repeated = find_training_overlap(job.images.pairs, thumbnails, training_thumbnails)
    repeated = [scene for scene in is_repeated if is_repeated[scene]]
    line = f"{len(repeated)} of the {len(is_repeated)} {split} scenes also occur in training"
    return f"{line}: {format_truncated_list(repeated, 20)}. To score unseen scenes, set hold_out" if repeated else line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "root", type=parse_path, metavar="ROOT", help="an extracted dataset, or the low-light images if HIGH is given"
    )
    parser.add_argument("high", type=parse_path, nargs="?", metavar="HIGH", help="the reference images")
    output_help = "receives train/ and test/, each with lq.lmdb and gt.lmdb; with HIGH, only the two databases"
    parser.add_argument("-o", "--output", type=parse_path, required=True, metavar="DIR", help=output_help)
    parser.add_argument(
        "--tiled", action="store_true", help="faster crops from large datasets; stock BasicSR cannot read it"
    )
    parser.add_argument("--clean", action="store_true", help="ROOT holds only well-lit photos: write DIR/train/gt.lmdb")
    parser.add_argument(
        "--allow-brighter", action="store_true", help="accept inputs much brighter than their references"
    )
    parser.add_argument("--threads", type=parse_non_negative_int, metavar="N", help="default: one per core, up to 16")
    parser.add_argument("--overwrite", action="store_true", help="replace existing databases")


def run(arguments: argparse.Namespace) -> None:
    from adllie_model.data.convert import Converter

    jobs = _plan_jobs(arguments.root, arguments.high, arguments.clean)
    converter = Converter(arguments.threads, arguments.overwrite, arguments.tiled, arguments.allow_brighter)
    thumbnails = converter(jobs, arguments.output)
    for subdirectory, job in jobs.items():
        console.print_result(_format_summary(job, arguments.output / subdirectory))
        if subdirectory.name in ("val", "test") and (train := subdirectory.with_name("train")) in jobs:
            console.print_result(_format_overlap(subdirectory.name, job, thumbnails[subdirectory], thumbnails[train]))
