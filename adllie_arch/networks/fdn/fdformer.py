"""FDformer: the U-Net that restores the dark image, with its encoder conditioned on MAR's guides.

Its blocks filter the spectra of 8x8 tiles. At that size a matrix product is faster than an FFT, stays channels-last and
is real. A tiled map is (8, 8, B, H / 8, W / 8, C). Its spectrum is (2, 40, B, H / 8, W / 8, C): real, then imaginary
parts. Where a spectrum is only scaled and rotated, no phase angle is computed.

A layer with the parameter `output_rows` receives a band of rows with its halo, and returns only that slice.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.cpu.patches import apply_in_bands
from adllie_arch.layers.basic import ChannelNorm, build_depthwise_conv, build_named_sequence, conv
from adllie_arch.layers.fft import from_polar, irfft2, rfft2, to_polar
from adllie_arch.layers.fourier import Pointwise
from adllie_arch.precision import float32
from adllie_arch.regions import compile_region

TILE_SIZE = 8
SPECTRUM_COLUMNS = TILE_SIZE // 2 + 1
Spectrum = Tensor | Sequence[Tensor]  # the real part, then the imaginary one
_EPSILON = 1e-10


def to_tiles(features: Tensor) -> Tensor:
    return features.unflatten(3, (-1, TILE_SIZE)).unflatten(2, (-1, TILE_SIZE)).permute(3, 5, 0, 2, 4, 1)


def from_tiles(tiles: Tensor) -> Tensor:
    return tiles.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def build_tile_filter(channels: int, value: float) -> nn.Parameter:
    return nn.Parameter(torch.full((channels, 1, 1, TILE_SIZE, SPECTRUM_COLUMNS), value))


def to_bin_layout(weights: Tensor) -> Tensor:
    """Arrange a `build_tile_filter` parameter like one part of a spectrum."""
    return weights.flatten(1).T.contiguous()[:, None, None, None]


def compute_dft_matrices(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (80, 64) matrix of `rfft2`, and the (64, 80) one of `irfft2`. Their zeros are exact."""
    index = torch.arange(TILE_SIZE, device=like.device)
    index_products = index[:, None] * index
    angle_steps = (index_products[:, None, :, None] + index_products[None, :SPECTRUM_COLUMNS, None, :]).flatten(2)
    angle_steps = (
        torch.stack([angle_steps, angle_steps + 2]) % TILE_SIZE
    )  # in units of pi / 4; -sin(x) = cos(x + pi / 2)
    forward = torch.where(angle_steps % 4 == 2, 0, (angle_steps.to(like.dtype) * (math.pi / 4)).cos())
    multiplicity = 2 - (index[:SPECTRUM_COLUMNS, None] % 4 == 0).to(like.dtype)
    return forward.flatten(0, 2), (forward * multiplicity / TILE_SIZE**2).flatten(0, 2).T


@float32
def transform_tiles(tiles: Tensor, basis: Tensor) -> Tensor:
    return (basis @ tiles.reshape(TILE_SIZE**2, -1)).view(2, -1, *tiles.shape[2:])


@float32
def invert_tiles(spectrum: Tensor, basis: Tensor) -> Tensor:
    return (basis @ spectrum.reshape(basis.shape[1], -1)).view(TILE_SIZE, TILE_SIZE, *spectrum.shape[2:])


class Prior(NamedTuple):
    """The encoder's conditioning at one scale."""

    guide: Tensor
    amplitude: Tensor  # of the guide
    phase: Tensor  # of the dark image


def build_layer_norm(channels: int) -> nn.Sequential:
    return build_named_sequence(body=ChannelNorm(channels))


def _replace_near_zero(parts: Tensor) -> Tensor:
    """Replace values below 1e-10 in magnitude by +1e-10. This sets the phase of a zero bin, which the weights need."""
    return torch.where(parts.abs() < _EPSILON, _EPSILON, parts)


def _multiply_spectra(first: Spectrum, second: Spectrum, *, conjugate: bool = False) -> tuple[Tensor, Tensor]:
    """Multiply by `second`, or by its conjugate."""
    (a, b), (c, d), sign = first, second, -1 if conjugate else 1
    return (a * c).addcmul_(b, d, value=-sign), (b * c).addcmul_(a, d, value=sign)


def _factor_spectrum(spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """Return the amplitude and the unit phasor, after `_replace_near_zero`."""
    spectrum = _replace_near_zero(spectrum)
    real, imag = spectrum
    amplitude = (real * real).addcmul_(imag, imag).sqrt_()
    return amplitude, spectrum / amplitude


def make_prior(norm: nn.Module, image: Tensor, guide: Tensor) -> Prior:
    real, imag = rfft2(norm(image))
    amplitude, phase = to_polar(*rfft2(norm(guide)))[0], to_polar(_replace_near_zero(real), _replace_near_zero(imag))[1]
    return Prior(guide.contiguous(memory_format=torch.channels_last), amplitude, phase)


class Attention(nn.Module):
    """Recombines, in each tile, the amplitudes and phases of the values and of the query-key product."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = int(1.2 * channels)
        self.fft = build_tile_filter(hidden, 1.0)
        self.to_hidden = conv(channels, 4 * hidden, 1, bias=False)
        self.to_hidden_dw = build_depthwise_conv(4 * hidden, bias=False)
        self.project_out = conv(3 * hidden, channels, 1, bias=False)
        self.norm1, self.norm2, self.norm3 = (build_layer_norm(hidden) for _ in range(3))

    @float32  # with the projections: in bf16 the phase of a weak bin is rounding noise
    def compute_attention(self, features: Tensor, output_rows: slice) -> Tensor:
        """Return the three gated results, as tiles."""
        forward, inverse = compute_dft_matrices(features)
        *signals, gate = to_tiles(self.to_hidden_dw(self.to_hidden(features))[:, :, output_rows]).chunk(4, -1)
        queries, keys, values = (transform_tiles(signal, forward) for signal in signals)
        amplitude, phasor = _factor_spectrum(values * to_bin_layout(self.fft))
        real, imag = (part.square().clamp_min(_EPSILON**2) for part in _multiply_spectra(queries, keys))
        score = real.add_(imag).sqrt_()  # the amplitude of the product after `_replace_near_zero`
        shift = torch.stack(_multiply_spectra(_factor_spectrum(queries)[1], _factor_spectrum(keys)[1], conjugate=True))
        terms = (self.norm1, amplitude, shift), (self.norm2, score, phasor), (self.norm3, score, shift)
        mixed = [
            norm(invert_tiles(magnitude * rotation, inverse).flatten(0, 2).movedim(3, 1))
            for norm, magnitude, rotation in terms
        ]
        return torch.cat([part.movedim(1, 3).view(gate.shape) * gate for part in mixed], -1)

    def forward(self, features: Tensor, output_rows: slice) -> Tensor:
        return from_tiles(F.linear(self.compute_attention(features, output_rows), self.project_out.weight.flatten(1)))


class GatedProjection(nn.Module):
    """The input projection and the gated output projection of both feed-forward blocks."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.project_in = conv(channels, hidden, 1, bias=False)
        self.dwconv = conv(hidden, 2 * hidden, 3, groups=hidden, bias=False)
        self.project_out = conv(hidden, channels, 1, bias=False)

    def apply_gate(self, hidden: Tensor, output_rows: slice) -> Tensor:
        # Filter j reads channel j // 2. Taking even filters, then odd ones, makes each half a plain depthwise
        # convolution, which is ten times as fast.
        width = hidden.shape[1]

        def convolve_half(first: int) -> Tensor:
            weights = [self.dwconv.weight[start : first + width : 2] for start in (first, first + 1)]
            inputs = [hidden.narrow(1, (first + parity) // 2, len(weight)) for parity, weight in enumerate(weights)]
            return F.conv2d(torch.cat(inputs, 1), torch.cat(weights), padding=1, groups=width)

        projection = torch.cat([self.project_out.weight[:, parity::2] for parity in (0, 1)], 1)
        return F.conv2d((F.gelu(convolve_half(0)) * convolve_half(width))[:, :, output_rows], projection)


class FeedForward(GatedProjection):
    """Filters each tile's spectrum, in parallel with a spatial path. The caller then calls `apply_gate`."""

    def __init__(self, channels: int) -> None:
        hidden = int(2.7 * channels)
        super().__init__(channels, hidden)
        self.ffta, self.fftp = build_tile_filter(hidden, 1.0), build_tile_filter(hidden, 0.0)
        self.space = nn.Sequential(
            build_depthwise_conv(hidden, bias=False), nn.GELU(), build_depthwise_conv(hidden, bias=False)
        )

    def forward(self, features: Tensor, output_rows: slice) -> Tensor:
        forward, inverse = compute_dft_matrices(features)
        hidden = self.project_in(features)
        response = from_polar(to_bin_layout(self.ffta), -to_bin_layout(self.fftp))
        filtered = invert_tiles(
            torch.stack(_multiply_spectra(transform_tiles(to_tiles(hidden[:, :, output_rows]), forward), response)),
            inverse,
        )
        return from_tiles(to_tiles(self.space(hidden)[:, :, output_rows]) + filtered)


def _embed_guide(guide: Tensor, pointwise: nn.Conv2d, spatial: nn.Conv2d) -> Tensor:
    """Apply a 1x1 and a depthwise convolution as one."""
    return F.conv2d(guide, pointwise.weight * spatial.weight, padding=1)


class GuidedFeedForward(GatedProjection):
    """Filters the whole spectrum by the prior's, then scales and shifts by the guide image."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)
        self.conv1_xa, self.conv1_xp = (Pointwise(3, channels, bias=False, planar=True) for _ in range(2))
        self.conv1_mul, self.conv3_mul = conv(3, channels, 1, bias=False), build_depthwise_conv(channels, bias=False)
        self.conv1_add, self.conv3_add = conv(3, channels, 1, bias=False), build_depthwise_conv(channels, bias=False)
        self.norm = build_layer_norm(channels)

    def filter_spectrum(self, real: Tensor, imag: Tensor, amplitude: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
        return _multiply_spectra(
            (real, imag), from_polar(self.conv1_xa(amplitude), self.conv1_xp(phase)), conjugate=True
        )

    def modulate_features(self, features: Tensor, filtered: Tensor, guide: Tensor, output_rows: slice) -> Tensor:
        hidden = self.project_in(features.addcmul(features, self.norm(filtered)))
        scale, shift = (
            _embed_guide(guide, self.conv1_mul, self.conv3_mul),
            _embed_guide(guide, self.conv1_add, self.conv3_add),
        )
        return self.apply_gate(shift.addcmul(hidden, scale), output_rows)

    def forward(self, features: Tensor, prior: Prior) -> Tensor:
        height, width = features.shape[2:]
        spectrum = apply_in_bands(
            self.filter_spectrum, *rfft2(features), prior.amplitude / (height * width), prior.phase
        )
        filtered = irfft2(*spectrum, width, "forward")
        return apply_in_bands(self.modulate_features, features, filtered, prior.guide, halo=2)


# The residual branches are functions, so that blocks of different classes share their compiled graphs.
@compile_region
def _add_feed_forward(norm: nn.Module, ffn: FeedForward, features: Tensor) -> Tensor:
    hidden = apply_in_bands(
        lambda band, output_rows: ffn(norm(band), output_rows), features, halo=2, multiple=TILE_SIZE, half_size=True
    )
    return apply_in_bands(
        lambda band, skip, output_rows: skip[:, :, output_rows] + ffn.apply_gate(band, output_rows),
        hidden,
        features,
        halo=1,
    )


@compile_region
def _add_attention(norm: nn.Module, attention: Attention, features: Tensor) -> Tensor:
    def add_attention_to_band(band: Tensor, output_rows: slice) -> Tensor:
        return band[:, :, output_rows] + attention(norm(band), output_rows)

    return apply_in_bands(add_attention_to_band, features, halo=1, multiple=TILE_SIZE, half_size=True)


@compile_region
def _add_guided_feed_forward(norm: nn.Module, ffn: GuidedFeedForward, features: Tensor, prior: Prior) -> Tensor:
    return features + ffn(apply_in_bands(norm, features), prior)


class FuseBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm2, self.ffn = build_layer_norm(channels), FeedForward(channels)

    def forward(self, features: Tensor) -> Tensor:
        return _add_feed_forward(self.norm2, self.ffn, features)


class DecoderBlock(FuseBlock):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.norm1, self.attn = build_layer_norm(channels), Attention(channels)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(_add_attention(self.norm1, self.attn, features))


class EncoderBlock(DecoderBlock):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.norm3, self.ffn2 = build_layer_norm(channels), GuidedFeedForward(channels)

    def forward(self, features: Tensor, prior: Prior) -> Tensor:  # type: ignore[override]
        return _add_guided_feed_forward(self.norm3, self.ffn2, super().forward(features), prior)


class Encoder(nn.ModuleList):
    def __init__(self, channels: int, block_count: int) -> None:
        super().__init__(EncoderBlock(channels) for _ in range(block_count))

    def forward(self, features: Tensor, prior: Prior) -> Tensor:
        for block in self:
            features = block(features, prior)
        return features


class Fuse(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.att_channel = FuseBlock(2 * channels)
        self.conv, self.conv2 = (conv(2 * channels, 2 * channels, 1) for _ in range(2))

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        first, second = self.conv2(self.att_channel(self.conv(torch.cat([features, skip], 1)))).chunk(2, 1)
        return first + second


def _build_decoder(channels: int, block_count: int) -> nn.Sequential:
    return nn.Sequential(*(DecoderBlock(channels) for _ in range(block_count)))


def _build_resampler(in_channels: int, out_channels: int) -> nn.Sequential:
    resize = nn.AvgPool2d(2) if out_channels > in_channels else nn.Upsample(scale_factor=2, mode="bilinear")
    return build_named_sequence(body=nn.Sequential(resize, conv(in_channels, out_channels, 3, bias=False)))


class FDformer(nn.Module):
    def __init__(self, dim: int, num_blocks: Sequence[int], num_refinement_blocks: int) -> None:
        super().__init__()
        self.patch_embed = build_named_sequence(proj=conv(3, dim, 3, bias=False))
        self.encoder_level1, self.down1_2 = Encoder(dim, num_blocks[0]), _build_resampler(dim, 2 * dim)
        self.encoder_level2, self.down2_3 = Encoder(2 * dim, num_blocks[1]), _build_resampler(2 * dim, 4 * dim)
        self.encoder_level3 = Encoder(4 * dim, num_blocks[2])
        self.decoder_level3, self.up3_2 = _build_decoder(4 * dim, num_blocks[2]), _build_resampler(4 * dim, 2 * dim)
        self.fuse2 = Fuse(2 * dim)
        self.decoder_level2, self.up2_1 = _build_decoder(2 * dim, num_blocks[1]), _build_resampler(2 * dim, dim)
        self.fuse1 = Fuse(dim)
        self.decoder_level1 = _build_decoder(dim, num_blocks[0])
        self.refinement = _build_decoder(dim, num_refinement_blocks)
        self.output = conv(dim, 3, 3, bias=False)
        # Unused, but present in upstream's checkpoints.
        self.reduce_chan_level2 = conv(4 * dim, 2 * dim, 1, bias=False).requires_grad_(False)
        self.norm = build_layer_norm(3).requires_grad_(False)

    def forward(self, image: Tensor, priors: Sequence[Prior]) -> Tensor:
        full = self.encoder_level1(self.patch_embed(image), priors[0])
        half = self.encoder_level2(self.down1_2(full), priors[1])
        features = self.decoder_level3(self.encoder_level3(self.down2_3(half), priors[2]))
        features = self.decoder_level2(self.fuse2(self.up3_2(features), half))
        features = self.decoder_level1(self.fuse1(self.up2_1(features), full))
        return image + self.output(self.refinement(features))
