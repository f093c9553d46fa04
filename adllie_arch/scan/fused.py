"""The scan on the Triton kernels: all segments run at once, twice, with a short scan over them in between."""

from typing import Any

import torch
from torch import Tensor

from adllie_arch.scan import kernels
from adllie_arch.scan.operands import Gradients, Operands

_PROPAGATION_BLOCK = 64


def _count_programs(operands: Operands, segment_length: int) -> int:
    """Return one program for each segment and pair of tiles."""
    return -(-operands.u.shape[1] // segment_length) * -(-operands.count_tiles() // 2)


def _launch(kernel: Any, operands: Operands, segment_length: int, *arguments: Any, **flags: bool) -> None:
    (batch, length, E), (K, N, _), R = operands.u.shape, operands.A.shape, operands.weight.shape[2]
    grid = (_count_programs(operands, segment_length),)
    kernel[grid](operands, (batch, length, segment_length), *arguments, K, E, N, R, num_warps=1, **flags)


def _compute_boundaries(operands: Operands, segment_length: int, dy: Tensor | None = None) -> Tensor:
    """Return the state that enters each segment or, operands `dy`, the gradient of the state that leaves it."""
    summaries, boundaries = operands.allocate_states(segment_length), operands.allocate_states(segment_length)
    segment_count, batch, K, N, E = summaries.shape
    step_sums, reverse = summaries.new_empty(segment_count, batch, K, E), dy is not None
    dy = operands.u if dy is None else dy  # not read
    _launch(kernels.summarize_segments, operands, segment_length, dy, summaries, step_sums, REVERSE=reverse)
    state_size = batch * K * N * E
    kernels.propagate_states[(-(-state_size // _PROPAGATION_BLOCK),)](
        operands.A, summaries, step_sums, boundaries, segment_count, state_size,
        K, E, N, reverse, _PROPAGATION_BLOCK, num_warps=2,
    )  # fmt: skip
    return boundaries


def forward(operands: Operands, segment_length: int, save: bool) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(operands.u):  # Triton launches on the current device
        y, starts = torch.zeros_like(operands.u), _compute_boundaries(operands, segment_length)
        _launch(kernels.scan_forward, operands, segment_length, starts, y)
    return y, starts if save else operands.allocate_states(segment_length, save=False)


def backward(operands: Operands, segment_length: int, starts: Tensor, dy: Tensor) -> Gradients:
    gradients = Gradients(*map(torch.empty_like, operands[:6]))
    torch._foreach_zero_(list(gradients))
    with torch.cuda.device_of(dy):
        carries = _compute_boundaries(operands, segment_length, dy)
        scratch = dy.new_empty(_count_programs(operands, segment_length), segment_length, 32)
        _launch(kernels.scan_backward, operands, segment_length, dy, starts, carries, scratch, gradients)
    return gradients
