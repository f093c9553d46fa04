"""The operands of the scan, and the shapes that its backends share."""

from typing import NamedTuple

from torch import Tensor

TILE_SIDE = 16  # the Triton kernels divide the states and the channels into square tiles


class Gradients(NamedTuple):
    """The gradient of each operand but the routes."""

    u: Tensor
    coefficients: Tensor
    weight: Tensor
    bias: Tensor
    A: Tensor
    D: Tensor


class Operands(NamedTuple):
    """B samples of L pixels and E channels, scanned in K directions with N states and a step size of rank R."""

    u: Tensor  # (B, L, E): the map, shared by all directions
    coefficients: Tensor  # (B, L, K, R + 2N): each pixel's r, B and C
    weight: Tensor  # (K, E, R): the step size is softplus(weight r + bias)
    bias: Tensor  # (K, E)
    A: Tensor  # (K, N, E), negative
    D: Tensor  # (K, E)
    reads: Tensor  # (K, L): the pixel that each step reads. Every row is a permutation
    writes: Tensor  # (K, L): the pixel that its output is added to, likewise

    def split(self, coefficients: Tensor) -> tuple[Tensor, ...]:
        """Split the last axis into r, B and C."""
        return coefficients.split_with_sizes([self.weight.shape[2], self.A.shape[1], self.A.shape[1]], -1)

    def allocate_states(self, steps: int, save: bool = True) -> Tensor:
        """Return an uninitialized (segments, B, K, N, E) tensor: one state per `steps` steps, or none unless `save`."""
        batch, length, _ = self.u.shape
        return self.u.new_empty((length + steps - 1) // steps if save else 0, batch, *self.A.shape)

    def count_tiles(self) -> int:
        """Return the number of tiles in all samples and directions."""
        K, N, E = self.A.shape
        return self.u.shape[0] * K * -(-N // TILE_SIDE) * -(-E // TILE_SIDE)
