"""Digests of the inputs that affect a job's result: options, data, weights and source code."""

import functools
import hashlib
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

from tqdm import tqdm

import adllie_arch
import adllie_model
from adllie.ablation.option_blocks import IGNORED_KEYS, Options
from adllie_arch.errors import UserError
from adllie_arch.networks import NETWORKS
from adllie_arch.registry import ENTRY_POINT_GROUP
from adllie_arch.user_modules import read_imported_sources
from adllie_arch.weights import resolve_weights_path
from adllie_model.data.storage import META_INFO_FILE, TILES_FILE, LmdbStore, open_store

_PATH_KEY_PATTERN = re.compile(r"dataroot_.*|weights|camera|meta_info_file|resume_state|pretrain_network_g.*")
_SOURCE_DIRECTORIES = tuple(Path(package.__file__ or "").parent for package in (adllie_arch, adllie_model))
_SCORING_PACKAGES = ("evaluation", "inference", "metrics")  # validation does not change the last checkpoint


class MissingPathError(UserError):
    """The options name a file or data root that does not exist."""


def compute_short_digest(content: Any) -> str:
    """Return 10 hexadecimal digits for data that JSON can encode."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:10]


def _list_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise MissingPathError(
            f"there is no {path}: {'create it with `adllie lmdb`, or ' * (path.suffix == '.lmdb')}correct the path"
        )
    store = open_store(path)
    if isinstance(store, LmdbStore):
        return [path / name for name in ("data.mdb", META_INFO_FILE, TILES_FILE) if (path / name).exists()]
    images = [path / address for _, address in store.list_entries()]
    return images or sorted(file for file in path.rglob("*") if file.is_file())  # a user's dataset class may read any


@functools.cache
def compute_content_digest(path: Path) -> str:
    """Hash the contents of a file or data root: a copy changes mtimes, and an edit may keep the file sizes."""
    files = _list_files(path)
    digest = hashlib.sha256()
    size = sum(file.stat().st_size for file in files)
    with tqdm(total=size, desc=f"Reading {path}", unit="B", unit_scale=True, leave=False, disable=None) as progress_bar:
        for file in files:
            digest.update(json.dumps([file.relative_to(path).as_posix(), file.stat().st_size]).encode())
            with file.open("rb") as stream:
                while chunk := stream.read(1 << 20):
                    digest.update(chunk)
                    progress_bar.update(len(chunk))
    return digest.hexdigest()


@functools.cache
def compute_code_digest(is_training: bool) -> str:
    """Hash the source files that a job runs. Reading them as text makes the digest independent of line endings."""
    sources = {
        file.relative_to(directory.parent).as_posix(): file.read_text("utf-8")
        for directory in _SOURCE_DIRECTORIES
        for file in directory.rglob("[!.]*.py")
        if not (is_training and file.relative_to(directory).parts[0] in _SCORING_PACKAGES)
    }
    return hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()


@functools.cache
def _list_entry_point_modules() -> list[str]:
    return sorted({entry_point.module for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)})


def compute_import_digest(opt: Options) -> str:
    """Hash the source of the modules under `imports`, and of the entry points unless the network is built in."""
    plugins = [] if opt["network_g"]["type"] in NETWORKS else _list_entry_point_modules()
    return compute_short_digest(read_imported_sources([*(opt.get("imports") or []), *plugins]))


def _is_path_option(key: str, value: Any) -> bool:
    if key == "weights" and re.fullmatch(r"\w+", str(value)):  # a user's loss may take a name, such as "imagenet"
        return Path(str(value)).is_file()
    return bool(value and isinstance(value, str | int) and _PATH_KEY_PATTERN.fullmatch(key))


def compute_fingerprint(block: Any) -> Any:
    """Return the options that affect the result, with paths replaced by digests. Makes paths absolute in place."""
    if isinstance(block, list):
        return [compute_fingerprint(value) for value in block]
    if not isinstance(block, dict):
        return float(block) if type(block) is int else block  # 1 and 1.0 must hash equally
    fingerprint = {}
    for key, value in block.items():
        if key == "network_g":  # a constructor's keywords may have any name
            fingerprint[key] = value
        elif _is_path_option(key, value):
            is_weights = key == "weights" or key.startswith("pretrain")  # an hf: name is pinned to its current file
            path = resolve_weights_path(str(value)) if is_weights else Path(str(value)).expanduser()
            block[key] = str(path.absolute())
            fingerprint[key] = compute_content_digest(Path(block[key]))
        elif key not in (*IGNORED_KEYS, "imports"):
            fingerprint[key] = compute_fingerprint(value)
    return fingerprint
