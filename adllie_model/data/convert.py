"""Writes data sets as LMDB databases in BasicSR's layout. A failed conversion writes no database."""

import contextlib
import functools
import os
import platform
import shutil
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import lmdb
import numpy as np
import psutil
from tqdm import tqdm

from adllie_arch.errors import UserError
from adllie_model.data.integrity import check_not_swapped, compute_brightness_ratio
from adllie_model.data.pairing import Pair, PairedImages
from adllie_model.data.storage import (
    DATABASE_NAMES,
    META_INFO_FILE,
    PARTIAL_DIRECTORY,
    THREAD_COUNT,
    THUMBNAILS_FILE,
    TILES_FILE,
    make_lmdb_key,
    make_thumbnail,
)
from adllie_model.data.tiled_image import append_tiles, encode_tiles
from adllie_model.image_io.images import is_plain_png
from adllie_model.image_io.opencv import encode_rgb
from adllie_model.runtime.progress import track_progress

_IDLE_TIMEOUT_SECONDS = 3600
_MAX_KEY_BYTES = 511  # LMDB's limit
_MAP_MARGIN_BYTES = 1 << 20  # for tree pages and padding
_PAIRS_PER_THREAD = 4  # in one transaction; this bounds the memory in use


def _is_running(work_directory: Path) -> bool:
    """Return True if the directory, named `<process ID>@<host>`, belongs to another live process on this host."""
    process_id, _, host = work_directory.name.partition("@")
    is_local = host == platform.node() and process_id.isdecimal()
    return is_local and int(process_id) != os.getpid() and psutil.pid_exists(int(process_id))


def _is_idle(work_directory: Path) -> bool:
    with contextlib.suppress(OSError):  # its process renamed a file
        modification_time = max(path.stat().st_mtime for path in (work_directory, *work_directory.rglob("*")))
        return time.time() - modification_time > _IDLE_TIMEOUT_SECONDS
    return False


@contextlib.contextmanager
def open_scratch_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory of this process under `directory`, after deleting those of killed conversions."""
    parent, is_new_directory = directory / PARTIAL_DIRECTORY, not directory.exists()
    for other in list(parent.glob("*")):
        is_idle = _is_idle(other)
        if _is_running(other) and not is_idle:
            raise UserError(
                f"another conversion ({other.name}) is writing to {directory}: wait, or choose another path"
            )
        if is_idle or other.name.endswith(f"@{platform.node()}"):  # a process on another host cannot be queried
            shutil.rmtree(other, ignore_errors=True)
    work_directory = parent / f"{os.getpid()}@{platform.node()}"
    work_directory.mkdir(parents=True)
    try:
        yield work_directory
    finally:
        shutil.rmtree(work_directory, ignore_errors=True)
        with contextlib.suppress(OSError):  # not empty
            parent.rmdir()
            if is_new_directory:
                directory.rmdir()


class ConversionJob(NamedTuple):
    images: PairedImages
    database_names: tuple[str, ...] = DATABASE_NAMES  # a single name for unpaired images


class _Record(NamedTuple):
    key: str
    parts: list[bytes]  # a PNG file, or its tiles
    shape: tuple[int, ...]
    itemsize: int


def _put_values(environment: "lmdb.Environment", items: list[tuple[bytes, bytes]]) -> None:
    """Commit `items`, growing the map only as far as needed: on Windows its size becomes the file's size."""
    used_bytes = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    extra_bytes = sum(len(value) for _, value in items) + _MAP_MARGIN_BYTES
    while True:
        environment.set_mapsize(max(used_bytes + extra_bytes, environment.info()["map_size"]))
        with contextlib.suppress(lmdb.MapFullError):
            with environment.begin(write=True) as transaction:
                transaction.cursor().putmulti(items)
            return
        extra_bytes *= 2


@dataclass(frozen=True)
class Converter:
    threads: int | None = None
    overwrite: bool = False
    tiled: bool = False
    allow_brighter: bool = False

    def _encode_pair(self, job: ConversionJob, pair: Pair) -> tuple[list[_Record], float, np.ndarray]:
        """Return a record for each database, the pair's brightness ratio, and its reference's thumbnail."""
        images, key = job.images, make_lmdb_key(pair.name)
        if len(key) > _MAX_KEY_BYTES:
            raise UserError(f"the name of {images.low.root / pair.low} is too long for an LMDB key: shorten it")
        low = images.low.read_image_and_bytes(pair.low)  # decoding verifies the file
        high = low if images.high is images.low else images.high.read_image_and_bytes(pair.high)
        images.check_shapes(pair, low[0].shape, high[0].shape)
        records = []
        for image, content in (low, high)[: len(job.database_names)]:
            if self.tiled:
                parts = encode_tiles(image)
            else:
                # Stock BasicSR ignores profiles, so every value stores the upright sRGB pixels themselves.
                parts = [content if is_plain_png(content) else encode_rgb(image, ".png")]
            records.append(_Record(key, parts, image.shape, image.itemsize))
        return records, compute_brightness_ratio(low[0], high[0]), make_thumbnail(high[0])

    def _append_records(self, environment: "lmdb.Environment", records: list[_Record]) -> None:
        directory, values = Path(environment.path()), [record.parts[0] for record in records]
        if self.tiled:
            with (directory / TILES_FILE).open("ab") as tiles:
                values = [append_tiles(tiles, *record[1:]) for record in records]
        _put_values(environment, [(record.key.encode(), value) for record, value in zip(records, values, strict=True)])
        with (directory / META_INFO_FILE).open("a", encoding="ascii", newline="\n") as file:
            file.writelines(f"{key}.png ({shape[0]},{shape[1]},3) 1\n" for key, _, shape, _ in records)

    def _write_job(self, job: ConversionJob, directory: Path, progress_bar: tqdm) -> list[np.ndarray]:
        pairs, threads = job.images.pairs, self.threads or THREAD_COUNT
        ratios: list[float] = []
        thumbnails: list[np.ndarray] = []
        directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(threads))
            environments = [
                stack.enter_context(
                    lmdb.open(str(directory / name), map_size=_MAP_MARGIN_BYTES, sync=False, lock=False)
                )
                for name in job.database_names
            ]
            chunk_size = threads * _PAIRS_PER_THREAD
            for start in range(0, len(pairs), chunk_size):
                results = list(pool.map(functools.partial(self._encode_pair, job), pairs[start : start + chunk_size]))
                for side, environment in enumerate(environments):
                    self._append_records(environment, [records[side] for records, _, _ in results])
                ratios += [ratio for _, ratio, _ in results]
                thumbnails += [thumbnail for _, _, thumbnail in results]
                progress_bar.update(len(results))
        if not self.allow_brighter:
            check_not_swapped(job.images, dict(enumerate(ratios)), "pass --allow-brighter")
        keys = [make_lmdb_key(pair.name) for pair in pairs]
        np.savez(directory / job.database_names[-1] / THUMBNAILS_FILE, keys=keys, thumbnails=thumbnails)
        for path in directory.glob("*.lmdb/*"):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        return thumbnails

    def __call__(self, jobs: Mapping[Path, ConversionJob], directory: Path) -> dict[Path, list[np.ndarray]]:
        """Write each job to its subdirectory of `directory`, and return the thumbnails of its references."""
        existing_paths = [
            subdirectory / name
            for subdirectory in jobs
            for name in DATABASE_NAMES
            if (directory / subdirectory / name).exists()
        ]
        if existing_paths and not self.overwrite:
            raise UserError(
                f"{directory / existing_paths[0]} already exists: choose another directory, or pass --overwrite"
            )
        pair_counts = {subdirectory: len(job.images.pairs) for subdirectory, job in jobs.items()}
        with (
            open_scratch_directory(directory) as work_directory,
            track_progress(None, "Converting", sum(pair_counts.values())) as progress_bar,
        ):
            try:  # smallest first, as an error in one split often affects all
                thumbnails = {}
                for subdirectory in sorted(jobs, key=pair_counts.__getitem__):
                    new_directory = work_directory / "new" / subdirectory
                    thumbnails[subdirectory] = self._write_job(jobs[subdirectory], new_directory, progress_bar)
            except (lmdb.Error, OSError) as error:
                raise UserError(
                    f"cannot write to {directory} ({error}): free disk space, or choose another path"
                ) from None
            for subdirectory in jobs:
                (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            for index, path_to_replace in enumerate(existing_paths):  # all first, so old and new are never paired
                (directory / path_to_replace).rename(work_directory / f"old-{index}")
            for subdirectory, job in jobs.items():
                for name in job.database_names:
                    (work_directory / "new" / subdirectory / name).rename(directory / subdirectory / name)
        return thumbnails


def write_databases(images: PairedImages, directory: Path, threads: int | None = None, overwrite: bool = False) -> None:
    """Write `directory`/lq.lmdb and gt.lmdb. They appear only when both are complete."""
    Converter(threads, overwrite)({Path(): ConversionJob(images)}, directory)
