"""The lossy steps of baseline JPEG (ITU-T T.81), in tensor operations with a table for each sample."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.errors import UserError
from adllie_arch.precision import float32
from adllie_model.pds.validation import accept_single_image

MACROBLOCK_SIZE = 16
_BLOCK_SIZE = 8
# Tables K.1 and K.2.
_LUMA_TABLE = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA_TABLE = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]], (0, 4), constant_values=99
)
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = 0.299, 0.587, 0.114
_RED_SPAN, _BLUE_SPAN = 2 * (1 - _RED_WEIGHT), 2 * (1 - _BLUE_WEIGHT)


def compute_quantization_tables(quality: int) -> np.ndarray:
    """Return the (2, 8, 8) luma and chroma steps that libjpeg uses at `quality`."""
    if quality not in range(1, 101):
        raise UserError(f"the JPEG quality must be an integer from 1 to 100, got {quality}")
    percent = 5000 // quality if quality < 50 else 200 - 2 * quality
    return ((np.stack([_LUMA_TABLE, _CHROMA_TABLE]) * percent + 50) // 100).clip(1, 255)


def split_luma_chroma(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return Y, and Cb and Cr centred on 0."""
    red, green, blue = image.split(1, 1)
    luma = _RED_WEIGHT * red + _GREEN_WEIGHT * green + _BLUE_WEIGHT * blue
    return luma, torch.cat([(blue - luma) / _BLUE_SPAN, (red - luma) / _RED_SPAN], 1)


def merge_luma_chroma(luma: Tensor, chroma: Tensor) -> Tensor:
    blue, red = luma + _BLUE_SPAN * chroma[:, :1], luma + _RED_SPAN * chroma[:, 1:]
    return torch.cat([red, (luma - _RED_WEIGHT * red - _BLUE_WEIGHT * blue) / _GREEN_WEIGHT, blue], 1)


def _build_dct_matrix(like: Tensor) -> Tensor:
    """Return the orthonormal (64, 64) transform of a flattened block. It is computed on the device, with no upload."""
    index = torch.arange(_BLOCK_SIZE, device=like.device, dtype=like.dtype)
    cosines = F.normalize((index[:, None] * (index + 0.5) * (math.pi / _BLOCK_SIZE)).cos(), dim=1)
    return torch.kron(cosines, cosines)


def _quantize_blocks(planes: Tensor, steps: Tensor, dct: Tensor) -> Tensor:
    """Round each DCT coefficient of (B, C, H, W) planes to a multiple of its step in (B, 64)."""
    batch_size, channels, height, width = planes.shape
    grid_shape = (batch_size, channels, height // _BLOCK_SIZE, _BLOCK_SIZE, width // _BLOCK_SIZE, _BLOCK_SIZE)
    blocks = planes.reshape(grid_shape).transpose(3, 4)
    coefficients = (blocks.reshape(batch_size, -1, len(dct)) @ dct.T / steps[:, None]).round() * steps[:, None]
    return (coefficients @ dct).view(blocks.shape).transpose(3, 4).reshape(planes.shape)


@float32
def apply_jpeg(image: Tensor, tables: Tensor, is_subsampled: Tensor) -> Tensor:
    """Encode and decode (B, 3, H, W) in [0, 1], with a straight-through gradient.

    `tables` is (B, 2, 64). `is_subsampled` is (B, 1, 1, 1), and selects 4:2:0 chroma instead of 4:4:4.
    """
    height, width = image.shape[2:]
    padding = (0, -width % MACROBLOCK_SIZE, 0, -height % MACROBLOCK_SIZE)
    levels = F.pad((255 * image.detach().clamp(0, 1)).round(), padding, mode="replicate")
    luma, chroma = (plane.round() for plane in split_luma_chroma(levels))
    dct = _build_dct_matrix(image)
    luma = _quantize_blocks(luma - 128, tables[:, 0], dct) + 128
    half_chroma = _quantize_blocks(F.avg_pool2d(chroma, 2), tables[:, 1], dct)
    chroma = torch.where(
        is_subsampled,
        F.interpolate(half_chroma, scale_factor=2, mode="bilinear"),
        _quantize_blocks(chroma, tables[:, 1], dct),
    )
    decoded = merge_luma_chroma(luma.round().clamp(0, 255), chroma.round()).round().clamp(0, 255) / 255
    return decoded[..., :height, :width] + (image - image.detach())


@accept_single_image
def compress_jpeg(image: Tensor, quality: int) -> Tensor:
    """Return `image` as a 4:2:0 JPEG of `quality`, from 1 to 100, would decode."""
    tables = image.new_tensor(compute_quantization_tables(quality)).view(1, 2, -1)
    return apply_jpeg(image, tables, image.new_ones((), dtype=torch.bool))
