"""cuDNN's own fusion of a convolution with its bias and ReLU, which Inductor does not use."""

import torch
from torch import Tensor

from adllie_arch.operators import define_operator
from adllie_model.runtime.kernels import definitions


def _convolve_relu(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    y = torch.cudnn_convolution_relu(x, weight, bias, [stride] * 2, [padding] * 2, [1, 1], 1)
    return y.contiguous(memory_format=torch.channels_last)  # with one input channel, cuDNN may choose either layout


def _allocate_output(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    return definitions.convolve_relu(x, weight, bias, stride, padding).contiguous(memory_format=torch.channels_last)


convolve_relu = define_operator("convolve_relu", _convolve_relu, _allocate_output, torch.Tag.needs_fixed_stride_order)
