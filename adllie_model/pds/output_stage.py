"""What a camera does after its sensor: noise reduction, a tone curve, quantization and JPEG. Not in the paper."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adllie_arch.precision import float32
from adllie_model.options import Fraction, Range
from adllie_model.pds.jpeg import (
    MACROBLOCK_SIZE,
    apply_jpeg,
    compute_quantization_tables,
    merge_luma_chroma,
    split_luma_chroma,
)
from adllie_model.pds.pipeline import quantize
from adllie_model.pds.random import pack_row, sample_log_uniform, unpack_rows

_FIELD_WIDTHS = {
    **dict.fromkeys(("luma_std", "chroma_std", "chroma_gain", "edge_gain", "exponent", "is_quantized"), 1),
    "is_jpeg": 1,
    "is_subsampled": 1,
    "grid_offset": 2,
    "tables": 128,
}
_MAX_LUMA_STD, _MAX_CHROMA_STD = 1.5, 3.5  # pixels
_LUMA_RADIUS, _CHROMA_RADIUS = 3, 7
_MAX_EXPONENT = 1.25
_EDGE_CONTRAST = 0.01  # in sRGB; noise reduction spares regions with more local contrast


@dataclass(frozen=True)
class OutputStage:
    """The `pds.output` block: the probability of each step, in the order applied. The defaults are the paper's."""

    correlated_noise: Fraction = 0.0  # noise reduction, which blurs the noise by up to 1.5 pixels, or 3.5 in chroma
    tone_curve: Fraction = 0.0  # a power of 1 to 1.25, only for images made from a clean one
    quantization: Fraction = 1.0  # to the file's bit depth
    jpeg: Fraction = 0.0  # baseline JPEG, 4:2:0 or 4:4:4, with the block grid at any offset
    jpeg_quality: Range = (65, 98)  # 101 - quality is log-uniform

    def __post_init__(self) -> None:
        for bound in self.jpeg_quality:
            compute_quantization_tables(round(bound))  # validates it

    def sample_parameters(self, rng: np.random.Generator) -> Tensor:
        """Return one sample's row for `OutputParameters`."""
        is_correlated = rng.random() < self.correlated_noise
        quality = 101 - sample_log_uniform(rng, (101 - self.jpeg_quality[1], 101 - self.jpeg_quality[0]))
        return pack_row(
            _FIELD_WIDTHS,
            luma_std=rng.uniform(0, _MAX_LUMA_STD) * (rng.random() < 0.7) * is_correlated,
            chroma_std=rng.uniform(0, _MAX_CHROMA_STD) * is_correlated,
            chroma_gain=sample_log_uniform(rng, (0.1, 1)) if is_correlated else 1,
            edge_gain=rng.uniform(0, 1) * is_correlated,
            exponent=rng.uniform(1, _MAX_EXPONENT) if rng.random() < self.tone_curve else 1,
            is_quantized=rng.random() < self.quantization,
            is_jpeg=rng.random() < self.jpeg,
            is_subsampled=rng.random() < 0.7,
            grid_offset=rng.integers(MACROBLOCK_SIZE, size=2) * (rng.random() < 0.4),  # as in a cropped photo
            tables=compute_quantization_tables(round(quality)),
        )


@float32
def apply_gaussian_blur(image: Tensor, std: Tensor, radius: int) -> Tensor:
    """Blur (B, C, H, W) with one (B, 1, 1, 1) `std` for each sample. A `std` of 0 is the identity."""
    offsets = torch.arange(-radius, radius + 1, device=image.device)
    taps = (-offsets.square() / (2 * std.square() + 1e-6)).softmax(-1).repeat_interleave(image.shape[1], 0)
    planes = F.pad(image, (radius,) * 4, mode="replicate").flatten(0, 1)[None].contiguous()
    for kernel in (taps, taps.transpose(2, 3)):
        planes = F.conv2d(planes, kernel, groups=len(taps))
    return planes.reshape(image.shape)


def _roll_samples(image: Tensor, offset: Tensor) -> Tensor:
    """Shift each image cyclically by its own (rows, columns) in (B, 2, 1, 1)."""
    height, width = image.shape[2:]
    rows = (torch.arange(height, device=image.device)[:, None] - offset[:, :1]) % height
    columns = (torch.arange(width, device=image.device) - offset[:, 1:]) % width
    return image.gather(2, rows.expand_as(image)).gather(3, columns.expand_as(image))


class OutputParameters:
    """A batch's rows from `OutputStage`, and the steps that apply them. No step reads a value on the host."""

    def __init__(self, rows: Tensor) -> None:
        self.fields = unpack_rows(_FIELD_WIDTHS, rows)

    def correlate_noise(self, noise: Tensor) -> Tensor:
        """Model noise reduction, which leaves blotches: large and weak in chroma, smaller in luma."""
        luma_std, chroma_std = self.fields["luma_std"], self.fields["chroma_std"]
        luma, chroma = split_luma_chroma(noise)
        # The factors restore part of the amplitude that the blur removes.
        luma = apply_gaussian_blur(luma, luma_std, _LUMA_RADIUS) * (1 + luma_std)
        chroma_gain = (1 + 0.6 * chroma_std) * self.fields["chroma_gain"]
        return merge_luma_chroma(luma, apply_gaussian_blur(chroma, chroma_std, _CHROMA_RADIUS) * chroma_gain)

    def compute_edge_gain(self, image: Tensor) -> Tensor:
        """Return the (B, 1, H, W) noise relative to flat regions of a clean sRGB `image`: edges keep more of it."""
        luma, std = image.mean(1, keepdim=True), torch.full_like(self.fields["edge_gain"], _MAX_LUMA_STD)
        contrast = apply_gaussian_blur((luma - apply_gaussian_blur(luma, std, _LUMA_RADIUS)).abs(), std, _LUMA_RADIUS)
        return 1 + self.fields["edge_gain"] * (contrast / _EDGE_CONTRAST).tanh()

    def apply_tone_curve(self, image: Tensor) -> Tensor:
        """Darken the shadows of an sRGB image, as many cameras do."""
        return image * image.clamp_min(1e-6) ** (self.fields["exponent"] - 1)  # the floor keeps the slope finite

    def encode_image(self, image: Tensor, levels: Tensor | int) -> Tensor:
        """Return an sRGB image as its file would decode: unchanged, rounded to `levels`, or compressed."""
        fields, offset = self.fields, self.fields["grid_offset"].long()
        tables = fields["tables"].reshape(len(image), 2, -1)
        compressed = apply_jpeg(_roll_samples(image, offset), tables, fields["is_subsampled"] > 0)
        uncompressed = torch.where(fields["is_quantized"] > 0, quantize(image, levels), image)
        return torch.where(fields["is_jpeg"] > 0, _roll_samples(compressed, -offset), uncompressed)
