"""Convolutions with few channels as implicit matrix products, for maps of any layout.

Rows of the left matrix are output pixels, and its columns are (kernel row, kernel column, input channel). cuDNN pads
such channels and converts planar maps in passes of their own, and its weight gradients occupy few multiprocessors.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from adllie_model.runtime.kernels.launch import launch_kernel, register_operator
from adllie_model.runtime.kernels.partial_sums import sum_partials

_WARP_GROUP_ROWS = tl.constexpr(64)  # the least that Hopper's four-warp matrix instruction takes
_TILE_PIXELS, _TERM_BYTES = 128, 128
_GRADIENT_TILE_PIXELS, _GRADIENT_TERM_BYTES = 64, 256
_GRADIENT_PROGRAMS = 528  # four for each of an H100's multiprocessors
_MAX_OUTPUT_BLOCK = 64


@triton.jit
def _locate_pixels(tile, pixel, WIDTH: tl.constexpr, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr):
    """Return the row and column in the map of some pixels of a tile."""
    TILES_PER_ROW: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    row = tile // TILES_PER_ROW * TILE_HEIGHT + pixel // TILE_WIDTH
    return row, tile % TILES_PER_ROW * TILE_WIDTH + pixel % TILE_WIDTH


@triton.jit
def _locate_values(p_map, sample, channel, row, column, MAP: tl.constexpr):
    """Return the addresses and the mask of some values of a map. `MAP` is (C, H, W) and its four strides."""
    mask = (channel < MAP[0]) & (row < MAP[1]) & (column < MAP[2])
    return p_map + sample * MAP[3] + (channel * MAP[4] + row * MAP[5] + column * MAP[6]), mask


@triton.jit
def _load_patches(p_x, sample, row, column, term, X: tl.constexpr, WINDOW: tl.constexpr):
    """Return the inputs that some output pixels multiply by some terms. `WINDOW` is (size, stride, padding)."""
    SIZE: tl.constexpr = WINDOW[0]
    row, column = row * WINDOW[1] - WINDOW[2], column * WINDOW[1] - WINDOW[2]
    if SIZE == 1:
        addresses, mask = _locate_values(p_x, sample, term, row, column, X)
    else:
        row, column = row + term // (X[0] * SIZE), column + term // X[0] % SIZE
        addresses, mask = _locate_values(p_x, sample, term % X[0], row, column, X)
        mask &= term < X[0] * SIZE * SIZE
    if WINDOW[2] > 0:
        mask &= (row >= 0) & (column >= 0)
    return tl.load(addresses, mask, 0.0)


@triton.jit
def _multiply_accumulate(left, right, total):
    # Three TF32 products give float32's accuracy, and these kernels are bound by memory.
    return tl.dot(left, right, total, input_precision="tf32x3" if left.dtype == tl.float32 else None)


@triton.jit
def _convolve_dense(
    p_x, p_weight, p_bias, p_signs, p_y, X: tl.constexpr, SIGNS: tl.constexpr, Y: tl.constexpr, WEIGHT: tl.constexpr,
    WINDOW: tl.constexpr, SLOPE: tl.constexpr, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr,
    TERMS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """`WEIGHT` is the offset of the first weight, then the strides of (output, input, kernel row, kernel column)."""
    SIZE: tl.constexpr = WINDOW[0]
    OUTPUT_BLOCKS: tl.constexpr = (Y[0] + OUTPUTS - 1) // OUTPUTS
    sample, pixel = tl.program_id(1), tl.arange(0, TILE_HEIGHT * TILE_WIDTH)[:, None]
    row, column = _locate_pixels(tl.program_id(0) // OUTPUT_BLOCKS, pixel, Y[2], TILE_HEIGHT, TILE_WIDTH)
    output = tl.program_id(0) % OUTPUT_BLOCKS * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    total = tl.zeros((TILE_HEIGHT * TILE_WIDTH, OUTPUTS), tl.float32)
    for first_term in range(0, X[0] * SIZE * SIZE, TERMS):
        term = first_term + tl.arange(0, TERMS)
        patches = _load_patches(p_x, sample, row, column, term[None, :], X, WINDOW)
        offset = (
            WEIGHT[0] + term % X[0] * WEIGHT[2] + term // (X[0] * SIZE) * WEIGHT[3] + term // X[0] % SIZE * WEIGHT[4]
        )
        mask = (term[:, None] < X[0] * SIZE * SIZE) & (output < Y[0])
        weight = tl.load(p_weight + offset[:, None] + output * WEIGHT[1], mask, 0.0)
        total = _multiply_accumulate(patches, weight.to(patches.dtype), total)
    if p_bias is not None:
        total += tl.load(p_bias + output, output < Y[0], 0.0).to(tl.float32)
    if p_signs is not None:
        sign_addresses, sign_mask = _locate_values(p_signs, sample, output, row, column, SIGNS)
        total = tl.where(tl.load(sign_addresses, sign_mask, 0.0) > 0, total, total * SLOPE)
    elif SLOPE != 1:
        total = tl.where(total < 0, total * SLOPE, total)
    addresses, mask = _locate_values(p_y, sample, output, row, column, Y)
    tl.store(addresses, total, mask)


@triton.jit
def _correlate(
    p_x, p_dy, p_partials, X: tl.constexpr, Y: tl.constexpr, WINDOW: tl.constexpr, WITH_BIAS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr, TILES_PER_CHUNK: tl.constexpr, TERMS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Store the gradients of the weight and the bias for one chunk of one sample's pixels."""
    TERM_COUNT: tl.constexpr = X[0] * WINDOW[0] * WINDOW[0]
    TERM_BLOCKS: tl.constexpr = (TERM_COUNT + TERMS - 1) // TERMS
    term_block, chunk, sample = tl.program_id(0) % TERM_BLOCKS, tl.program_id(1), tl.program_id(2)
    term = term_block * TERMS + tl.arange(0, TERMS)
    output = tl.program_id(0) // TERM_BLOCKS * OUTPUTS + tl.arange(0, OUTPUTS)
    PIXELS: tl.constexpr = TILE_HEIGHT * TILE_WIDTH
    if TERMS >= _WARP_GROUP_ROWS:
        pixel = tl.arange(0, PIXELS)[:, None]
        total, dy_total = tl.zeros((TERMS, OUTPUTS), tl.float32), tl.zeros((PIXELS, OUTPUTS), tl.float32)
    else:  # the result is too small to share between four warps, so they share the pixels
        pixel = tl.arange(0, 4)[:, None, None] * (PIXELS // 4) + tl.arange(0, PIXELS // 4)[None, :, None]
        total, dy_total = tl.zeros((4, TERMS, OUTPUTS), tl.float32), tl.zeros((4, PIXELS // 4, OUTPUTS), tl.float32)
    for tile in range(TILES_PER_CHUNK):
        row, column = _locate_pixels(chunk * TILES_PER_CHUNK + tile, pixel, Y[2], TILE_HEIGHT, TILE_WIDTH)
        addresses, mask = _locate_values(p_dy, sample, output[None, :], row, column, Y)
        dy = tl.load(addresses, mask, 0.0)
        total = _multiply_accumulate(
            tl.trans(_load_patches(p_x, sample, row, column, term[None, :], X, WINDOW)), dy, total
        )
        if WITH_BIAS:
            dy_total += dy
    if TERMS < _WARP_GROUP_ROWS:
        total, dy_total = tl.sum(total, 0), tl.sum(dy_total, 1)
    p_partials += (sample * tl.num_programs(1) + chunk) * (Y[0] * (TERM_COUNT + WITH_BIAS))
    mask = (term[:, None] < TERM_COUNT) & (output[None, :] < Y[0])
    tl.store(p_partials + output[None, :] * TERM_COUNT + term[:, None], total, mask)
    if WITH_BIAS:
        tl.store(p_partials + Y[0] * TERM_COUNT + output, tl.sum(dy_total, 0), (output < Y[0]) & (term_block == 0))


def _choose_block(size: int, limit: int) -> int:
    """Return the power of two from 16 to `limit` that pads `size` least. A further block counts as 16 elements."""
    blocks = [block for block in (256, 128, 64, 32, 16) if block <= limit]
    return min(blocks, key=lambda block: triton.cdiv(size, block) * (block + 16))


def _describe_map(features: Tensor) -> tuple[int, ...]:
    """The stride of an axis of length 1 is arbitrary, and would hide the alignment of the others."""
    strides = (stride if size > 1 else 0 for size, stride in zip(features.shape, features.stride(), strict=True))
    return *features.shape[1:], *strides


def _describe_maps(maps: list[Tensor], window: tuple[int, int, int], tile_pixels: int) -> tuple[Any, ...]:
    """Return each map's description, the tile's height and width, and the number of tiles in the last map's sample."""
    if window == (1, 1, 0) and all(part.stride(2) == part.shape[3] * part.stride(3) for part in maps):
        maps = [part.flatten(2)[:, :, None] for part in maps]  # rows of odd length would break aligned loads
    height, width = maps[-1].shape[2:]
    tile_width = tile_pixels if height == 1 else 16
    tile = tile_pixels // tile_width, tile_width
    tile_count = triton.cdiv(height, tile[0]) * triton.cdiv(width, tile[1])
    return *map(_describe_map, maps), tile, tile_count


@register_operator
def convolve_dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    transposed: bool,
    slope: float,
    signs: Tensor | None,
    planar: bool,
) -> Tensor:
    """Return leaky_relu(conv2d(x, weight, bias), slope) in the type of `x`, channels last unless `planar`.

    `transposed` gives conv_transpose2d, at a stride of 1. With `signs`, the slope applies where that map is not
    positive, which gives the gradient of the activation whose output it is.
    """
    size, (outputs, inputs, rows, columns) = weight.shape[2], weight.stride()
    layout = 0, outputs, inputs, rows, columns
    if transposed:
        layout, padding = ((size - 1) * (rows + columns), inputs, outputs, -rows, -columns), size - 1 - padding
    shape = len(x), weight.shape[transposed], *((side + 2 * padding - size) // stride + 1 for side in x.shape[2:])
    memory_format = torch.contiguous_format if planar else torch.channels_last
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)
    window, bias = (size, stride, padding), None if bias is None else bias.contiguous()
    X, SIGNS, Y, tile, tile_count = _describe_maps([x, y if signs is None else signs, y], window, _TILE_PIXELS)
    terms = _choose_block(X[0] * size**2, _TERM_BYTES // x.itemsize)
    outputs = _choose_block(Y[0], _MAX_OUTPUT_BLOCK)
    grid = tile_count * triton.cdiv(Y[0], outputs), len(x)
    launch_kernel(
        _convolve_dense, grid, x, weight, bias, signs, y, X, SIGNS, Y, layout, window, slope, *tile, terms, outputs,
        num_warps=4, num_stages=1,
    )  # fmt: skip
    return y


def _compute_partials(x: Tensor, dy: Tensor, window: tuple[int, int, int], with_bias: bool) -> Tensor:
    """Return (B, chunks, weight size + bias size): each chunk's gradients, with the weight's channels last."""
    term_count, output_count = x.shape[1] * window[0] ** 2, dy.shape[1]
    terms = _choose_block(term_count, _GRADIENT_TERM_BYTES // x.itemsize)
    outputs = _choose_block(output_count, _MAX_OUTPUT_BLOCK)
    X, Y, tile, tile_count = _describe_maps(
        [x, dy], window, _GRADIENT_TILE_PIXELS * (2 if max(terms, outputs) * x.itemsize <= 64 else 1)
    )
    block_count = triton.cdiv(term_count, terms) * triton.cdiv(output_count, outputs)
    tiles_per_chunk = max(triton.cdiv(tile_count * block_count * len(x), _GRADIENT_PROGRAMS), 2)
    grid = block_count, triton.cdiv(tile_count, tiles_per_chunk), len(x)
    partials = x.new_empty(len(x), grid[1], output_count * (term_count + with_bias), dtype=torch.float32)
    launch_kernel(
        _correlate, grid, x, dy, partials, X, Y, window, int(with_bias), *tile, tiles_per_chunk, terms, outputs,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return partials


@register_operator
def differentiate_dense_weight(
    x: Tensor, dy: Tensor, size: int, stride: int, padding: int, with_bias: bool
) -> list[Tensor]:
    """Return the float32 gradients of a convolution's weight, channels last, and of its bias, or an empty tensor."""
    partials = _compute_partials(x, dy, (size, stride, padding), with_bias)
    dweight = partials.new_empty(dy.shape[1], size, size, x.shape[1]).permute(0, 3, 1, 2)
    dbias = partials.new_empty(dy.shape[1] * with_bias)
    sum_partials(partials.flatten(0, 1)[None], dweight, dbias)
    return [dweight, dbias]


@register_operator
def multiply_split_k(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in float32, for two matrices or batches with a long inner dimension."""
    x, dy = (matrix.reshape(-1, *matrix.shape[-2:])[:, :, None] for matrix in (right.mT, left))
    partials = _compute_partials(x, dy, (1, 1, 0), with_bias=False)
    product = partials.new_empty(*left.shape[:-1], right.shape[-1])
    sum_partials(partials, product, partials.new_empty(0))
    return product
