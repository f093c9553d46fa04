"""Feeds the training loop exactly `total_iter` batches.

`PDSPairedDataset` is read in a single epoch of consecutive sample indices, so workers never restart, and a resumed run
continues at the next sample.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import basicsr
import yaml
from basicsr.data import build_dataloader
from torch.utils.data import Sampler

from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.plugin.builders import get_accumulation_steps
from adllie_model.plugin.defaults import fill_defaults
from adllie_model.training.shutdown import ignore_signals_in_worker


class SequentialIndexSampler(Sampler[int]):
    """Indexes the samples of all ranks in one sequence, so two ranks equal one rank with twice the batch size."""

    def __init__(self, iterations: range, batch_size: int, rank: int, world_size: int) -> None:
        self.iterations, self.batch_size, self.rank, self.world_size = iterations, batch_size, rank, world_size

    def __iter__(self) -> Iterator[int]:
        for iteration in self.iterations:
            first_index = (iteration * self.world_size + self.rank) * self.batch_size
            yield from range(first_index, first_index + self.batch_size)

    def __len__(self) -> int:
        return len(self.iterations) * self.batch_size

    def set_epoch(self, epoch: int) -> None:
        """Called by the runner. It has no effect, as there is only one epoch."""


def _record_run_configuration(opt: dict[str, Any], logger: Any) -> None:
    """Log which BasicSR is in use, and save the options: the runner's copy omits --force_yml and the defaults."""
    logger.info(f"BasicSR is {Path(basicsr.__file__).parent}. This run is in {opt['path']['experiments_root']}.")
    if opt["rank"] == 0:
        text = yaml.safe_dump(fill_defaults(opt), sort_keys=False, allow_unicode=True)
        Path(opt["path"]["experiments_root"], "resolved_options.yml").write_text(text, encoding="utf-8")


def create_dataloaders(original_function: Callable[..., Any], opt: dict[str, Any], logger: Any) -> tuple[Any, ...]:
    """Replaces the runner's `create_train_val_dataloader`."""
    options = opt["datasets"]["train"]
    options.setdefault("seed", opt["manual_seed"])
    _record_run_configuration(opt, logger)
    # A step splits its batch into micro-batches. The copy keeps the run's own options unchanged.
    options = options | {"batch_size_per_gpu": options["batch_size_per_gpu"] * get_accumulation_steps(opt)}
    opt = opt | {"datasets": opt["datasets"] | {"train": options}}
    loader, sampler, validation_loaders, _, iteration_count = original_function(opt, logger)
    resumed = opt.get("resumed", {"epoch": 0, "iter": 0})
    if isinstance(loader.dataset, PDSPairedDataset):
        sampler = SequentialIndexSampler(
            range(resumed["iter"], iteration_count), loader.batch_size, opt["rank"], opt["world_size"]
        )
        loader = build_dataloader(loader.dataset, options, opt["num_gpu"], opt["dist"], sampler, opt["manual_seed"])
        epoch_count = resumed["epoch"]
    elif len(loader):
        epoch_count = math.ceil(iteration_count / len(loader))
    else:
        raise UserError("the batch is larger than the training set: raise datasets.train.dataset_enlarge_ratio")
    loader.worker_init_fn = functools.partial(ignore_signals_in_worker, loader.worker_init_fn)
    if loader.num_workers and sys.platform == "linux":  # under DDP BasicSR spawns them, which discards the image cache
        loader.multiprocessing_context = "fork"
    return loader, sampler, validation_loaders, epoch_count, iteration_count
