"""Prevents two live runs from writing to, pruning or renaming one directory.

The lock file is beside the directory, because a new run renames the directory. The operating system releases the lock
when its process dies, and `filelock` closes it in forked loader workers, which outlive a killed parent.
"""

import os
import weakref
from pathlib import Path
from typing import Any

import filelock
import torch

from adllie_arch.errors import UserError


def list_output_directories(opt: dict[str, Any]) -> list[Path]:
    if not opt["is_train"]:
        return [Path(opt["path"]["results_root"])]
    directories = [Path(opt["path"]["experiments_root"])]
    if opt["logger"].get("use_tb_logger"):  # it does not follow path.experiments_root
        directories.append(Path(opt["root_path"], "tb_logger", opt["name"]))
    return directories


def _acquire_locks(opt: dict[str, Any], only_existing: bool) -> str | None:
    """Return an error message if another process holds one of the locks."""
    for directory in list_output_directories(opt):
        if only_existing and not directory.parent.is_dir():
            continue
        directory.parent.mkdir(parents=True, exist_ok=True)
        # A singleton is reentrant, so a process can start another run before the first one's `opt` is collected.
        lock = filelock.FileLock(
            directory.parent.resolve() / f".{directory.name}.lock", thread_local=False, is_singleton=True
        )
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            lacks_launcher = "LOCAL_RANK" in os.environ and not opt["dist"]
            remedy = "pass --launcher pytorch" if lacks_launcher else "stop it, wait for it, or change `name`"
            return f"another process is running '{opt['name']}' in {directory}: {remedy}"
        weakref.finalize(opt, lock.release)
    return None


def lock_output_directories(opt: dict[str, Any], only_existing: bool = False) -> None:
    """Lock the run's directories while `opt` is alive, or raise UserError on every rank. Rank 0 holds the locks.

    With `only_existing`, no directory is created.
    """
    message = [_acquire_locks(opt, only_existing) if opt["rank"] == 0 else None]
    if opt["dist"]:
        torch.distributed.broadcast_object_list(message)
    if message[0]:
        raise UserError(message[0])
