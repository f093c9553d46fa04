"""Depthwise convolutions of channels-last maps, at a stride of 1 and with padding that keeps the size.

A program slides down a strip of columns and channels, with the rows that the kernel spans in registers. The backward
pass is the same loop over dy, which also yields the gradients of the weight and the bias.
"""

# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from adllie_model.runtime.kernels.launch import launch_kernel, register_operator
from adllie_model.runtime.kernels.partial_sums import sum_partials

_FORWARD_PROGRAMS, _BACKWARD_PROGRAMS = 2048, 1024  # each backward program also writes partial sums
_THREADS = 128


@triton.jit
def _load_rows(
    p_strip,
    first_row,
    column,
    channel_mask,
    height,
    width,
    STRIDES: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Return SIZE horizontally shifted copies of each of COUNT rows."""
    tiles = ()
    for row in tl.static_range(COUNT):
        row_mask = channel_mask & (first_row + row >= 0) & (first_row + row < height)
        for shift in tl.static_range(-(SIZE // 2), SIZE // 2 + 1):
            mask = row_mask & (column + shift >= 0) & (column + shift < width)
            tiles += (tl.load(p_strip + ((first_row + row) * STRIDES[1] + shift * STRIDES[2]), mask, 0.0),)
    return tiles


@triton.jit
def _convolve_depthwise(
    p_input, p_weight, p_bias, p_output, p_x, p_partials,
    SHAPE: tl.constexpr, STRIDES: tl.constexpr, X_STRIDES: tl.constexpr, SIZE: tl.constexpr,
    STRIP_HEIGHT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """`SHAPE` is (C, H, W), and strides are those of (B, H, W). Given `p_x`, the input is dy and the output dx."""
    C: tl.constexpr = SHAPE[0]
    H: tl.constexpr = SHAPE[1]
    W: tl.constexpr = SHAPE[2]
    TAPS: tl.constexpr = SIZE * SIZE
    CHANNEL_BLOCKS: tl.constexpr = (C + CHANNELS - 1) // CHANNELS
    column_block, top, sample = tl.program_id(0) // CHANNEL_BLOCKS, tl.program_id(1) * STRIP_HEIGHT, tl.program_id(2)
    channel = tl.program_id(0) % CHANNEL_BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    column = column_block * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    p_input += sample * STRIDES[0] + column * STRIDES[2] + channel
    p_output += (sample * H * W + column) * C + channel
    zero = tl.zeros((COLUMNS, CHANNELS), tl.float32)
    bias = zero if p_bias is None else zero + tl.load(p_bias + channel, channel < C, 0.0)
    weight, dweight, dbias = (), (), zero
    for tap in tl.static_range(TAPS):
        p_tap = p_weight + channel * TAPS + (tap if p_x is None else TAPS - 1 - tap)
        weight += (tl.load(p_tap, channel < C, 0.0).to(tl.float32),)
        dweight += (zero,)

    halo = _load_rows(p_input, top - SIZE // 2, column, channel < C, H, W, STRIDES, SIZE - 1, SIZE)
    for first_row in range(top, top + STRIP_HEIGHT, ROWS):
        window = halo + _load_rows(p_input, first_row + SIZE // 2, column, channel < C, H, W, STRIDES, ROWS, SIZE)
        if p_x is not None:
            p_strip = p_x + sample * X_STRIDES[0] + column * X_STRIDES[2] + channel
            x = _load_rows(p_strip, first_row, column, channel < C, H, W, X_STRIDES, ROWS, 1)
        for row in tl.static_range(ROWS):
            total = bias
            for tap in tl.static_range(TAPS):
                total += window[row * SIZE + tap].to(tl.float32) * weight[tap]
            tl.store(
                p_output + (first_row + row) * (W * C), total, (first_row + row < H) & (column < W) & (channel < C)
            )
            if p_x is not None:
                dbias += window[row * SIZE + TAPS // 2].to(tl.float32)
                updated = ()
                for tap in tl.static_range(TAPS):
                    updated += (dweight[tap] + window[row * SIZE + tap].to(tl.float32) * x[row].to(tl.float32),)
                dweight = updated
        halo = ()
        for index in tl.static_range(ROWS * SIZE, len(window)):
            halo += (window[index],)

    if p_x is not None:
        strip = (sample * tl.num_programs(1) + tl.program_id(1)) * ((W + COLUMNS - 1) // COLUMNS) + column_block
        p_partials += strip * (C * (TAPS + 1))
        for tap in tl.static_range(TAPS):
            tl.store(
                p_partials + channel * TAPS + (TAPS - 1 - tap), tl.sum(dweight[tap], 0, keep_dims=True), channel < C
            )
        tl.store(p_partials + C * TAPS + channel, tl.sum(dbias, 0, keep_dims=True), channel < C)


def _launch(input: Tensor, weight: Tensor, bias: Tensor | None, x: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the output and, given `x`, each strip's partial gradients."""
    (batch, channel_count, height, width), size = input.shape, weight.shape[2]
    # The channels per thread, and the rows that it loads at once, are as many as fit in registers.
    vector = 4 if size == 3 and channel_count % 4 == 0 else 2 - channel_count % 2
    rows = 4 if size == 3 else 2
    channels = min((64, 32, 16, 8), key=lambda block: triton.cdiv(channel_count, block) * (block + 4))
    columns = _THREADS * vector // channels
    column_blocks, channel_blocks = triton.cdiv(width, columns), triton.cdiv(channel_count, channels)
    strip_count = triton.cdiv(
        _FORWARD_PROGRAMS if x is None else _BACKWARD_PROGRAMS, batch * column_blocks * channel_blocks
    )
    strip_height = max(triton.cdiv(height, strip_count * rows) * rows, 8)
    grid = column_blocks * channel_blocks, triton.cdiv(height, strip_height), batch
    output = input.new_empty(batch, height, width, channel_count).permute(0, 3, 1, 2)
    partials_shape = 1, batch * grid[1] * column_blocks, channel_count * (size**2 + 1)
    partials = None if x is None else x.new_empty(partials_shape, dtype=torch.float32)
    strides = [(part.stride(0), *part.stride()[2:]) for part in (input, input if x is None else x)]
    launch_kernel(
        _convolve_depthwise, grid, input, weight.contiguous(), bias, output, x, partials,
        (channel_count, height, width), *strides, size, strip_height, rows, columns, channels,
        num_warps=_THREADS // 32, num_stages=1,
    )  # fmt: skip
    return output, partials


def _require_channels_last(features: Tensor) -> Tensor:
    return features if features.stride(1) == 1 else features.contiguous(memory_format=torch.channels_last)


@register_operator
def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution in the type of `x`, channels last."""
    return _launch(_require_channels_last(x), weight, None if bias is None else bias.contiguous(), None)[0]


@register_operator
def differentiate_depthwise(x: Tensor, dy: Tensor, weight: Tensor) -> list[Tensor]:
    """Return the gradient of `x`, and in float32 those of the weight and the bias."""
    dx, partials = _launch(_require_channels_last(dy), weight, None, _require_channels_last(x))
    assert partials is not None
    dweight, dbias = partials.new_empty(weight.shape), partials.new_empty(len(weight))
    sum_partials(partials, dweight, dbias)
    return [dx, dweight, dbias]
