"""Fixes for distributed launches that crash or deadlock in stock BasicSR."""

import contextlib
import functools
import inspect
import sys
from datetime import timedelta
from typing import Any

import torch

from adllie_arch.errors import UserError
from adllie_model.overrides import override_items
from adllie_model.runtime.device import has_usable_cuda

_COLLECTIVE_TIMEOUT = timedelta(hours=2)


def normalize_local_rank_flag() -> None:
    """torch.distributed.launch passes --local-rank, and BasicSR accepts only --local_rank."""
    sys.argv[1:] = [arg.replace("-rank", "_rank", 1) if arg.startswith("--local-rank") else arg for arg in sys.argv[1:]]


def patch_init_dist() -> None:
    """Use the gloo backend if there is no GPU, and allow a second run in one process."""
    # Not at module level: importing BasicSR calls this function, which would not be defined yet.
    from basicsr.utils import options as basicsr_options

    original_function = inspect.unwrap(basicsr_options.init_dist)

    @functools.wraps(original_function)
    def init_dist(launcher: str, *args: Any, **kwargs: Any) -> None:
        if torch.distributed.is_initialized():  # a second run in this process
            return
        if has_usable_cuda():
            original_function(launcher, *args, **kwargs)
        elif launcher == "pytorch":
            torch.distributed.init_process_group("gloo")
        else:  # the function that reads Slurm's variables also selects a GPU
            with override_items(vars(torch.cuda), device_count=lambda: 1, set_device=lambda index: None):
                original_function(launcher, **kwargs | {"backend": "gloo"})

    basicsr_options.init_dist = init_dist


def extend_timeout() -> contextlib.AbstractContextManager[None]:
    """The other ranks wait while rank 0 validates, and NCCL would abort after ten minutes."""
    init_with_timeout = functools.partial(torch.distributed.init_process_group, timeout=_COLLECTIVE_TIMEOUT)
    return override_items(vars(torch.distributed), init_process_group=init_with_timeout)


def require_same_start_iteration(iteration: int) -> None:
    """Raise UserError if the ranks would resume from different iterations, which ends in a deadlock."""
    if torch.distributed.is_initialized():
        iterations = [0] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(iterations, iteration)
        if len(set(iterations)) > 1:
            values = " and ".join(map(str, sorted(set(iterations))))
            raise UserError(f"the ranks would start from iterations {values}: put experiments/ on a shared file system")
