"""The register layout of the scan's Triton kernels, which run one warp per program.

Each half warp holds a tile of 16 states by 16 channels, 4 x 4 in each lane. Lane l = 4p + q owns state l and channel
4q + p: it alone loads, activates and stores their per-step values. It holds the states of the lanes l ^ i and the
channels of the lanes l ^ 4j, at index 4i + j of a tuple. In that order, an all-gather and a reduce-scatter take three
shuffles each and no select. Every tensor has one element per lane, so Triton never converts a layout.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import triton
import triton.language as tl

from adllie_arch.scan import operands

TILE_SIDE = tl.constexpr(operands.TILE_SIDE)
STATE_AXIS, CHANNEL_AXIS = tl.constexpr(1), tl.constexpr(4)  # the distance between lanes along each axis


@triton.jit
def shuffle(value, XOR_MASK: tl.constexpr):
    return tl.gather(value, tl.arange(0, 32) ^ XOR_MASK, 0)


@triton.jit
def all_gather(owned, AXIS: tl.constexpr):
    """Return the values of the four states or channels that this lane holds."""
    return owned, shuffle(owned, AXIS), shuffle(owned, 2 * AXIS), shuffle(owned, 3 * AXIS)


@triton.jit
def reduce_scatter(held, AXIS: tl.constexpr):
    """Sum four partial values over the lanes that hold them, and return the total of the owned state or channel."""
    return held[0] + shuffle(held[1], AXIS) + (shuffle(held[2], 2 * AXIS) + shuffle(held[3], 3 * AXIS))


@triton.jit
def broadcast_states(owned):
    """Return a tile in which every channel has the per-state values."""
    a, b, c, d = all_gather(owned, STATE_AXIS)
    return a, a, a, a, b, b, b, b, c, c, c, c, d, d, d, d


@triton.jit
def broadcast_channels(owned):
    """Return a tile in which every state has the per-channel values."""
    a, b, c, d = all_gather(owned, CHANNEL_AXIS)
    return a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d


@triton.jit
def multiply(left, right):
    result = ()
    for index in tl.static_range(len(left)):
        result += (left[index] * right[index],)
    return result


@triton.jit
def multiply_add(left, right, addend):
    result = ()
    for index in tl.static_range(len(left)):
        result += (tl.fma(left[index], right[index], addend[index]),)
    return result


@triton.jit
def exp2(tile):
    result = ()
    for index in tl.static_range(len(tile)):
        result += (tl.exp2(tile[index]),)
    return result


@triton.jit
def repeat(value, COUNT: tl.constexpr):
    result = ()
    for _ in tl.static_range(COUNT):
        result += (value,)
    return result


@triton.jit
def dot_product(left, right, START: tl.constexpr, STRIDE: tl.constexpr, COUNT: tl.constexpr):
    total = left[START] * right[START]
    for index in tl.static_range(1, COUNT):
        total = tl.fma(left[START + index * STRIDE], right[START + index * STRIDE], total)
    return total


@triton.jit
def contract_states(left, right):
    """Return the sum of `left * right` over all 16 states, for the owned channel."""
    partial = ()
    for j in tl.static_range(4):
        partial += (dot_product(left, right, j, 4, 4),)
    return reduce_scatter(partial, CHANNEL_AXIS)


@triton.jit
def contract_channels(left, right):
    """Return the sum of `left * right` over all 16 channels, for the owned state."""
    partial = ()
    for i in tl.static_range(4):
        partial += (dot_product(left, right, 4 * i, 1, 4),)
    return reduce_scatter(partial, STATE_AXIS)


@triton.jit
def locate_element(n, e, INDEX: tl.constexpr, N: tl.constexpr, E: tl.constexpr):
    """Return the offset in an (N, E) matrix of one element of the tile that owns (n, e), and its mask."""
    state, channel = n ^ (INDEX // 4), e ^ (INDEX % 4)
    return state * E + channel, (state < N) & (channel < E)


@triton.jit
def load_tile(p_matrix, n, e, N: tl.constexpr, E: tl.constexpr):
    tile = ()
    for index in tl.static_range(16):
        offset, mask = locate_element(n, e, index, N, E)
        tile += (tl.load(p_matrix + offset, mask, 0.0),)
    return tile
