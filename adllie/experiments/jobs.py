"""Training and test jobs, each named by a digest of every input that affects its result.

A finished job is skipped, and changed options, data, weights or source code start a new job.
"""

import contextlib
import copy
import functools
import importlib.metadata
import logging
import re
import subprocess
import sys
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import adllie_model
from adllie.experiments.options import IGNORED_KEYS, Options, get_vgg_losses
from adllie.photos.manifest import compute_digest, compute_file_digest
from adllie_arch.errors import UserError
from adllie_arch.networks import NETWORKS
from adllie_arch.registry import ENTRY_POINT_GROUP
from adllie_arch.user_modules import read_imported_sources
from adllie_arch.weights import resolve_weights_path
from adllie_model.data.storage import META_INFO_FILE, TILES_FILE, LmdbStore, open_store
from adllie_model.files import open_atomic
from adllie_model.image_io.images import to_tensor
from adllie_model.losses.vgg import download_weights
from adllie_model.runtime.progress import track_progress

_logger = logging.getLogger(__name__)
DIGEST_LENGTH = 10
SOURCE_ROOT = Path(adllie_model.__file__).parents[1]
# Code that no job runs. Decoding is covered by its result instead, in `compute_content_digest`.
_UNUSED_SOURCES = (
    "adllie_arch/tone_mapping",
    "adllie_model/image_io",
    "adllie_model/data/convert",
    "adllie_model/inference/onnx",
)
_SCORING_SOURCES = tuple(f"adllie_model/{name}" for name in ("evaluation", "inference", "metrics", "plugin/metrics"))
_DECODED_IMAGE_COUNT = 4
_PATH_KEY_PATTERN = re.compile(r"dataroot_.*|weights|camera|meta_info_file|resume_state|pretrain_network_g.*")
_ITERATION_PATTERN = re.compile(r"iter: *([\d,]+), lr")


class JobFailedError(Exception):
    """BasicSR's runner exited with an error. The message is the end of its output."""


@functools.cache
def compute_content_digest(path: Path) -> str | None:
    """Hash a file, or the files of a data root and a few of its decoded images. A copy has the same digest."""
    if path.is_file():
        return compute_file_digest(path)
    if not path.exists() and path.suffix != ".lmdb":
        raise UserError(f"there is no {path}: correct the path")
    store = open_store(path)
    addresses, pixel_digests = [address for _, address in store.list_entries()], []
    for address in addresses[:: len(addresses) // _DECODED_IMAGE_COUNT + 1]:
        with contextlib.suppress(UserError):  # a user's dataset class may read what the store cannot
            pixel_digests.append(zlib.crc32(to_tensor(store.read_image(address)).numpy().tobytes()))
    names = ["data.mdb", META_INFO_FILE, TILES_FILE] if isinstance(store, LmdbStore) else addresses
    names = names or sorted(file.relative_to(path).as_posix() for file in path.rglob("*"))
    progress = track_progress(names, f"Reading {path}")
    return compute_digest({name: compute_file_digest(path / name) for name in progress}, pixel_digests)


@functools.cache
def compute_code_digest(is_training: bool) -> str:
    """Hash the source files that can change a job's result. They are read as text, to ignore line endings."""
    excluded = (*_UNUSED_SOURCES, *_SCORING_SOURCES) if is_training else _UNUSED_SOURCES
    files = (file for package in ("adllie_arch", "adllie_model") for file in SOURCE_ROOT.glob(f"{package}/**/[!.]*.py"))
    names = (file.relative_to(SOURCE_ROOT).as_posix() for file in files)
    return compute_digest(
        {name: (SOURCE_ROOT / name).read_text("utf-8") for name in names if not name.startswith(excluded)}
    )


@functools.cache
def _list_entry_point_modules() -> list[str]:
    return sorted({entry_point.module for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)})


def compute_source_digest(opt: Options) -> str:
    """Hash adllie's code, the modules under `imports`, and the entry points unless the network is built in."""
    plugins = [] if opt["network_g"]["type"] in NETWORKS else _list_entry_point_modules()
    sources = read_imported_sources([*(opt.get("imports") or []), *plugins])
    return compute_digest(compute_code_digest("train" in opt), sources)[:DIGEST_LENGTH]


def _is_path_option(key: str, value: Any) -> bool:
    if key == "weights" and re.fullmatch(r"\w+", str(value)):  # a user's loss may take a name, such as "imagenet"
        return Path(str(value)).is_file()
    return bool(value and isinstance(value, str | int) and _PATH_KEY_PATTERN.fullmatch(key))


def compute_fingerprint(block: Any, ignored_keys: Collection[str] = IGNORED_KEYS) -> Any:
    """Return the options that affect the result, with paths replaced by digests. Makes paths absolute in place."""
    if isinstance(block, list):
        return [compute_fingerprint(value, ignored_keys) for value in block]
    if not isinstance(block, dict):
        return float(block) if type(block) is int else block  # 1 and 1.0 must hash equally
    fingerprint = {}
    for key, value in block.items():
        if key == "network_g":  # a constructor's keywords may have any name
            fingerprint[key] = value
        elif _is_path_option(key, value):
            is_weights = key == "weights" or key.startswith("pretrain")  # an hf: name is pinned to its current file
            path = (resolve_weights_path(str(value)) if is_weights else Path(str(value)).expanduser()).absolute()
            block[key], fingerprint[key] = str(path), compute_content_digest(path)
        elif key not in ignored_keys:
            fingerprint[key] = compute_fingerprint(value, () if key == "train" else ignored_keys)
    return fingerprint


@dataclass(frozen=True)
class Job:
    """One call of BasicSR's train.py or test.py, which writes under `output_directory`."""

    opt: Options
    output_directory: Path
    source_digest: str
    gpu_count: int = 1
    dependency: "Job | None" = None  # the training job whose last checkpoint this job loads

    @classmethod
    def from_options(
        cls, stem: str, opt: Options, output_directory: Path, gpu_count: int = 1, dependency: "Job | None" = None
    ) -> "Job":
        opt, source_digest = copy.deepcopy(opt), compute_source_digest(opt)
        if dependency:
            opt["path"]["pretrain_network_g"] = None
        # Validation does not change the last checkpoint.
        inputs = opt | {"val": None, "datasets": opt["datasets"]["train"]} if "train" in opt else opt
        digest = compute_digest(compute_fingerprint(inputs), source_digest, gpu_count, dependency and dependency.name)
        opt["name"] = f"{stem}_{digest[:DIGEST_LENGTH]}"
        if dependency:
            opt["path"]["pretrain_network_g"] = str(dependency.output_path)
        return cls(opt, output_directory, source_digest, gpu_count, dependency)

    @property
    def name(self) -> str:
        return self.opt["name"]

    @property
    def runner(self) -> str:
        return "train" if "train" in self.opt else "test"

    @property
    def score_paths(self) -> dict[str, Path]:
        """A test job's file for each data set's name, in the order in which the runner writes them."""
        names = [dataset["name"] for _, dataset in sorted(self.opt["datasets"].items())]
        return {name: self.output_directory / "results" / self.name / f"scores_{name}.json" for name in names}

    @property
    def output_path(self) -> Path:
        """The file that is written atomically when the job finishes."""
        if self.runner == "train":
            return self.output_directory / "experiments" / self.name / "models" / "net_g_latest.pth"
        return list(self.score_paths.values())[-1]

    def run_if_unfinished(self, option_directory: Path, blocking: bool) -> None:
        """Run this job and its dependencies. Without `blocking`, raises `Timeout` if another process runs one."""
        if self.output_path.exists():
            return
        if self.dependency:
            self.dependency.run_if_unfinished(option_directory, blocking)
        for loss in get_vgg_losses(self.opt):  # a failed download affects every row, so it must end the command
            if loss.get("loss_weight") != 0 and not loss.get("weights"):
                download_weights(loss["network"])
        roots = {f"{name}_root": str(self.output_directory / name) for name in ("experiments", "results")}
        opt = self.opt | {"path": self.opt["path"] | roots, "tensorboard_root": str(self.output_directory)}
        option_file = option_directory / f"{self.name}.yml"
        option_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(option_file.with_suffix(".lock"), timeout=-1 if blocking else 0):
            if not self.output_path.exists():
                _logger.info(f"{self.runner} {self.name}")
                with open_atomic(option_file) as stream:
                    stream.write(yaml.safe_dump(opt, sort_keys=False).encode())
                launch_job(self, option_file)


def launch_job(job: Job, option_file: Path) -> None:
    """Run `job` in a subprocess, so that jobs share no memory, compiled code or logger."""
    compute_code_digest.cache_clear()
    if compute_source_digest(job.opt) != job.source_digest:
        raise UserError(f"adllie or a module under imports changed after {job.name} was named: run the command again")
    command = ["-m", "adllie", job.runner, "-opt", str(option_file)]
    if job.runner == "train":
        command.append("--auto_resume")
    if job.gpu_count > 1:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={job.gpu_count}"]
        command = [*torchrun, *command, "--launcher", "pytorch"]
    process = subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    output_tail: deque[str] = deque(maxlen=100)
    try:
        with track_progress(None, "Training", job.opt.get("train", {}).get("total_iter")) as progress_bar:
            for line in process.stdout or ():
                output_tail.append(line)
                if match := _ITERATION_PATTERN.search(line):
                    progress_bar.update(int(match[1].replace(",", "")) - progress_bar.n)
        process.wait()
    finally:
        process.terminate()  # on SIGTERM, a training run saves before it exits
        process.communicate()
    if not job.output_path.exists():
        errors = [line.removeprefix("adllie: ").strip() for line in output_tail if line.startswith("adllie: ")]
        raise JobFailedError(errors[-1] if errors else f"exit status {process.returncode}\n{''.join(output_tail)}")


def run_jobs(jobs: Sequence[Job], option_directory: Path) -> list[str]:
    """Run the unfinished jobs, and return the names of those that failed. Jobs that another process runs come last."""
    failed_names = []
    queue = deque((job, False) for job in jobs)
    while queue:
        job, blocking = queue.popleft()
        try:
            job.run_if_unfinished(option_directory, blocking)
        except Timeout:
            queue.append((job, True))
        except JobFailedError as error:  # one diverged run must not block the remaining jobs
            for line in f"The job failed: {error}".splitlines():
                _logger.error(line)
            failed_names.append(job.name)
    return failed_names
