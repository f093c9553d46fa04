"""Attention between channels, and the feed-forward blocks used with it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adllie_arch.frame import whole_frame
from adllie_arch.layers.basic import ChannelNorm, build_depthwise_conv, build_named_sequence, conv
from adllie_arch.precision import float32, promote_to_float32


def compute_inner_products(rows: Tensor, columns: Tensor) -> Tensor:
    """Return (B, C, C + 2): each channel of `rows` times each of `columns`, then the squared norms of both.

    The result is additive over the patches of a map.
    """
    rows, columns = rows.flatten(2), columns.flatten(2)
    squared_norms = [promote_to_float32(channels).square().sum(-1, keepdim=True) for channels in (rows, columns)]
    return torch.cat([promote_to_float32(rows @ columns.mT), *squared_norms], -1)


@float32  # the weights may cancel most of the Gram matrix
def compute_projected_products(features: Tensor, row_weight: Tensor, column_weight: Tensor) -> Tensor:
    """Return the `compute_inner_products` of two linear maps of the features, without computing either map."""
    pixel_rows = features.permute(0, 2, 3, 1)
    gram = (pixel_rows.mT @ pixel_rows).sum(1)  # row by row: one product over all pixels would underutilize a GPU
    rows, columns = row_weight @ gram, column_weight @ gram
    squared_norms = [
        (projected * weight).sum(-1, keepdim=True)
        for projected, weight in ((rows, row_weight), (columns, column_weight))
    ]
    return torch.cat([rows @ column_weight.T, *squared_norms], -1)


@float32
def compute_attention_matrix(products: Tensor, temperature: Tensor, projection: Tensor) -> Tensor:
    """Return the (B, C, C) matrix projection @ softmax(temperature * cos(rows, columns)).

    `temperature` is (heads, 1, 1), a head has consecutive channels, and the softmax runs over the columns. All heads
    share one matrix with the projection folded in, so no full-size tensor is normalised, split or copied.
    """
    products = whole_frame(products, additive=True)
    heads, channels = temperature.shape[0], products.shape[1]
    row_scale, column_scale = products[..., channels:].clamp_min(1e-24).rsqrt().unbind(-1)
    # Rounding can leave a projected channel a norm that is too small for its products.
    cosines = (products[..., :channels] * row_scale[:, :, None] * column_scale[:, None]).clamp(-1.01, 1.01)
    head_index = torch.arange(channels, device=products.device) // (channels // heads)
    logits = (cosines.unflatten(1, (heads, -1)) * temperature).flatten(1, 2)
    return projection.flatten(1) @ logits.masked_fill(head_index[:, None] != head_index, -torch.inf).softmax(-1)


def mix_channels(values: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply each pixel by its sample's matrix."""
    mixed = values.flatten(2).mT @ matrix.mT
    if bias is not None:
        mixed = mixed + bias.to(mixed.dtype)
    return mixed.unflatten(1, values.shape[2:]).permute(0, 3, 1, 2)


def apply_channel_attention(
    rows: Tensor, columns: Tensor, values: Tensor, temperature: Tensor, projection: nn.Linear | nn.Conv2d
) -> Tensor:
    """Attend between channels, each being a vector of pixels."""
    matrix = compute_attention_matrix(compute_inner_products(rows, columns), temperature, projection.weight)
    return mix_channels(values, matrix, projection.bias)


class GatedFeedForward(nn.Module):
    """Restormer's feed-forward block."""

    def __init__(self, channels: int, expansion: float, bias: bool) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.project_in = conv(channels, 2 * hidden, 1, bias=bias)
        self.dwconv = build_depthwise_conv(2 * hidden, bias=bias)
        self.project_out = conv(hidden, channels, 1, bias=bias)

    def forward(self, features: Tensor) -> Tensor:
        # Upstream's hidden widths are odd, but vector units and tensor cores need multiples of 8.
        padding = -self.project_out.in_channels % 8

        def split_and_pad(tensor: Tensor | None) -> list[Any]:
            if tensor is None:
                return [None, None]
            return [F.pad(projected, (0, 0) * (projected.ndim - 1) + (0, padding)) for projected in tensor.chunk(2)]

        tensors = (self.project_in.weight, self.project_in.bias, self.dwconv.weight, self.dwconv.bias)
        gate, values = (
            F.conv2d(
                F.conv2d(features, weight, bias),
                depthwise_weight,
                depthwise_bias,
                padding=1,
                groups=len(depthwise_weight),
            )
            for weight, bias, depthwise_weight, depthwise_bias in zip(*map(split_and_pad, tensors), strict=True)
        )
        weight = F.pad(self.project_out.weight, (0, 0, 0, 0, 0, padding))
        return F.conv2d(F.gelu(gate) * values, weight, self.project_out.bias)


def build_normed_feed_forward(channels: int) -> nn.Sequential:
    """Retinexformer's feed-forward block, with its layer norm."""
    hidden = 4 * channels
    net = nn.Sequential(
        conv(channels, hidden, 1, bias=False),
        nn.GELU(),
        build_depthwise_conv(hidden, bias=False),
        nn.GELU(),
        conv(hidden, channels, 1, bias=False),
    )
    return build_named_sequence(norm=ChannelNorm(channels), fn=build_named_sequence(net=net))
