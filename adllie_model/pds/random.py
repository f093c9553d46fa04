"""A sample's random values: parameters, which travel in one row, and fields, which are a pure function of a seed.

Hashing the element index replaces a generator, so a sample's noise is the same on any device, in any batch, and inside
a compiled step or a CUDA graph.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

SEED_COUNT = 2**24  # every seed is exact in float32
_UINT32_MASK = 2**32 - 1


def _hash_uint32(word: Tensor) -> Tensor:
    # Multipliers from Chris Wellons's hash prospector. Both are below 2**31, so int64 never overflows.
    word = (word ^ (word >> 16)) * 0x21F0AAAD & _UINT32_MASK
    word = (word ^ (word >> 15)) * 0x735A2D97 & _UINT32_MASK
    return word ^ (word >> 15)


def sample_uniform(seed: Tensor, *shape: int) -> Tensor:
    """Return (B, *shape) values strictly between 0 and 1, for (B,) seeds."""
    index_hash = _hash_uint32(torch.arange(math.prod(shape), device=seed.device))
    bits = _hash_uint32(index_hash ^ _hash_uint32(seed.long()[:, None] + 0x5BD1E995)) >> 9
    return ((bits.float() + 0.5) / 2**23).unflatten(1, shape)


def sample_normal(seed: Tensor, *shape: int) -> Tensor:
    return math.sqrt(2) * torch.erfinv(2 * sample_uniform(seed, *shape) - 1)


def sample_log_uniform(rng: np.random.Generator, bounds: tuple[float, float]) -> float:
    return math.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1])))


def pack_row(widths: Mapping[str, int], **values: Any) -> Tensor:
    """Concatenate values in the order of `widths`, as each tensor costs the loader a shared-memory transfer."""
    return torch.from_numpy(np.concatenate([np.ravel(values[name]) for name in widths], dtype=np.float32))


def unpack_rows(widths: Mapping[str, int], rows: Tensor) -> dict[str, Tensor]:
    """Split a batch of rows into (B, width, 1, 1) fields, which broadcast over images."""
    return dict(zip(widths, rows[:, :, None, None].split(list(widths.values()), 1), strict=True))
