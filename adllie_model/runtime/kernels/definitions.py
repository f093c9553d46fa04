"""What each kernel computes, in PyTorch. A function has the name and the signature of its operator."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from adllie_arch.layers.fft import irfft2


def convolve_dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    transposed: bool,
    slope: float,
    signs: Tensor | None,
    planar: bool,
) -> Tensor:
    convolve = F.conv_transpose2d if transposed else F.conv2d
    y = convolve(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), stride, padding)
    if signs is not None:
        y = torch.ops.aten.leaky_relu_backward(y, signs, slope, False)
    elif slope != 1:
        y = F.leaky_relu_(y, slope)
    return y.contiguous(memory_format=torch.contiguous_format if planar else torch.channels_last)


def convolve_relu(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    return F.relu_(F.conv2d(x, weight, bias, stride, padding))


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(
        x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), padding="same", groups=len(weight)
    )


def differentiate_dense_weight(
    x: Tensor, dy: Tensor, size: int, stride: int, padding: int, with_bias: bool
) -> list[Tensor]:
    dweight = conv2d_weight(x, (dy.shape[1], x.shape[1], size, size), dy, stride, padding)
    return [
        dweight.float(),
        dy.sum((0, 2, 3), dtype=torch.float32) if with_bias else dy.new_empty(0, dtype=torch.float32),
    ]


def differentiate_depthwise(x: Tensor, dy: Tensor, weight: Tensor) -> list[Tensor]:
    padding, mask = weight.shape[2] // 2, [True, True, False]
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        dy, x, weight.to(x.dtype), None, [1, 1], [padding] * 2, [1, 1], False, [0, 0], len(weight), mask
    )
    return [dx, dweight.float(), dy.sum((0, 2, 3), dtype=torch.float32)]


def multiply_split_k(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right).float()


def invert_spectrum(real: Tensor, imag: Tensor, width: int) -> Tensor:
    return irfft2(real, imag, width, "forward")
