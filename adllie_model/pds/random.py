"""Random fields as a pure function of a seed for each sample.

Hashing the element index replaces a generator, so a sample's noise is the same on any device, in any batch, and inside
a compiled step or a CUDA graph.
"""

import math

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
