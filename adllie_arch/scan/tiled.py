"""The scan in plain PyTorch, for any device.

The steps are cut into tiles of T, and a tile's (B, K, T, N, E) states are computed together. In that order every
operation gives a CPU thread the same sequences, so they stay in its cache. Only the state between tiles is saved; the
backward pass recomputes the others from it.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.scan.operands import Gradients, Operands

# With this many values to a step, one call for each step costs a CPU less than the parallel scan's extra passes.
# Several threads need wider steps than one does, as PyTorch runs a smaller operation on a single thread.
_MIN_SEQUENTIAL_WIDTH, _MIN_SINGLE_THREAD_WIDTH = 1 << 15, 1 << 12

Update = tuple[Tensor, Tensor, Tensor]  # (target, factor, source): target += factor * source
Product = tuple[Tensor, Tensor, Tensor]  # (out, left, right)


def _plan_updates(values: Tensor, factors: Tensor, scratch: Tensor) -> tuple[list[Product], list[Update]]:
    """Plan `values[t + 1] += factors[t] * values[t]` for rising t, as Brent and Kung's scan of 2 log T rounds."""
    if len(values) < 2:
        return [], []
    min_width = _MIN_SEQUENTIAL_WIDTH if torch.get_num_threads() > 1 else _MIN_SINGLE_THREAD_WIDTH
    if values.device.type == "cpu" and values[0].numel() >= min_width:
        return [], list(zip(values[1:], factors, values[:-1], strict=True))
    odd, before, after = values[1::2], factors[::2], factors[1::2]
    count = len(odd) - 1
    merged = scratch[:count]  # the factors between the odd steps
    products, updates = _plan_updates(odd, merged, scratch[count:])
    up, down = (odd, before, values[:-1:2]), (values[2::2], after, values[1:-1:2])
    return [(merged, after[:count], before[1:]), *products], [up, *updates, down]


class Recurrence:
    """Works on fixed buffers of one shape, so that their views are cut once however often they are refilled."""

    def __init__(self, decay: Tensor, scratch: Tensor, states: Tensor, adjoints: Tensor | None = None) -> None:
        self.decay, self.states = decay, states
        factors, scratch = decay.movedim(2, 0)[1:], scratch.movedim(2, 0)
        self._products, self._updates = _plan_updates(states.movedim(2, 0), factors, scratch)
        if adjoints is not None:
            self.adjoints, self._transposed = adjoints, _plan_updates(adjoints.movedim(2, 0), factors, scratch)[1][::-1]

    def run(self) -> None:
        """Do `states[t] += decay[t] * states[t - 1]` for rising t."""
        for out, left, right in self._products:
            torch.mul(left, right, out=out)
        for target, factor, source in self._updates:
            target.addcmul_(factor, source)

    def run_transposed(self) -> None:
        """Do `adjoints[t - 1] += decay[t] * adjoints[t]` for falling t, with the decays of the last `run`."""
        for source, factor, target in self._transposed:
            target.addcmul_(factor, source)


_CPU_TILE_STATES = 1 << 20  # states: stays in cache, and still outweighs the cost of calling PyTorch
_DEVICE_TILE_STATES = 1 << 26  # states: few launches, at 256 MiB a buffer
_MIN_SAVED_TILE_LENGTH = 32  # steps: bounds the memory of the saved states


def choose_tile_length(operands: Operands, save: bool) -> int:
    """Return the number of steps in a tile."""
    budget = _CPU_TILE_STATES if operands.u.device.type == "cpu" else _DEVICE_TILE_STATES
    return max(_MIN_SAVED_TILE_LENGTH if save else 1, budget // max(1, operands.u.shape[0] * operands.A.numel()))


def _compute_outer_product(states: Tensor, channels: Tensor, out: Tensor) -> Tensor:
    return torch.mul(states.unsqueeze(-1), channels.unsqueeze(-2), out=out)


def _contract_tile(weights: Tensor, tile: Tensor) -> Tensor:
    """Sum a tile over its last axis but one."""
    return (weights.unsqueeze(-2) @ tile).squeeze(-2)


def _gather_rows(pixels: Tensor, rows: Tensor) -> Tensor:
    """Return the (B, K, T) rows of a map, whose last axis is kept."""
    return F.embedding(rows, pixels.flatten(0, -2))


def _scatter_add_rows(pixels: Tensor, rows: Tensor, values: Tensor) -> None:
    pixels.flatten(0, -2).index_add_(0, rows.flatten(), values.flatten(0, -2))


class _Tile:
    """The operands of some consecutive steps, as (B, K, T, ...)."""

    def __init__(self, operands: Operands, steps: slice, recurrence: Recurrence) -> None:
        batch, length, directions, _ = operands.coefficients.shape
        samples = torch.arange(0, batch * length, length, device=operands.u.device)[:, None, None]
        self.reads, self.writes = (samples + route[:, steps] for route in (operands.reads, operands.writes))
        self.rows = torch.arange(directions, device=operands.u.device)[:, None].add(self.reads, alpha=directions)
        self.u = _gather_rows(operands.u, self.reads)
        self.r, self.B, self.C = operands.split(_gather_rows(operands.coefficients, self.rows))
        self.step = F.softplus((self.r @ operands.weight.mT).add_(operands.bias[:, None]))
        self.recurrence = recurrence

    def compute_states(self, A: Tensor, start: Tensor) -> Tensor:
        """Return h, from the state before the tile. Leaves the decays in the recurrence."""
        decay, h = self.recurrence.decay, self.recurrence.states
        # On a CPU exp2 takes half the time of exp, and a seventh where the result underflows.
        torch.mul((self.step * math.log2(math.e)).unsqueeze(-2), A[:, None], out=decay).exp2_()
        _compute_outer_product(self.B, self.u * self.step, h)[:, :, 0].addcmul_(decay[:, :, 0], start)
        self.recurrence.run()
        return h


def _iterate_tiles(operands: Operands, steps: int, backward: bool) -> Iterator[tuple[int, _Tile]]:
    (batch, length, _), (K, N, E) = operands.u.shape, operands.A.shape
    # Allocated once: fresh buffers would be paged in again for every tile.
    buffers = operands.u.new_empty(4 if backward else 3, min(steps, length) * batch * operands.A.numel())
    recurrence = None
    for first in range(0, length, steps)[:: -1 if backward else 1]:
        count = min(steps, length - first)
        if recurrence is None or recurrence.states.shape[2] != count:
            recurrence = Recurrence(*buffers[:, : batch * K * count * N * E].unflatten(1, (batch, K, count, N, E)))
        yield first // steps, _Tile(operands, slice(first, first + count), recurrence)


def forward(operands: Operands, steps: int, save: bool) -> tuple[Tensor, Tensor]:
    y, starts = torch.zeros_like(operands.u), operands.allocate_states(steps, save)
    state = y.new_zeros(starts.shape[1:])
    for index, tile in _iterate_tiles(operands, steps, backward=False):
        if save:
            starts[index] = state
        h = tile.compute_states(operands.A, state)
        state.copy_(h[:, :, -1])
        _scatter_add_rows(y, tile.writes, _contract_tile(tile.C, h).addcmul_(operands.D[:, None], tile.u))
    return y, starts


def backward(operands: Operands, steps: int, starts: Tensor, dy: Tensor) -> Gradients:
    du, dcoefficients, dweight, dbias, dA, dD = (torch.zeros_like(x) for x in operands[:6])
    carry = torch.zeros_like(starts[0])
    for index, tile in _iterate_tiles(operands, steps, backward=True):
        h, g = tile.compute_states(operands.A, starts[index]), _gather_rows(dy, tile.writes)
        u, step, decay = tile.u, tile.step, tile.recurrence.decay
        dh = _compute_outer_product(tile.C, g, tile.recurrence.adjoints)
        dh[:, :, -1] += carry
        tile.recurrence.run_transposed()
        dinput = _contract_tile(tile.B, dh)  # of step * u
        dB, dC = _contract_tile(u * step, dh.mT), _contract_tile(g, h.mT)

        dexponent = dh.mul_(decay)  # of step * A, once multiplied by the previous state
        carry.copy_(dexponent[:, :, 0])
        dexponent[:, :, 0] *= starts[index]
        dexponent[:, :, 1:] *= h[:, :, :-1]
        dA += torch.mul(dexponent, step.unsqueeze(-2), out=decay).sum((0, 2))
        dstep = dexponent.mul_(operands.A[:, None]).sum(-2).addcmul_(dinput, u)
        dlinear = dstep * -torch.expm1(-step)  # the slope of softplus, from its value

        dweight += (dlinear.mT @ tile.r).sum(0)
        dbias += dlinear.sum((0, 2))
        dD += (g * u).sum((0, 2))
        _scatter_add_rows(dcoefficients, tile.rows, torch.cat([dlinear @ operands.weight, dB, dC], -1))
        _scatter_add_rows(du, tile.reads, dinput * step + operands.D[:, None] * g)
    return Gradients(du, dcoefficients, dweight, dbias, dA, dD)
