"""The inverse FFT of `adllie_arch.layers.fft`, with its input interleaved and made Hermitian in one pass."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from adllie_model.runtime.kernels.launch import launch_kernel, register_operator

_BLOCK = 512


@triton.jit
def _load_hermitian(p_part, plane, index, SHAPE: tl.constexpr, STRIDES: tl.constexpr, SIGN: tl.constexpr):
    """Average the self-conjugate columns with their mirror images, which the imaginary part negates."""
    COLUMNS: tl.constexpr = SHAPE[2] // 2 + 1
    row, column = index // COLUMNS, index % COLUMNS
    p_column = p_part + plane // SHAPE[0] * STRIDES[0] + plane % SHAPE[0] * STRIDES[1] + column * STRIDES[3]
    is_edge = (column == 0) | (2 * column == SHAPE[2])
    value = tl.load(p_column + row * STRIDES[2], row < SHAPE[1])
    mirrored = tl.load(p_column + tl.where(row == 0, 0, SHAPE[1] - row) * STRIDES[2], is_edge & (row < SHAPE[1]))
    return tl.where(is_edge, (value + mirrored * SIGN) / 2, value)


@triton.jit
def _interleave(
    p_real, p_imag, p_bins, SHAPE: tl.constexpr, REAL_STRIDES: tl.constexpr, IMAG_STRIDES: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """`SHAPE` is the signal's (C, H, W)."""
    BINS: tl.constexpr = SHAPE[1] * (SHAPE[2] // 2 + 1)
    plane, index = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = _load_hermitian(p_real, plane, index, SHAPE, REAL_STRIDES, 1)
    imag = _load_hermitian(p_imag, plane, index, SHAPE, IMAG_STRIDES, -1)
    p_pairs = p_bins + 2 * (plane * BINS + index[:, None]) + tl.arange(0, 2)[None, :]
    tl.store(p_pairs, tl.join(real, imag), index[:, None] < BINS)


@register_operator
def invert_spectrum(real: Tensor, imag: Tensor, width: int) -> Tensor:
    """Return `torch.ops.adllie.irfft2` of (B, C, H, W // 2 + 1) parts."""
    batch, channel_count, height, column_count = real.shape
    bins = real.new_empty(*real.shape, 2)
    grid = triton.cdiv(height * column_count, _BLOCK), batch * channel_count
    launch_kernel(
        _interleave, grid, real, imag, bins, (channel_count, height, width), real.stride(), imag.stride(), _BLOCK
    )
    return torch.fft.irfft2(torch.view_as_complex(bins), (height, width), norm="forward").contiguous()
