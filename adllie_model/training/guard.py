"""Detects non-finite steps on the device, with no host synchronization, so that a CUDA graph can include the check."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adllie_arch.errors import UserError
from adllie_model.training.retention import CheckpointManager

_MAX_CONSECUTIVE_SKIPS = 20


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return a copy of all their values as one vector, in logical order."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Guard:
    """Counts skipped steps, and rolls back the normalization statistics that they changed."""

    def __init__(self, module: nn.Module, device: torch.device, distributed: bool) -> None:
        self.distributed = distributed
        norms = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
        # The forward pass updates these before the check. Concatenated by dtype, they are restored in a few kernels.
        self.statistics: dict[torch.dtype, list[Tensor]] = {}
        for buffer in (buffer for layer in norms for buffer in layer.buffers(recurse=False)):
            self.statistics.setdefault(buffer.dtype, []).append(buffer)
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.streak = torch.zeros_like(self.skipped)  # consecutive skipped steps

    def copy_statistics(self) -> list[Tensor]:
        return [flatten_tensors(buffers) for buffers in self.statistics.values()]

    @torch.no_grad()
    def check_finite(self, values: Sequence[Tensor], before: list[Tensor]) -> Tensor:
        """Return 0.0 if `values` and the statistics are finite on all ranks. Else restore `before` and return 1.0."""
        after = self.copy_statistics()
        skip = (~flatten_tensors([value.float() for value in (*values, *after)]).isfinite().all()).float()
        if self.distributed:  # DDP reduces the gradients, but not the loss or the statistics
            torch.distributed.all_reduce(skip, torch.distributed.ReduceOp.MAX)
        for buffers, old, new in zip(self.statistics.values(), before, after, strict=True):
            selected = torch.where(skip.bool(), old, new).split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(
                buffers, [part.view_as(buffer) for part, buffer in zip(selected, buffers, strict=True)]
            )
        self.skipped.add_(skip.long())
        self.streak.add_(1).mul_(skip.long())
        return skip

    def get_counts(self) -> dict[str, int]:
        """Synchronizes with the device."""
        return {"skipped": int(self.skipped), "streak": int(self.streak)}

    def set_counts(self, skipped: int = 0, streak: int = 0) -> None:
        self.skipped.fill_(skipped)
        self.streak.fill_(streak)


def has_diverged(streak: int, total_iter: int) -> bool:
    """Return True if so many consecutive steps were skipped that the next ones would be too."""
    return streak >= min(_MAX_CONSECUTIVE_SKIPS, total_iter // 2 + 1)


def make_divergence_error(streak: int, iteration: int, checkpoints: CheckpointManager) -> UserError:
    """Return the error for `streak` skipped steps up to `iteration`, naming the last usable training state."""
    last_update = iteration - streak  # this update may have corrupted the weights
    usable = [saved for saved in checkpoints.list_iterations() if saved < last_update]
    remedy = f"remove any state after {checkpoints.get_state_path(usable[0])} and resume" if usable else "start again"
    return UserError(
        f"the loss or a gradient was not finite in {streak} steps, from iteration {last_update + 1} on: "
        f"lower the learning rate, then {remedy}"
    )
