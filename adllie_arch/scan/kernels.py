"""The Triton kernels of the scan. `Operands` has the shapes, and `lanes` the register layout.

A half warp scans one tile of states and channels over one segment of one direction of one sample. It reads the map in
place through the route, one step ahead of the arithmetic, and expands the step size from its rank-R form. Results that
several tiles or directions share are added atomically. A `p_` prefix marks a pointer, and `d` a gradient.
"""

# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, annotation-unchecked"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from adllie_arch.scan.lanes import (
    CHANNEL_AXIS,
    STATE_AXIS,
    TILE_SIDE,
    all_gather,
    broadcast_channels,
    broadcast_states,
    contract_channels,
    contract_states,
    dot_product,
    exp2,
    load_tile,
    locate_element,
    multiply,
    multiply_add,
    reduce_scatter,
    repeat,
    shuffle,
)

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)


class Lane(NamedTuple):
    """What one lane scans."""

    n: Any  # the owned state
    e: Any  # the owned channel; at least E in a half warp that has no tile
    k: Any  # the direction
    state_index: Any  # in (segments, B, K)
    step_count: Any
    map_offset: Any  # of the owned channel of the sample's first pixel
    coefficient_offset: Any  # of the direction's coefficients of that pixel
    route_offset: Any  # of the segment's first step
    weight: Any  # ranks 4g + (n % 4 ^ i) of the owned channel, at index 4g + i
    bias: Any
    A: Any  # a tile, times log2(e)


class Pixel(NamedTuple):
    """One lane's operands of one step."""

    u: Any
    dy: Any
    r: Any  # ranks 4g + n % 4
    B: Any
    C: Any


@triton.jit
def _locate_lane(operands, sizes, K: tl.constexpr, E: tl.constexpr, N: tl.constexpr, R: tl.constexpr):
    batch, length, segment_length = sizes
    CHANNEL_TILES: tl.constexpr = (E + TILE_SIDE - 1) // TILE_SIDE
    TILES: tl.constexpr = CHANNEL_TILES * ((N + TILE_SIDE - 1) // TILE_SIDE)
    tile_count = batch * K * TILES
    segment, pair = tl.program_id(0) // tl.cdiv(tile_count, 2), tl.program_id(0) % tl.cdiv(tile_count, 2)
    lane = tl.arange(0, 32)
    tile = 2 * pair + lane // TILE_SIDE
    sequence = tl.minimum(tile // TILES, batch * K - 1)
    n = tile % TILES // CHANNEL_TILES * TILE_SIDE + lane % TILE_SIDE
    e = tile % CHANNEL_TILES * TILE_SIDE + lane % 4 * 4 + lane // 4 % 4
    e = tl.where(tile < tile_count, e, e + CHANNEL_TILES * TILE_SIDE)
    k, first_pixel = sequence % K, (sequence // K).to(tl.int64) * length  # offsets may pass 2**31
    weight = ()
    for index in tl.static_range((R + 3) // 4 * 4):
        rank = n % 4 ^ index
        weight += (tl.load(operands.weight + (k * E + e) * R + rank, (e < E) & (rank < R), 0.0),)
    bias = tl.load(operands.bias + k * E + e, e < E, 0.0)
    A = multiply(load_tile(operands.A + k * N * E, n, e, N, E), repeat(tl.full((32,), LOG2_E, bias.dtype), 16))
    return Lane(
        n, e, k, segment.to(tl.int64) * batch * K + sequence,
        tl.minimum(segment_length, length - segment * segment_length),
        first_pixel * E + e, (first_pixel * K + k) * (R + 2 * N), k.to(tl.int64) * length + segment * segment_length,
        weight, bias, A,
    )  # fmt: skip


@triton.jit
def _load_route(operands, lane, step_index, REVERSE: tl.constexpr):
    """Return the pixels that a step reads and writes. Prefetching past the segment's end repeats its last step."""
    step_index = tl.minimum(step_index, lane.step_count - 1)
    step_index = lane.step_count - 1 - step_index if REVERSE else step_index
    read, write = operands.reads + lane.route_offset, operands.writes + lane.route_offset
    return tl.load(read + step_index).to(tl.int32), tl.load(write + step_index).to(tl.int32)


@triton.jit
def _locate_row(p_first_pixel, pixel_index, ROW_LENGTH: tl.constexpr):
    return p_first_pixel + pixel_index.to(tl.int64) * ROW_LENGTH


@triton.jit
def _load_pixel(operands, p_dy, lane, route, K: tl.constexpr, E: tl.constexpr, N: tl.constexpr, R: tl.constexpr):
    """The compiler removes the loads whose values a kernel does not use."""
    u = tl.load(_locate_row(operands.u + lane.map_offset, route[0], E), lane.e < E, 0.0)
    dy = tl.load(_locate_row(p_dy + lane.map_offset, route[1], E), lane.e < E, 0.0)
    p_r = _locate_row(operands.coefficients + lane.coefficient_offset + lane.n % 4, route[0], K * (R + 2 * N))
    r = ()
    for first_rank in tl.static_range(0, R, 4):
        r += (tl.load(p_r + first_rank, first_rank + lane.n % 4 < R, 0.0),)
    p_B = _locate_row(operands.coefficients + lane.coefficient_offset + R + lane.n, route[0], K * (R + 2 * N))
    return Pixel(u, dy, r, tl.load(p_B, lane.n < N, 0.0), tl.load(p_B + N, lane.n < N, 0.0))


@triton.jit
def _compute_step(lane, pixel):
    """Return the step size, the slope of its softplus, the tile of decays, and r in the order of `lane.weight`."""
    r = ()
    for group in tl.static_range(len(pixel.r)):
        r += all_gather(pixel.r[group], STATE_AXIS)
    linear = dot_product(lane.weight, r, 0, 1, len(r)) + lane.bias
    small = tl.exp2(-tl.abs(linear) * LOG2_E)
    # log(1 + x) loses the digits of a small x. It equals 2 atanh(x / (2 + x)), whose series converges fast up to x = 1.
    ratio = small / (2 + small)
    TERMS: tl.constexpr = 16 if linear.dtype == tl.float64 else 7
    series = tl.full((32,), 2 / (2 * TERMS - 1), linear.dtype)
    for term in tl.static_range(TERMS - 2, -1, -1):
        series = series * (ratio * ratio) + 2 / (2 * term + 1)
    step = tl.maximum(linear, 0) + ratio * series
    slope = tl.where(linear > 0, 1, small) / (1 + small)
    return step, slope, exp2(multiply(broadcast_channels(step), lane.A)), r


@triton.jit
def summarize_segments(
    operands, sizes, p_dy, p_summaries, p_step_sums,
    K: tl.constexpr, E: tl.constexpr, N: tl.constexpr, R: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Store the sum of each segment's step sizes, and its last state if it starts from zero.

    With REVERSE, store the gradient of the state before the segment instead, if that of its last state is zero.
    """
    lane = _locate_lane(operands, sizes, K, E, N, R)
    step_sum = tl.zeros_like(lane.bias)
    h = repeat(step_sum, 16)
    pixel = _load_pixel(operands, p_dy, lane, _load_route(operands, lane, 0, REVERSE), K, E, N, R)
    next_route = _load_route(operands, lane, 1, REVERSE)
    for step_index in range(lane.step_count):
        next_pixel = _load_pixel(operands, p_dy, lane, next_route, K, E, N, R)
        next_route = _load_route(operands, lane, step_index + 2, REVERSE)
        step, _slope, decay, _r = _compute_step(lane, pixel)
        if REVERSE:
            h = multiply(decay, multiply_add(broadcast_states(pixel.C), broadcast_channels(pixel.dy), h))
        else:
            h = multiply_add(decay, h, multiply(broadcast_states(pixel.B), broadcast_channels(step * pixel.u)))
        step_sum += step
        pixel = next_pixel
    for index in tl.static_range(16):
        offset, mask = locate_element(lane.n, lane.e, index, N, E)
        tl.store(p_summaries + lane.state_index * N * E + offset, h[index], mask)
    tl.store(p_step_sums + lane.state_index * E + lane.e, step_sum, (lane.e < E) & (lane.n < TILE_SIDE))


@triton.jit
def propagate_states(
    p_A, p_summaries, p_step_sums, p_boundaries, segment_count, state_size,
    K: tl.constexpr, E: tl.constexpr, N: tl.constexpr, REVERSE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Scan the summaries, and store the state that enters each segment. `state_size` is B K N E."""
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, channel = element < state_size, element // (N * E) * E + element % E
    A = tl.load(p_A + element % (K * N * E), mask, 0.0)
    h = tl.zeros_like(A)
    for first in range(0, segment_count, 16):
        loaded = ()  # 16 segments at a time, to share one memory latency
        for index in tl.static_range(16):
            segment = tl.cast(segment_count - 1 - first - index if REVERSE else first + index, tl.int64)
            valid, offset = mask & (first + index < segment_count), segment * state_size + element
            step_sum = tl.load(p_step_sums + segment * (state_size // N) + channel, valid, 0.0)
            loaded += ((offset, valid, step_sum, tl.load(p_summaries + offset, valid, 0.0)),)
        for index in tl.static_range(16):
            offset, valid, step_sum, summary = loaded[index]
            tl.store(p_boundaries + offset, h, valid)
            h = tl.exp(step_sum * A) * h + summary


@triton.jit
def _load_skip(operands, lane, E: tl.constexpr):
    """Return D in the first tile of states and zero in the others, so that it counts once."""
    return tl.load(operands.D + lane.k * E + lane.e, (lane.e < E) & (lane.n < TILE_SIDE), 0.0)


@triton.jit
def scan_forward(operands, sizes, p_starts, p_y, K: tl.constexpr, E: tl.constexpr, N: tl.constexpr, R: tl.constexpr):
    """Run each segment from its true first state, and add its outputs to y."""
    lane = _locate_lane(operands, sizes, K, E, N, R)
    D, h = _load_skip(operands, lane, E), load_tile(p_starts + lane.state_index * N * E, lane.n, lane.e, N, E)
    route, next_route = _load_route(operands, lane, 0, False), _load_route(operands, lane, 1, False)
    pixel = _load_pixel(operands, p_y, lane, route, K, E, N, R)
    for step_index in range(lane.step_count):
        next_pixel = _load_pixel(operands, p_y, lane, next_route, K, E, N, R)
        later_route = _load_route(operands, lane, step_index + 2, False)
        step, _slope, decay, _r = _compute_step(lane, pixel)
        h = multiply_add(decay, h, multiply(broadcast_states(pixel.B), broadcast_channels(step * pixel.u)))
        y = contract_states(broadcast_states(pixel.C), h) + D * pixel.u
        tl.atomic_add(_locate_row(p_y + lane.map_offset, route[1], E), y, lane.e < E, sem="relaxed")
        pixel, route, next_route = next_pixel, next_route, later_route


@triton.jit
def scan_backward(
    operands, sizes, p_dy, p_starts, p_carries, p_scratch, gradients,
    K: tl.constexpr, E: tl.constexpr, N: tl.constexpr, R: tl.constexpr,
):  # fmt: skip
    """Sweep each segment forwards for h, then backwards for its gradient dh. Neither is stored.

    The gradients of A and of the step size need both at one step, in w_t = dh_t decay_t h_(t-1). They use
        w_t = w_(t+1) + f_t - g_t,  f_t = dy_t C_t decay_t h_(t-1),  g_t = dh_(t+1) decay_(t+1) step_t u_t B_t,
    whose terms each belong to one sweep. dstep_t takes the sum of A w_t over the states, for which the first sweep
    leaves that of A f_t in `p_scratch`. dA is the sum of step_t w_t, or by parts that of (f_t - g_t) times the
    cumulative step size. The sums restart in every segment, which bounds their rounding error.
    """
    lane = _locate_lane(operands, sizes, K, E, N, R)
    n, e = lane.n, lane.e
    ROW_LENGTH: tl.constexpr = K * (R + 2 * N)
    p_scratch += tl.program_id(0).to(tl.int64) * sizes[2] * 32 + tl.arange(0, 32)
    p_dr = gradients.coefficients + lane.coefficient_offset + n % 4
    p_dB = gradients.coefficients + lane.coefficient_offset + R + n
    h = load_tile(p_starts + lane.state_index * N * E, n, e, N, E)
    zero = tl.zeros_like(lane.bias)
    dA, dD, step_sum = repeat(zero, 16), zero, zero

    route, next_route = _load_route(operands, lane, 0, False), _load_route(operands, lane, 1, False)
    pixel = _load_pixel(operands, p_dy, lane, route, K, E, N, R)
    for step_index in range(lane.step_count):
        next_pixel = _load_pixel(operands, p_dy, lane, next_route, K, E, N, R)
        later_route = _load_route(operands, lane, step_index + 2, False)
        step, _slope, decay, _r = _compute_step(lane, pixel)
        step_sum += step
        h = multiply(decay, h)
        f = multiply(broadcast_states(pixel.C), h)  # without the factor dy
        tl.store(p_scratch + step_index * 32, pixel.dy * contract_states(lane.A, f))
        dA = multiply_add(broadcast_channels(step_sum * pixel.dy), f, dA)
        h = multiply_add(broadcast_states(pixel.B), broadcast_channels(step * pixel.u), h)
        dC = contract_channels(broadcast_channels(pixel.dy), h)
        tl.atomic_add(_locate_row(p_dB + N, route[0], ROW_LENGTH), dC, n < N, sem="relaxed")
        dD += pixel.dy * pixel.u
        pixel, route, next_route = next_pixel, next_route, later_route

    D, dh = _load_skip(operands, lane, E), load_tile(p_carries + lane.state_index * N * E, n, e, N, E)
    w = multiply(dh, h)
    dA, weighted_w = multiply_add(broadcast_channels(step_sum), w, dA), contract_states(lane.A, w)
    dweight, dbias = repeat(zero, len(lane.weight)), zero

    route, next_route = _load_route(operands, lane, 0, True), _load_route(operands, lane, 1, True)
    pixel = _load_pixel(operands, p_dy, lane, route, K, E, N, R)
    for step_index in range(lane.step_count):
        weighted_f = tl.load(p_scratch + (lane.step_count - 1 - step_index) * 32)
        next_pixel = _load_pixel(operands, p_dy, lane, next_route, K, E, N, R)
        later_route = _load_route(operands, lane, step_index + 2, True)
        step, slope, decay, r = _compute_step(lane, pixel)
        x, B = step * pixel.u, broadcast_states(pixel.B)
        g = multiply(B, dh)  # without the factor x
        dA = multiply_add(broadcast_channels(-step_sum * x), g, dA)
        weighted_w += weighted_f - x * contract_states(lane.A, g)
        step_sum -= step
        dh = multiply_add(broadcast_states(pixel.C), broadcast_channels(pixel.dy), dh)
        dx, dB = contract_states(B, dh), contract_channels(broadcast_channels(x), dh)
        dh = multiply(decay, dh)
        du, dlinear = dx * step + D * pixel.dy, slope * (weighted_w * LN_2 + dx * pixel.u)
        tl.atomic_add(_locate_row(gradients.u + lane.map_offset, route[0], E), du, e < E, sem="relaxed")
        tl.atomic_add(_locate_row(p_dB, route[0], ROW_LENGTH), dB, n < N, sem="relaxed")
        dweight, dbias = multiply_add(repeat(dlinear, len(r)), r, dweight), dbias + dlinear
        terms = multiply(repeat(dlinear, len(r)), lane.weight)
        for rank in tl.static_range(0, R, 4):
            dr = reduce_scatter((terms[rank], terms[rank + 1], terms[rank + 2], terms[rank + 3]), STATE_AXIS)
            dr += shuffle(dr, CHANNEL_AXIS)
            dr += shuffle(dr, 2 * CHANNEL_AXIS)
            is_writer = (n % TILE_SIDE < 4) & (rank + n % 4 < R)
            tl.atomic_add(_locate_row(p_dr, route[0], ROW_LENGTH) + rank, dr, is_writer, sem="relaxed")
        pixel, route, next_route = next_pixel, next_route, later_route

    channel = lane.k * E + e
    for index in tl.static_range(16):
        offset, mask = locate_element(n, e, index, N, E)
        tl.atomic_add(gradients.A + lane.k * N * E + offset, dA[index], mask, sem="relaxed")
    for index in tl.static_range(len(dweight)):
        mask = (e < E) & (n % 4 ^ index < R)
        tl.atomic_add(gradients.weight + channel * R + (n % 4 ^ index), dweight[index], mask, sem="relaxed")
    tl.atomic_add(gradients.bias + channel, dbias, e < E, sem="relaxed")
    tl.atomic_add(gradients.D + channel, dD, (e < E) & (n < TILE_SIDE), sem="relaxed")
