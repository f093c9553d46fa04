"""The second stage of a reduction over all pixels. Unlike atomic additions, it gives the same sum in every run."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from adllie_model.runtime.kernels.launch import launch_kernel

_BLOCK_ROWS, _BLOCK_COLUMNS = 128, 32


@triton.jit(do_not_specialize=["row_count", "weight_size", "bias_size"])
def _sum_rows(
    p_partials, p_weight, p_bias, row_count, weight_size, bias_size, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    group, row_length = tl.program_id(1), weight_size + bias_size
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(0, row_count, ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        mask = (row < row_count) & (column[None, :] < row_length)
        total += tl.load(p_partials + (group * row_count + row) * row_length + column[None, :], mask, 0.0)
    result = tl.sum(total, 0)
    tl.store(p_weight + group * weight_size + column, result, column < weight_size)
    is_bias = (column >= weight_size) & (column < row_length)
    tl.store(p_bias + group * bias_size + column - weight_size, result, is_bias)


def sum_partials(partials: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Sum (groups, rows, weight size + bias size) over its rows, into dense `weight` and `bias` in memory order."""
    group_count, row_count, row_length = partials.shape
    sizes = row_count, weight.numel() // group_count, bias.numel() // group_count
    grid = triton.cdiv(row_length, _BLOCK_COLUMNS), group_count
    launch_kernel(_sum_rows, grid, partials, weight, bias, *sizes, _BLOCK_ROWS, _BLOCK_COLUMNS, num_warps=8)
